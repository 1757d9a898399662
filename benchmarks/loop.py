"""What the SDK's loop costs between snapshots, under a real agent and operator."""

import json
import time
from collections.abc import Iterator

from benchmarks import jobs
from benchmarks.figures import Row


def measure() -> Iterator[Row]:
    with jobs.running("loops.py", slices={"min": 1, "max": 1}, snapshot={"everySteps": 10**9}) as (
        job,
        result,
    ):
        while not (status := job.status()).finished:
            time.sleep(2)
        if status.phase == "Failed":
            raise RuntimeError(status.message)
        plain, ratio = json.loads(result.read_text())
    yield Row("The SDK's loop, over plain JAX's", f"steps of {plain * 1e3:.1f} ms, 101 leaves", ratio, at_most=1.02)
