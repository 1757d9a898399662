"""Prints the trace of one seed, or tries a range of seeds and lists those that fail."""

import argparse
import sys

from tests.support.simulation.invariants import Violation
from tests.support.simulation.run import WORKLOADS, Simulation

parser = argparse.ArgumentParser("python -m tests.support.simulation", description=__doc__)
parser.add_argument("workload", choices=WORKLOADS)
parser.add_argument("seed", type=int)
parser.add_argument("end", type=int, nargs="?", help="try every seed from the first one up to this one")
options = parser.parse_args()

failed = False
for seed in range(options.seed, options.end or options.seed + 1):
    simulation, verdict = Simulation(options.workload, seed), []
    try:
        simulation.run()
    except Violation as violation:
        failed, verdict = True, [f"seed {seed}: {violation}"]
    for line in verdict if options.end else simulation.clock.trace + verdict:
        print(line, flush=True)
sys.exit(failed)
