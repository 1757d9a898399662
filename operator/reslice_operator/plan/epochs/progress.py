"""Copies what the trainers report into the status, and closes a resize when training has resumed."""

from collections.abc import Sequence
from dataclasses import replace

from reslice.protocol import Resumed, Transfer
from reslice.protocol.text import shorten
from reslice_operator.api.epoch import Starting
from reslice_operator.api.resize import LOSSES, Resize, ResizeSeconds
from reslice_operator.api.status import Copy, LossPoint, Status, with_control
from reslice_operator.plan.epochs import revisions
from reslice_operator.plan.epochs.transitions import first_step
from reslice_operator.plan.inputs import PlanInputs

MAX_RESIZES = 50
_FAILURES = (*LOSSES, "CheckFailed", "Crash", "Hang", "DeviceMemory", "StateDonated")
_ROLLBACKS = ("NonFiniteLoss", "SliceCorrupt")
_MAX_UNFINISHED = 2
"""One host may have committed a step while another has yet to finish the one before."""
_MAX_FAILURE = 200
_NOTABLE_SECONDS = 0.1


def record(inputs: PlanInputs, status: Status) -> Status:
    status = _record_checkpoints(inputs, _record_steps(inputs, _record_size_limits(inputs, status)))
    if not isinstance(status.control.epoch, Starting):
        return _record_recompiling(inputs, status)
    if not inputs.traits.reports:
        return resume(inputs, status, [])
    reports = inputs.current_reports(status, status.members)
    resumed = [report.training.resumed for report in reports if report.training.resumed]
    is_whole = len(resumed) == len(reports) or inputs.traits.wraps_command  # Often only one rank prints its steps.
    return resume(inputs, status, resumed) if resumed and is_whole else status


def _record_recompiling(inputs: PlanInputs, status: Status) -> Status:
    """What is first called after the first step, such as the snapshots' checks, is also compiled for the new size."""
    last = status.resizes[-1] if status.resizes else None
    reports = [heard.report for heard in inputs.heard if last and heard.report.epoch == last.epoch]
    recompile = max((report.training.recompile_seconds for report in reports), default=0)
    if not (last and (before := last.seconds) and recompile > (before.recompile or 0) + _NOTABLE_SECONDS):
        return status
    total = round(before.detect + before.swap + before.resume + recompile, 3)
    last = replace(last, seconds=replace(before, total=total, recompile=recompile))
    return replace(status, resizes=(*status.resizes[:-1], last))


def _copy(transfer: Transfer, time: float) -> Copy:
    return Copy(
        step=transfer.step,
        time=round(time, 3),
        gigabytes=round(transfer.gigabytes, 9),
        gigabytes_per_second=round(transfer.rate, 9),
    )


def _record_size_limits(inputs: PlanInputs, status: Status) -> Status:
    for heard in inputs.heard_of_revision(status):
        training = heard.report.training
        if heard.report.epoch == status.epoch and training.size_limits is not None:
            fit = replace(status.control.fit, sharded=training.sharded, size_limits=training.size_limits)
            return with_control(status, fit=fit)
    return status


def _record_steps(inputs: PlanInputs, status: Status) -> Status:
    # A report from any epoch proves that a step was once committed, and so that there is state to restore.
    known = inputs.heard_of_revision(status)
    reached = max([status.reached_step, *(heard.report.training.step or 0 for heard in known)])
    current = [
        heard for heard in known if heard.report.epoch == status.epoch and heard.report.training.step is not None
    ]
    if not current:
        return replace(status, reached_step=reached)
    newest = max((heard.report.training for heard in current), key=lambda training: training.step or 0)
    divides, curve, snapshot = status.control.fit.divides, None, status.snapshot
    interval, donation = status.snapshot_every_steps, status.donation
    for heard in current:
        report = heard.report
        divides, curve = report.training.divides or divides, report.training.losses or curve
        interval, donation = report.training.snapshot_every_steps or interval, report.training.donation or donation
        if report.training.snapshot and not (snapshot and snapshot.step == report.training.snapshot.step):
            snapshot = _copy(report.training.snapshot, heard.at - report.training.snapshot_age)
    return replace(
        status,
        reached_step=reached,
        step=newest.step or 0,
        loss=status.loss if newest.loss is None else newest.loss,
        losses=tuple(LossPoint(step=step, loss=loss) for step, loss in curve) if curve else status.losses,
        snapshot=snapshot,
        snapshot_every_steps=interval,
        donation=donation,
        control=replace(status.control, fit=replace(status.control.fit, divides=divides)),
    )


