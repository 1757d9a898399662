"""Runs the benchmarks, all of them or those that are named, and prints each beside its target."""

import argparse
import importlib
import os
import sys
import traceback

from rich.console import Console
from rich.table import Table

NAMES = (
    "recovery",
    "transformer",
    "pathways",
    "goodput",
    "loop",
    "exact",
    "memory",
    "operator_load",
    "scaling",
    "parts",
    "sharded",
    "sharded_scaling",
    "launch",
    "slurm",
    "slurm_nodes",
    "programs",
    "links",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    names = parser.parse_args().names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"there is no benchmark {unknown.pop()}")
    os.environ |= {"JAX_PLATFORMS": "cpu", "KUBECONFIG": os.devnull, "RESLICE_LOG_LEVEL": "WARNING"}
    table = Table("What", "Measured", "Figure", "Target", "")
    failed = []
    for name in names:
        try:
            for row in importlib.import_module(f"benchmarks.{name}").measure():
                print(f"{name}: {row.what}: {row.measured}; {row.figure:.3g}, {row.target}: {row.verdict}", flush=True)
                table.add_row(row.what, row.measured, f"{row.figure:.3g}", row.target, row.verdict)
        except Exception:  # The others take long, so they still run.
            traceback.print_exc()
            failed.append(name)
    Console(markup=False).print(table)
    if failed:
        sys.exit(f"these benchmarks have failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
