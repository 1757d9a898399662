"""Pathways: one controller, the head, runs the script and drives workers that send no reports."""
