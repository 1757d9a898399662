"""The states of a membership epoch.

`plan.epochs.transitions` has the only functions that move from one state to another.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal

from reslice_operator.api.model import Record
from reslice_operator.api.resize import Resize

Names = tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Idle(Record):
    """No slice trains: the job has not started, is waiting for slices, or is suspended."""

    state: Literal["Idle"] = "Idle"
    handover: Names = ()
    """The members of the previous epoch, while they are still on their way to a step boundary."""
    resize: Resize | None = None
    """The resize in progress. Until it ends, its `epoch` is the one that it began with."""

    members: ClassVar[Names] = ()
    has_stepped: ClassVar[bool] = False


@dataclass(frozen=True, kw_only=True)
class Starting(Record):
    """The members form their mesh, restore the state and take their first step."""

    state: Literal["Starting"] = "Starting"
    members: Names
    handover: Names = ()
    resize: Resize | None = None

    has_stepped: ClassVar[bool] = False


@dataclass(frozen=True, kw_only=True)
class Training(Record):
    """The members have committed a step, which has ended the resize."""

    state: Literal["Training"] = "Training"
    members: Names
    handover: Names = ()

    resize: ClassVar[None] = None
    has_stepped: ClassVar[bool] = True


@dataclass(frozen=True, kw_only=True)
class Saving(Record):
    """The members are to checkpoint and stop."""

    state: Literal["Saving"] = "Saving"
    members: Names
    handover: Names = ()
    resize: Resize | None = None
    has_stepped: bool = False
    """False for an epoch that was formed only to checkpoint."""


Epoch = Idle | Starting | Training | Saving
