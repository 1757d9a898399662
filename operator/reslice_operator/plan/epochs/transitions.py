"""The state machine of a membership epoch. `api.epoch` has its states.

any state ── begin ──▶ Starting, or Saving, or Idle if there are no members
Starting ── first_step ──▶ Training
Starting or Training ── order_save ──▶ Saving
"""

from dataclasses import replace

from reslice_operator.api.epoch import Epoch, Idle, Names, Saving, Starting, Training
from reslice_operator.api.resize import LOSSES, Resize

_LOST_IN_HANDOVER = "a slice was lost before it reached a step boundary"


def begin(
    epoch: Epoch, members: Names, resize: Resize | None, *, graceful: bool = False, only_to_save: bool = False
) -> Epoch:
    """The next epoch. If it is `graceful`, the previous members are all alive, and may stop at a step boundary first.

    `resize` is what to record unless one is already open. It is None for a job that has yet to take a step.
    """
    handover, resize = stopping(epoch) if graceful else (), _merge(epoch.resize, resize)
    if not members:
        return Idle(handover=handover, resize=resize)
    if only_to_save:
        return Saving(members=members, handover=handover, resize=resize)
    return Starting(members=members, handover=handover, resize=resize)


def first_step(epoch: Epoch) -> Training:
    """Every member has committed a step in this epoch."""
    if not isinstance(epoch, Starting):
        raise ValueError(f"an epoch that is {epoch.state} cannot take a first step")
    return Training(members=epoch.members, handover=epoch.handover)


def order_save(epoch: Epoch, resize: Resize | None) -> Saving:
    """The same members are to checkpoint and stop, which needs no new epoch."""
    if not isinstance(epoch, Starting | Training):
        raise ValueError(f"an epoch that is {epoch.state} cannot take an order to save")
    resize = _merge(epoch.resize, resize)
    return Saving(members=epoch.members, handover=epoch.handover, resize=resize, has_stepped=epoch.has_stepped)


def end_handover(epoch: Epoch, *, slice_lost: bool = False) -> Epoch:
    """The previous members have stopped, or never will."""
    if slice_lost and not isinstance(epoch, Training) and epoch.resize:
        return replace(epoch, handover=(), resize=replace(epoch.resize, cause="SliceLost", detail=_LOST_IN_HANDOVER))
    return replace(epoch, handover=())


def stopping(epoch: Epoch) -> Names:
    """The slices that must stop before a next epoch can start."""
    return epoch.handover or epoch.members


def _merge(current: Resize | None, new: Resize | None) -> Resize | None:
    """Epochs that follow each other with no step between them make one resize.

    A failure overrides a planned cause, and a hang gives way to what turns out to have caused it.
    """
    if not (current and new):
        return current or new
    is_failure = new.cause in LOSSES and current.cause in ("Growth", "Scaled")
    is_explained = new.cause in ("CheckFailed", "LinkFailed") and current.cause == "Hang"
    return replace(current, cause=new.cause, detail=new.detail) if is_failure or is_explained else current