def _record_checkpoints(inputs: PlanInputs, status: Status) -> Status:
    checkpoint, error = status.checkpoint, status.control.save_error
    for heard in inputs.heard_of_revision(status):
        save = heard.report.save
        if save is None or (save.epoch is not None and save.epoch < status.control.rollback.epoch):
            continue
        if checkpoint is None or save.step > checkpoint.step:
            checkpoint, error = _copy(save, heard.at), None
    for heard in inputs.heard_of_revision(status):
        if heard.report.epoch == status.epoch:
            error = heard.report.training.save_error or error
    return replace(status, checkpoint=checkpoint, control=replace(status.control, save_error=error))


def resume(inputs: PlanInputs, status: Status, reports: Sequence[Resumed]) -> Status:
    members, resize = set(status.members), status.control.epoch.resize
    slices = tuple(replace(s, holds_state=s.name in members, trained=s.name in members) for s in status.slices)
    rollback = replace(status.control.rollback, ceiling=None)
    epoch, went_back = first_step(status.control.epoch), status.is_rewinding
    status = with_control(status, epoch=epoch, size=len(members), rollback=rollback, crashed_at=None)
    status = revisions.pass_trial(replace(status, slices=slices))
    if resize is None:
        return status
    if reports and len(members) == resize.from_ and not any(report.source for report in reports):
        return status  # A controller never left the slices that it was on.
    before = resize.step
    if reports:
        resize = _with_cost(resize, reports, inputs.now)
    if not inputs.traits.has_sdk:
        resize = replace(resize, rescued=None, rescue_failure=None)
    if went_back:
        detail = f"resumeFrom chose the step, in place of step {before}"
        resize = replace(resize, steps_lost=0, rescued=None, rescue_failure=None, detail=detail)
    resize = replace(resize, epoch=status.epoch, to=len(members))
    return replace(
        status,
        resizes=(*status.resizes, resize)[-MAX_RESIZES:],
        resize_count=status.resize_count + 1,
        steps_lost=status.steps_lost + (resize.steps_lost or 0),
    )


def _with_cost(resize: Resize, reports: Sequence[Resumed], now: float) -> Resize:
    """Survivors time the resize on their own clocks. With no survivor, the operator's clock is used."""
    # An earlier epoch of this resize may have restored a checkpoint, taken a step, and ended before it was heard.
    rewinds = [r.rewind[1] for r in reports if r.rewind and 0 < resize.epoch <= r.rewind[0]]
    step = min([reports[0].step, *rewinds])
    survivors = [report for report in reports if report.downtime is not None]
    timed = min(survivors, key=lambda report: report.downtime or 0, default=reports[0])
    total = now - resize.time if timed.downtime is None else timed.downtime
    detect, resuming = round(min(timed.detect, total), 3), round(timed.resume, 3)
    swap = round(max(0.0, total - detect - resuming), 3)
    reached = max(0 if timed.ahead else resize.step, *(report.reached for report in reports))
    resize = replace(resize, step=step, steps_lost=max(0, reached - step))
    broke_off = resize.cause in _FAILURES or (resize.steps_lost and resize.cause not in _ROLLBACKS)
    return replace(
        _with_rescue(resize, reports, reached) if broke_off else resize,
        restored_from="checkpoint" if rewinds or any(r.source == "checkpoint" for r in reports) else reports[0].source,
        seconds=ResizeSeconds(total=round(detect + swap + resuming, 3), detect=detect, swap=swap, resume=resuming),
    )


def _with_rescue(resize: Resize, reports: Sequence[Resumed], reached: int) -> Resize:
    """A step is committed while it runs. If no host could rescue it, it had not finished, and so was not lost."""
    rescues = [report.rescue for report in reports if report.rescue]
    steps = [r.step for r in rescues if r.step is not None and r.step >= reached - _MAX_UNFINISHED]
    failure = next((rescue.failure for rescue in rescues if rescue.failure), None)
    rescued = bool(steps) and resize.step >= min(steps)
    if not (rescued or failure or resize.steps_lost):
        return resize
    if not (rescues or any(report.downtime is not None for report in reports)):
        failure = "no host survived, so steps after the last that was reported are not counted"
    elif not (rescued or failure):
        failure = "the survivors did not have all of one step" if steps else "no trainer has reported one"
    return replace(
        resize,
        rescued=rescued,
        rescue_failure=failure and shorten(failure, _MAX_FAILURE),
        steps_lost=0 if rescued and not failure else resize.steps_lost,
    )
