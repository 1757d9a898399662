"""`reslice launch` inside a Slurm allocation: the local backend's hosts, each on a node of its own."""
