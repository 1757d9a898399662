"""What `accumulate(exact=True)` costs, on four CPU devices. There is no target."""

import subprocess
import sys
from collections.abc import Iterator

from benchmarks import jobs
from benchmarks.figures import Row


def measure() -> Iterator[Row]:
    """In a process of its own, since JAX fixes its number of devices at start."""
    command = [sys.executable, "-m", "benchmarks.scripts.gradients"]
    output = subprocess.run(command, cwd=jobs.SCRIPTS.parents[1], check=True, capture_output=True, text=True).stdout
    for turns, free, exact in map(str.split, output.splitlines()):
        measured = f"{float(exact) * 1e3:.0f} against {float(free) * 1e3:.0f} ms"
        yield Row(f"An exact gradient, over a free one; turns: {turns}", measured, float(exact) / float(free))
