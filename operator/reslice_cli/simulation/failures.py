"""When each slice is down: drawn from a failure rate, or grouped from a trace of nodes."""

import heapq
import random
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

MAX_FAILURES = 2_000_000
Outage = tuple[float, float]


@dataclass(frozen=True)
class Failures:
    seconds: float
    outages: list[list[Outage]]
    """For each slice or node, in order and not overlapping."""
    interchangeable: bool = False
    """The nodes are a pool, as spot machines are: any that is live can stand in for one that is lost."""


def merged(outages: Iterable[Outage]) -> list[Outage]:
    result: list[Outage] = []
    for start, end in sorted(outages):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(end, result[-1][1])
        else:
            result.append((start, end))
    return result


def independent(slices: int, seconds: float, mtbf: float, replace: float, seed: int) -> Failures:
    """Each slice has its own random stream, so that adding a spare does not change when the others fail."""
    outages = []
    for index in range(slices):
        draw, own = random.Random(f"{seed}/{index}"), list[Outage]()
        time = draw.expovariate(1 / mtbf)
        while time < seconds:
            own.append((time, time + replace))
            time += replace + draw.expovariate(1 / mtbf)
        outages.append(own)
    return Failures(seconds, outages)


def grouped(nodes: Failures, per_slice: int, slices: int, replace: float | None) -> Failures:
    """The outages of a job that asks for this many slices. No node's outage lasts longer than `replace`."""
    outages = [
        [(start, end if replace is None else min(end, start + replace)) for start, end in node]
        for node in nodes.outages
    ]
    if nodes.interchangeable:
        return Failures(nodes.seconds, _from_pool(outages, per_slice, slices, nodes.seconds))
    groups = (outages[index * per_slice : (index + 1) * per_slice] for index in range(slices))
    return Failures(nodes.seconds, [merged(outage for node in group for outage in node) for group in groups])


def _from_pool(nodes: list[list[Outage]], per_slice: int, slices: int, seconds: float) -> list[list[Outage]]:
    """A slice that loses a node frees its others, and is formed again as soon as enough live nodes are free."""
    changes = sorted(
        (time, up, node) for node, outages in enumerate(nodes) for outage in outages for up, time in enumerate(outage)
    )
    free = set(range(len(nodes)))
    slice_of: dict[int, int] = {}
    nodes_of: dict[int, list[int]] = {}
    down = [(index, 0.0) for index in range(slices)]
    result: list[list[Outage]] = [[] for _ in range(slices)]

    def form_slices(now: float) -> None:
        while down and len(free) >= per_slice:
            index, since = heapq.heappop(down)
            nodes_of[index] = heapq.nsmallest(per_slice, free)
            free.difference_update(nodes_of[index])
            slice_of.update(dict.fromkeys(nodes_of[index], index))
            if now:
                result[index].append((since, now))

    if not changes or changes[0][0]:
        form_slices(0.0)
    for (time, up), together in groupby(changes, key=lambda change: change[:2]):
        for _, _, node in together:
            if up:
                free.add(node)
                continue
            if (index := slice_of.get(node)) is not None:
                heapq.heappush(down, (index, time))
                for freed in nodes_of.pop(index):
                    del slice_of[freed]
                    free.add(freed)
            free.discard(node)
        form_slices(time)
    for index, since in down:
        result[index].append((since, seconds))
    return [merged(outages) for outages in result]
