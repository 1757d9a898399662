"""From SIGKILL of one slice to the first new step of a deep model, whose tracing takes most of that time.

A kill right after the start finds the smaller size not compiled yet, so that recovery includes a compilation.
"""

import time
from collections.abc import Iterator

from benchmarks import crashes, jobs
from benchmarks.figures import Row


def _before_compiling_ahead() -> float:
    with jobs.running("transformer.py") as (job, log):
        jobs.await_step(log, lambda step: step.size == 3, count=2)
        jobs.set_room(job, available=False)
        killed = time.time()
        job.kill(2)
        first = jobs.await_step(log, lambda step: step.size == 2)
        jobs.await_step(log, lambda step: step.size == 2, count=crashes.INTERVAL)
        crashes.print_parts(job)
        return first.time - killed


def measure() -> Iterator[Row]:
    found, early = crashes.of_script("transformer.py"), _before_compiling_ahead()
    measured = f"{found}, the first {found.seconds[0]:.2f} s; steps of {found.step_seconds:.2f} s"
    yield Row("A 12-layer transformer's first new step, in steps", measured, found.median / found.step_seconds)
    yield Row("The same for a kill at the second step, over that", f"{early:.2f} s", early / found.median)
