"""Copies what the trainers report into the status, and closes a resize when training has resumed."""

from collections.abc import Sequence

from reslice.protocol import Resumed, Transfer
from reslice_operator.api.status import Copy, LossPoint, Resize, ResizeSeconds, Status
from reslice_operator.plan.situation import Situation

MOST_RESIZES = 50


def absorb(situation: Situation, status: Status) -> Status:
    status = _absorb_steps(situation, status)
    status = _absorb_checkpoints(situation, status)
    if situation.heard:  # It is stored for an operator that restarts and finds only an exit code.
        status = status.noting(confirms_finish=all(heard.report.confirms_finish for heard in situation.heard) or None)
    control = status.control
    if control.resumed or control.saving or not control.members:
        return status
    if situation.spec.self_managed:
        return _resume(situation, status, [])
    reports = situation.roll_call(status, control.members) or []
    resumed = [report.resumed for report in reports if report.resumed]
    return _resume(situation, status, resumed) if resumed and len(resumed) == len(reports) else status


def _copy(transfer: Transfer, time: float) -> Copy:
    return Copy(
        step=transfer.step,
        time=round(time, 3),
        gigabytes=round(transfer.gigabytes, 6),
        gigabytes_per_second=round(transfer.rate, 3),
    )


def _absorb_steps(situation: Situation, status: Status) -> Status:
    # Any epoch's word is good for this much: a step was once committed, so state should exist.
    reached = max([status.reached_step, *(heard.report.step or 0 for heard in situation.heard)])
    status = status.but(reached_step=reached)
    current = [h for h in situation.heard if h.report.epoch == status.epoch and h.report.step is not None]
    if not current:
        return status
    newest = max((heard.report for heard in current), key=lambda report: report.step or 0)
    status = status.but(step=newest.step, loss=status.loss if newest.loss is None else newest.loss)
    for heard in current:
        report = heard.report
        if report.divides:
            status = status.noting(divides=report.divides)
        if report.losses:
            status = status.but(losses=tuple(LossPoint(step=step, loss=loss) for step, loss in report.losses))
        if report.snapshot and not (status.snapshot and status.snapshot.step == report.snapshot.step):
            status = status.but(snapshot=_copy(report.snapshot, heard.at - report.snapshot_age))
    return status


def _absorb_checkpoints(situation: Situation, status: Status) -> Status:
    for heard in situation.heard:
        save = heard.report.save
        if save and save.epoch is not None and save.epoch < (status.control.rollback_epoch or 0):
            continue
        if save and (status.checkpoint is None or save.step > status.checkpoint.step):
            status = status.but(checkpoint=_copy(save, heard.at)).noting(save_error=None)
    for heard in situation.heard:
        if heard.report.epoch == status.epoch and heard.report.save_error:
            status = status.noting(save_error=heard.report.save_error)
    return status


def _resume(situation: Situation, status: Status, reports: Sequence[Resumed]) -> Status:
    members, resize = set(status.control.members), status.control.resize
    slices = tuple(s.but(holds_state=s.name in members, trained=s.name in members) for s in status.slices)
    status = status.but(slices=slices).noting(
        resumed=True, size=len(members), resize=None, ceiling=None, crashed_at=None
    )
    if resize is None:
        return status
    if reports and len(members) == resize.from_ and not any(report.source for report in reports):
        return status  # The head never left the slices that it was on.
    if reports:
        resize = _cost(resize, reports, situation.now)
    resize = resize.but(epoch=status.epoch, to=len(members))
    return status.but(
        resizes=(*status.resizes, resize)[-MOST_RESIZES:],
        resize_count=status.resize_count + 1,
        steps_lost=status.steps_lost + (resize.steps_lost or 0),
    )


def _cost(resize: Resize, reports: Sequence[Resumed], now: float) -> Resize:
    """Survivors time the resize on their own clocks. With no survivor, the operator's clock has to do."""
    # An epoch of this resize may have gone back to a checkpoint and taken a step, and been replaced unheard.
    rewinds = [r.rewind[1] for r in reports if r.rewind and 0 < resize.epoch <= r.rewind[0]]
    step = min([reports[0].step, *rewinds])
    survivors = [report for report in reports if report.downtime is not None]
    witness = min(survivors, key=lambda report: report.downtime or 0, default=reports[0])
    total = now - resize.time if witness.downtime is None else witness.downtime
    detect, resume = round(min(witness.detect, total), 3), round(witness.resume, 3)
    swap = round(max(0.0, total - detect - resume), 3)
    reached = max(0 if witness.ahead else resize.step, *(report.reached for report in reports))
    return resize.but(
        step=step,
        restored_from="checkpoint" if rewinds or any(r.source == "checkpoint" for r in reports) else reports[0].source,
        steps_lost=max(0, reached - step),
        seconds=ResizeSeconds(total=round(detect + swap + resume, 3), detect=detect, swap=swap, resume=resume),
    )
