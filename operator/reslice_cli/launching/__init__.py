"""`reslice launch`: run a manifest on this machine, or in a Slurm allocation."""
