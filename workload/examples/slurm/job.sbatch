#!/bin/bash
#SBATCH --job-name=demo
#SBATCH --nodes=4            # The manifest's three slices, and a spare.
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --no-kill            # A failed node does not end the job.
#SBATCH --requeue
#SBATCH --open-mode=append   # A requeued job keeps its output.

# With `exec`, Slurm's signals reach the launcher. Add `--interface ib0` to choose the network.
exec reslice launch workload/examples/demo/job.yaml --dir "run-$SLURM_JOB_NAME"
