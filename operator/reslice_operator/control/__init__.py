"""The loop around the planner, and the channel to the hosts. It is the same on every backend."""
