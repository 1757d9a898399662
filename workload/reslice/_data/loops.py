"""Detects two mistakes between `run.batches` loops: a `steps` that does not grow, and a change to the state."""

import sys
from dataclasses import dataclass
from typing import Any

from reslice._errors import ResliceError
from reslice._state.layout import Leaves


@dataclass(frozen=True)
class LoopEnd:
    """The committed step at which a `run.batches` loop ended."""

    steps: int
    """That loop's argument."""
    leaves: Leaves
    tracked: dict[str, Any]
    released: frozenset[int]
    """The leaves that the script did not hold even then, such as one that it computes for each commit."""

    @classmethod
    def at(cls, steps: int, leaves: Leaves, tracked: dict[str, Any]) -> "LoopEnd":
        return cls(steps, leaves, tracked, _released(leaves))

    def require_progress(self, steps: int) -> None:
        if 0 < steps <= self.steps:
            raise ResliceError(
                f"run.batches(steps={steps}) would train nothing, since the loop before it ran to step {self.steps}."
                " `steps` is the step to stop at, not a count: in a loop over epochs, pass (epoch + 1) * epoch_steps"
            )

    def changes(self, paths: list[str], tracked: dict[str, Any]) -> list[str]:
        """The leaves and tracked objects that the script has replaced since. A resume would skip or repeat that."""
        replaced = [paths[position] for position in sorted(_released(self.leaves) - self.released)]
        return replaced + [f"the tracked {name!r}" for name, state in self.tracked.items() if tracked[name] != state]


def _released(leaves: Leaves) -> frozenset[int]:
    """The leaves to which nothing else refers.

    The script's new state is not seen before the next step has changed it. But to replace a leaf, in place or by
    making a new state, the script must drop its reference to the old one.
    """
    *counts, alone = _reference_counts(leaves.values) + _reference_counts([object()])
    return frozenset(position for position, count in enumerate(counts) if count == alone)


def _reference_counts(values: list[Any]) -> list[int]:
    return [sys.getrefcount(value) for value in values]
