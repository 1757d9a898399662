"""Goodput at one SIGKILL a minute, with each replacement starting, importing and joining on the same cores."""

import itertools
import statistics
import time
from collections.abc import Iterator

from benchmarks import jobs
from benchmarks.figures import Row
from reslice_sandbox.sandbox import wait_for

MINUTES = 6


def measure() -> Iterator[Row]:
    with jobs.running("with_reslice.py", slices={"min": 2, "max": 3}) as (job, log):
        jobs.await_step(log, lambda step: step.size == 3, count=60)
        before, started = job.status().goodput, time.monotonic()
        for minute in range(MINUTES):
            job.kill(minute % 3)
            time.sleep(max(0, started + 60 * (minute + 1) - time.monotonic()))
        end = (before.until or 0) + 60 * MINUTES
        after = wait_for(
            lambda: (found := job.status().goodput) and (found.until or 0) >= end - 5 and found, "the ledger"
        )
        taken = [step for step in jobs.steps(log) if (before.until or 0) <= step.time <= (after.until or 0)]
    spent = {
        activity: round(seconds - before.seconds.get(activity, 0), 2) for activity, seconds in after.seconds.items()
    }
    yield Row(
        "Goodput at a fault a minute",
        f"seconds: {spent}",
        spent["productive"] / sum(spent.values()),
        at_least=0.95,
    )

    # The same from the script's own log, which owes nothing to the ledger.
    gaps = list(itertools.pairwise(taken))
    usual = statistics.median(b.time - a.time for a, b in gaps)
    lost = sum(b.time - a.time + usual * (a.number - b.number) for a, b in gaps if a.size != b.size)
    wall = taken[-1].time - taken[0].time
    yield Row(
        "The same by the script's log",
        f"{lost:.1f} s of {wall:.0f} s went to resizes and replays",
        1 - lost / wall,
        at_least=0.95,
    )
