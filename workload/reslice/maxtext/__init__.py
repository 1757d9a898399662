"""`python -m reslice.maxtext ARGS` runs MaxText's own trainer, with its own flags, under Reslice."""
