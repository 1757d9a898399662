"""Decides which hosts and slices are starting, ready, warned or lost."""
