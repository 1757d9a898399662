"""Chooses how many slices train, and which join. `reslice simulate` runs this same function."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Candidate:
    """A healthy slice that is not a member."""

    name: str
    joins_at: float
    holds_state: bool = False
    flapping: bool = False


@dataclass(frozen=True, slots=True)
class Choice:
    keep: int
    """How many of the survivors go on."""
    joiners: tuple[str, ...]
    wake_at: float | None
    """When the answer may change although nothing else does."""


def choose(
    *,
    sizes: Sequence[int],
    survivors: int,
    size_before: int,
    candidates: Collection[Candidate],
    settle: float,
    now: float,
    may_grow: bool = True,
) -> Choice:
    """Keep the survivors, make up for losses at once, and grow only onto slices that have settled.

    `sizes` is ascending. `survivors` counts the healthy ones among the `size_before` members.
    """
    if not sizes or survivors + len(candidates) < sizes[0]:
        return Choice(0, (), None)

    def fit(count: int) -> int:
        position = bisect_right(sizes, count)
        return sizes[position - 1] if position else 0

    ranked = sorted(candidates, key=lambda c: (not c.holds_state, c.joins_at))
    settled = [c for c in ranked if c.holds_state or c.joins_at <= now]
    settling = [c for c in ranked if not c.holds_state and c.joins_at > now]
    usable = settled + [c for c in settling if not c.flapping]
    size = fit(survivors + len(settled))

    if survivors < size_before or fit(survivors) != survivors:
        # There is a resize anyway, so waiting for a slice to settle saves nothing. Return to the old size if possible.
        size = max(size, fit(min(size_before, survivors + len(usable))))
    elif not survivors and len(usable) >= sizes[-1]:
        size = sizes[-1]  # Nothing is running, and nobody else is expected.
    else:
        # Slices that return together join in one resize.
        imminent = sum(c.joins_at <= now + settle for c in settling)
        if not may_grow or fit(survivors + len(settled) + imminent) > size:
            size = survivors

    joiners = tuple(c.name for c in usable[: max(0, size - survivors)])
    return Choice(min(size, survivors), joiners, settling[0].joins_at if settling else None)
