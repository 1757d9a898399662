"""Decides which slices train, and which are released or created."""
