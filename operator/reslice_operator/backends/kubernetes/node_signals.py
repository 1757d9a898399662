"""The chart's `nodeSignals`: which taints, conditions and labels mean that a node has failed, or is about to go."""

from collections.abc import Mapping
from typing import NamedTuple

from pydantic import BaseModel


class Mark(NamedTuple):
    """A taint, a condition or a label of a node."""

    value: str
    since: float | None


class Signal(BaseModel, frozen=True, extra="forbid"):
    """The chart's schema sees to it that exactly one of the first three is set."""

    taint: str | None = None
    condition: str | None = None
    label: str | None = None
    value: str | None = None
    """By default a condition must be True, and a taint or a label may have any value."""

    @property
    def name(self) -> str:
        kind = "taint" if self.taint else "label" if self.label else "condition"
        return f"{kind} {self.taint or self.label or self.condition}"

    def is_among(self, marks: Mapping[str, Mark]) -> bool:
        wanted = self.value or ("True" if self.condition else None)
        return self.name in marks and (wanted is None or wanted.lower() == marks[self.name].value.lower())

    def __str__(self) -> str:
        return f"{self.name}={self.value}" if self.value else self.name


class Source(BaseModel, frozen=True, extra="forbid"):
    failed: tuple[Signal, ...] = ()
    leaving: tuple[Signal, ...] = ()


NodeSignals = Mapping[str, Source | None]

WITHOUT_VALUE: NodeSignals = {
    "gke": Source(
        leaving=(
            Signal(taint="cloud.google.com/impending-node-termination"),
            Signal(taint="ToBeDeletedByClusterAutoscaler"),
            Signal(label="cloud.google.com/active-node-maintenance", value="ongoing"),
            Signal(label="cloud.google.com/active-node-maintenance", value="terminating"),
        )
    )
}
"""`helm upgrade --reuse-values` from a chart that had no `nodeSignals` sets none, and must not lose these."""
