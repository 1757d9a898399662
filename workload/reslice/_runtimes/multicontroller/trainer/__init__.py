"""The process that runs `main` for one epoch."""
