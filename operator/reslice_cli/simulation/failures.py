"""When each slice is down: drawn from a failure rate, or grouped from a trace of nodes."""

import random
from collections.abc import Iterable
from dataclasses import dataclass

Outage = tuple[float, float]


@dataclass(frozen=True)
class Failures:
    seconds: float
    outages: list[list[Outage]]
    """For each slice or node, in order and not overlapping."""


def merged(outages: Iterable[Outage]) -> list[Outage]:
    result: list[Outage] = []
    for start, end in sorted(outages):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(end, result[-1][1])
        else:
            result.append((start, end))
    return result


def independent(slices: int, seconds: float, mtbf: float, replace: float, seed: int) -> Failures:
    """Each slice has a stream of its own, so that adding a spare changes no other slice's luck."""
    outages = []
    for index in range(slices):
        draw, own = random.Random(f"{seed}/{index}"), list[Outage]()
        time = draw.expovariate(1 / mtbf)
        while time < seconds:
            own.append((time, time + replace))
            time += replace + draw.expovariate(1 / mtbf)
        outages.append(own)
    return Failures(seconds, outages)


def grouped(nodes: Failures, per_slice: int, replace: float | None) -> Failures:
    """Consecutive nodes make a slice, which is down while any is. `replace` cuts each node's outage short."""
    slices = [
        merged(
            (start, end if replace is None else min(end, start + replace))
            for node in nodes.outages[first : first + per_slice]
            for start, end in node
        )
        for first in range(0, len(nodes.outages) - per_slice + 1, per_slice)
    ]
    return Failures(nodes.seconds, slices)
