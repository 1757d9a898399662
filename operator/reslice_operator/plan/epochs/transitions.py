"""The state machine of a membership epoch. `api.epoch` has its states.

any state ── Begin ──▶ Starting, or Saving, or Idle if there are no members
Starting ── FirstStep ──▶ Training
Starting or Training ── OrderSave ──▶ Saving
"""

from dataclasses import dataclass, replace

from reslice_operator.api.epoch import Epoch, Idle, Names, Saving, Starting, Training
from reslice_operator.api.resize import LOSSES, Resize

_LOST_IN_HANDOVER = "a slice was lost before it reached a step boundary"


@dataclass(frozen=True, kw_only=True)
class Begin:
    """The next epoch begins."""

    members: Names
    resize: Resize | None
    """What to record unless a resize is already open. None for a job that has yet to take a step."""
    graceful: bool = False
    """The previous members are all alive, and may stop at a step boundary first."""
    only_to_save: bool = False


@dataclass(frozen=True)
class FirstStep:
    """Every member has committed a step in this epoch."""


@dataclass(frozen=True)
class OrderSave:
    """The same members are to checkpoint and stop, which needs no new epoch."""

    resize: Resize | None


@dataclass(frozen=True)
class EndHandover:
    """The previous members have stopped, or never will."""

    slice_lost: bool = False


EpochEvent = Begin | FirstStep | OrderSave | EndHandover


def transition(epoch: Epoch, event: EpochEvent) -> Epoch:
    match epoch, event:
        case _, Begin() as begin:
            return _begin(epoch, begin)
        case Starting(), FirstStep():
            return Training(members=epoch.members, handover=epoch.handover)
        case Starting() | Training(), OrderSave(new):
            resize = _merge(epoch.resize, new)
            return Saving(members=epoch.members, handover=epoch.handover, resize=resize, has_stepped=epoch.has_stepped)
        case (Idle() | Starting() | Saving()) as resizing, EndHandover(slice_lost=True) if resizing.resize:
            resize = replace(resizing.resize, cause="SliceLost", detail=_LOST_IN_HANDOVER)
            return replace(resizing, handover=(), resize=resize)
        case _, EndHandover():
            return replace(epoch, handover=())
    raise ValueError(f"an epoch that is {type(epoch).__name__} cannot take {event}")


def stopping(epoch: Epoch) -> Names:
    """The slices that must stop before a next epoch can start."""
    return epoch.handover or epoch.members


def _begin(epoch: Epoch, begin: Begin) -> Epoch:
    handover, resize = stopping(epoch) if begin.graceful else (), _merge(epoch.resize, begin.resize)
    if not begin.members:
        return Idle(handover=handover, resize=resize)
    if begin.only_to_save:
        return Saving(members=begin.members, handover=handover, resize=resize)
    return Starting(members=begin.members, handover=handover, resize=resize)


def _merge(current: Resize | None, new: Resize | None) -> Resize | None:
    """Epochs that follow each other with no step between them make one resize.

    A failure overrides a planned cause, and a hang gives way to what turns out to have caused it.
    """
    if not (current and new):
        return current or new
    is_failure = new.cause in LOSSES and current.cause in ("Growth", "Scaled")
    is_explained = new.cause in ("CheckFailed", "LinkFailed") and current.cause == "Hang"
    return replace(current, cause=new.cause, detail=new.detail) if is_failure or is_explained else current
