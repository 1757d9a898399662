"""What the SDK's loop costs between snapshots, under a real agent and operator."""

import json
import math
import statistics
import time
from collections.abc import Iterator
from typing import Any

from benchmarks import jobs
from benchmarks.figures import Row


def _row(elements: int, pairs_of_turns: int, at_most: float | None) -> Row:
    spec: dict[str, Any] = {"slices": {"min": 1, "max": 1}, "snapshot": {"everySteps": 10**9}}
    with jobs.running("loops.py", str(elements), str(pairs_of_turns), **spec) as (job, result):
        while not (status := job.status()).finished:
            time.sleep(2)
        if status.phase == "Failed":
            raise RuntimeError(status.message)
        pairs, copies = json.loads(result.read_text()).values()
    both_orders = zip(pairs[::2], pairs[1::2], strict=True)  # So that neither loop gains from following the other.
    ratios = sorted((one[1] + other[1]) / (one[0] + other[0]) for one, other in both_orders)
    middle, reach = len(ratios) // 2, math.isqrt(len(ratios))  # A median's 95% interval, whatever the distribution.
    return Row(
        f"The SDK's loop with rescue, over plain JAX's with donation, for {1 + elements * 4e-4:.0f} MB of state",
        f"{ratios[middle - reach]:.3f} to {ratios[middle + reach]:.3f} at 95% confidence;"
        f" steps of {statistics.median(plain for plain, _ in pairs) * 1e3:.1f} ms, 101 leaves;"
        f" {copies} copies on the device",
        statistics.median(ratios),
        at_most=at_most,
    )


def measure() -> Iterator[Row]:
    yield _row(64, 500, at_most=1.02)
    yield _row(125_000, 150, at_most=1.02)
