"""The states of a membership epoch, and the form in which they are stored.

`plan.epochs.transitions` has the only function that moves from one state to another.
"""

from dataclasses import dataclass
from typing import ClassVar, Self

from reslice_operator.api.model import Record
from reslice_operator.api.resize import Resize

Names = tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Idle:
    """No slice trains: the job has not started, is waiting for slices, or is suspended."""

    handover: Names = ()
    """The members of the previous epoch, while they are still on their way to a step boundary."""
    resize: Resize | None = None
    """The resize in progress. Until it ends, its `epoch` is the one that it began with."""

    members: ClassVar[Names] = ()
    has_stepped: ClassVar[bool] = False
    unsaved: ClassVar[bool] = False


@dataclass(frozen=True, kw_only=True)
class Starting:
    """The members form their mesh, restore the state and take their first step."""

    members: Names
    handover: Names = ()
    resize: Resize | None = None
    unsaved: bool = False
    """The job has a checkpoint directory, so the members must checkpoint before it stops or waits."""

    has_stepped: ClassVar[bool] = False


@dataclass(frozen=True, kw_only=True)
class Training:
    """The members have committed a step, which has ended the resize."""

    members: Names
    handover: Names = ()
    unsaved: bool = False

    resize: ClassVar[None] = None
    has_stepped: ClassVar[bool] = True


@dataclass(frozen=True, kw_only=True)
class Saving:
    """The members are to checkpoint and stop."""

    members: Names
    handover: Names = ()
    resize: Resize | None = None
    has_stepped: bool = False
    """False for an epoch that was formed only to checkpoint."""

    unsaved: ClassVar[bool] = True


Epoch = Idle | Starting | Training | Saving


@dataclass(frozen=True, kw_only=True)
class StoredEpoch(Record):
    """The fields of `status.control`, version 1, that hold the epoch."""

    members: Names = ()
    resumed: bool = False
    handover: Names = ()
    saving: bool = False
    unsaved: bool = False
    resize: Resize | None = None

    @classmethod
    def encode(cls, epoch: Epoch) -> Self:
        return cls(
            members=epoch.members,
            resumed=epoch.has_stepped,
            handover=epoch.handover,
            saving=isinstance(epoch, Saving),
            unsaved=epoch.unsaved,
            resize=epoch.resize,
        )

    def decode(self) -> Epoch:
        if not self.members:
            return Idle(handover=self.handover, resize=self.resize)
        if self.saving:
            return Saving(members=self.members, handover=self.handover, resize=self.resize, has_stepped=self.resumed)
        if self.resumed:
            return Training(members=self.members, handover=self.handover, unsaved=self.unsaved)
        return Starting(members=self.members, handover=self.handover, resize=self.resize, unsaved=self.unsaved)
