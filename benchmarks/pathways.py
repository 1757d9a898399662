"""From SIGKILL of a simulated Pathways slice to the first new step, so replayed steps count."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

from benchmarks import jobs
from benchmarks.figures import Row
from reslice_sandbox.faults import signal_pod

OFFSETS = (13, 37, 51, 65, 89)
"""Where in a hundred steps the faults land: spread evenly over both intervals, 10 and 100."""


def _mean_recovery(script: str, *arguments: str, **spec: Any) -> float:
    times = []
    with jobs.running(script, *arguments, runtime="Pathways", **spec) as (job, log):
        for turn, offset in enumerate(OFFSETS):
            since = time.time()
            jobs.await_step(log, lambda step, since=since: step.time > since and step.size == 3 and step.number > 100)
            (pod,) = job.hosts(turn % 3)
            jobs.set_room(job, available=False)  # Or the replacement may be back before the script has restarted.
            target = (now := jobs.steps(log)[-1].number + 8) + (offset - now) % 100
            jobs.await_step(log, lambda step, target=target: step.number >= target)
            killed = time.time()
            signal_pod(pod)
            jobs.await_step(log, lambda step, killed=killed: step.time > killed and step.size == 2)
            reached = max(step.number for step in jobs.steps(log) if step.time <= killed)
            new = jobs.await_step(
                log,
                lambda step, killed=killed, reached=reached: (
                    step.time > killed and step.size == 2 and step.number > reached
                ),
            )
            times.append(new.time - killed)
            jobs.set_room(job, available=True)
    return statistics.mean(times)


def measure() -> Iterator[Row]:
    ours = _mean_recovery("with_reslice.py")
    # Most of the first ratio is the longer replay. The second is at our own interval, where the saves cost far more.
    for every, target in ((100, 3), (10, None)):
        stock = _mean_recovery("with_elastic_retry.py", str(every), selfManaged=True)
        yield Row(
            f"Stock elastic_retry with a checkpoint every {every} steps, over ours with a snapshot every 10",
            f"{stock:.2f} s against {ours:.2f} s",
            stock / ours,
            at_least=target,
        )
