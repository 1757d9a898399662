"""Turns a change of membership into a new epoch: graceful when all old members are alive, abrupt otherwise."""

from dataclasses import replace

from reslice.protocol.text import shorten
from reslice_operator.api.epoch import Epoch, Names, Saving
from reslice_operator.api.resize import Resize
from reslice_operator.api.status import Status, with_control
from reslice_operator.plan.epochs import faults, triggers
from reslice_operator.plan.epochs.transitions import begin, end_handover, order_save, stopping
from reslice_operator.plan.epochs.triggers import Trigger
from reslice_operator.plan.inputs import PlanInputs
from reslice_operator.plan.sizes import state_misfit

_MAX_DETAIL = 300


def advance(
    inputs: PlanInputs, status: Status, chosen: Names, restart: Trigger | None, pause: Trigger | None
) -> Status:
    """Even if the members stay the same, `restart` begins an epoch abruptly and `pause` begins one gracefully."""
    status = with_control(status, epoch=_follow_handover(inputs, status))
    epoch, stop = status.control.epoch, triggers.reason_to_stop(inputs, status)
    members = () if stop else chosen
    savers = _savers(inputs, status) if not members and epoch.members and inputs.spec.checkpoint else ()
    indexes = {record.name: record.index for record in status.slices}
    members = tuple(sorted(members or savers, key=lambda name: (indexes[name], name)))
    members = inputs.traits.in_rank_order(status, members)

    if members == epoch.members and bool(savers) == isinstance(epoch, Saving):
        restart = restart or triggers.unseen_failure(inputs, status)
        trigger = restart or pause
        if trigger is None:
            return status
    else:
        trigger = restart or triggers.membership_change(status, stop, len(members))
        if savers and members == epoch.members and not restart:
            return with_control(status, epoch=order_save(epoch, _resize(inputs, status, trigger)))

    graceful = not restart and inputs.traits.reports and _alive(status, stopping(epoch)) == stopping(epoch)
    begun = begin(epoch, members, _resize(inputs, status, trigger), graceful=graceful, only_to_save=bool(savers))
    joiners = set(members) - set(epoch.members)
    slices = tuple(replace(record, holds_state=True) if record.name in joiners else record for record in status.slices)
    return with_control(replace(status, epoch=status.epoch + 1, slices=slices), epoch=begun)


def _alive(status: Status, names: Names) -> Names:
    alive = {record.name for record in status.slices if record.alive}
    return tuple(name for name in names if name in alive)


def _follow_handover(inputs: PlanInputs, status: Status) -> Epoch:
    epoch = status.control.epoch
    if not (handover := epoch.handover):
        return epoch
    if inputs.current_reports(status, handover):
        return end_handover(epoch)
    if _alive(status, handover) != handover:
        return end_handover(epoch, slice_lost=True)
    broken = any(report.training.broke_off for _, report in inputs.entered(status, handover))
    return end_handover(epoch) if broken else epoch


def _savers(inputs: PlanInputs, status: Status) -> Names:
    """The slices that checkpoint before the job stops or waits. Any that has the state will do, a warned one too.

    There may be fewer than `min`, but the state must fit them. The others serve their parts of it.
    """
    if inputs.why_directory_is_awaited(status):
        return ()
    reports = inputs.current_reports(status, status.members)
    if isinstance(status.control.epoch, Saving):
        out_of_memory = any(fault.kind == "memory" for _, fault in faults.reported(inputs, status))
        if out_of_memory or (reports and all(report.phase == "paused" for report in reports)):
            return ()
    holders = tuple(record.name for record in status.slices if record.alive and record.holds_state)
    # A controller's mesh need not be made of the members, so it may still be whole when all of them are lost.
    mesh_is_whole = any(
        r.probe.expendable is not None and r.training.step is not None and not r.training.mesh_broken for r in reports
    )
    others = tuple(record.name for record in status.slices if record.alive) if mesh_is_whole else ()
    members = _alive(status, status.members)
    able = members or holders or others
    if able and state_misfit(status.control, len(able)):  # An idle slice may make up a size that fits.
        able = tuple(dict.fromkeys([*members, *holders, *(record.name for record in status.slices if record.healthy)]))
    return able[: max((n for n in range(len(able) + 1) if not state_misfit(status.control, n)), default=0)]


def _resize(inputs: PlanInputs, status: Status, trigger: Trigger) -> Resize | None:
    if not status.control.size:
        return None  # The job has yet to take a step.
    return Resize(
        time=inputs.now,
        epoch=status.epoch + 1,
        step=status.step,
        from_=status.control.size,
        cause=trigger.cause,
        detail=shorten(trigger.detail, _MAX_DETAIL),
    )
