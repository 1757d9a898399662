"""Decides when a membership epoch begins and ends, and how the job ends."""
