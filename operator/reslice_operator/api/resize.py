"""The record of one resize: what caused it and what it cost."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from reslice.protocol import Source
from reslice_operator.api.model import Record, Time

Cause = Literal[
    "SliceLost",
    "SliceWarned",
    "Growth",
    "Scaled",
    "Suspended",
    "Edited",
    "Crash",
    "Hang",
    "NonFiniteLoss",
    "BatchSize",
    "StateSize",
    "DeviceMemory",
    "StateDonated",
    "StaleProgram",  # Only in the history of a job that an earlier release has run.
    "SliceSlow",
    "SliceCorrupt",
    "LinkFailed",
    "CheckFailed",
]
LOSSES: tuple[Cause, ...] = ("SliceLost", "LinkFailed")
"""The causes by which a slice goes without notice."""


@dataclass(frozen=True, kw_only=True)
class ResizeSeconds(Record):
    total: float
    """From the last step before the resize to the first step after it, plus `recompile`."""
    detect: float
    """Until the new epoch reached the survivors."""
    swap: float
    """Until the new members had formed a mesh, including any wait for slices."""
    resume: float
    """To restore, compile and take one step."""
    recompile: float | None = None
    """To compile for the new size after the first step, such as the snapshots' checks or an evaluation."""

    @property
    def columns(self) -> tuple[float, float, float, float]:
        """Detect, swap, resume and total. Resume takes in the later compilations, so that the columns add up."""
        return self.detect, self.swap, self.resume + (self.recompile or 0), self.total


@dataclass(frozen=True, kw_only=True)
class Resize(Record):
    time: Time
    """When the resize began."""
    epoch: int = 0
    """The epoch that training resumed in."""
    step: int = 0
    """The step that training resumed from."""
    from_: Annotated[int, Field(alias="from")]
    """Slices before."""
    to: int = 0
    """Slices after."""
    cause: Cause
    """What set it off."""
    detail: str = ""
    """The cause, in a sentence."""
    restored_from: Source | None = None
    """Where the state came from; `peer` if any host fetched it from another."""
    rescued: bool | None = None
    """After a failure: whether training resumed from the survivors' live state."""
    rescue_failure: str | None = None
    """Why a host's live state was not rescued."""
    steps_lost: int | None = None
    """Committed steps that had to be taken again."""
    seconds: ResizeSeconds | None = None
    """How long training stood still."""

    @property
    def source(self) -> str | None:
        return "rescue" if self.rescued else self.restored_from
