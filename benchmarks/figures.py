"""A result beside its target, and the timing that the benchmarks share."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    what: str
    measured: str
    figure: float
    at_most: float | None = None
    at_least: float | None = None

    @property
    def target(self) -> str:
        if self.at_most is None and self.at_least is None:
            return "no target"
        return f"at least {self.at_least:g}" if self.at_most is None else f"at most {self.at_most:g}"

    @property
    def verdict(self) -> str:
        met = self.figure >= (self.at_least or 0) if self.at_most is None else self.figure <= self.at_most
        return "" if self.target == "no target" else "met" if met else "MISSED"


def medians(
    *contenders: Callable[[], object], rounds: int = 7, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """Seconds for each. They take turns, so that a slow spell of the machine hits all alike."""
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds + 1):
        for own, contender in zip(times, contenders, strict=True):
            started = clock()
            result = contender()
            own.append(clock() - started)
            del result
    return [statistics.median(own[1:]) for own in times]
