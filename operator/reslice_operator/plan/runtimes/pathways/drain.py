"""Gives up a warned Pathways slice without losing a step.

Pathways' slice IDs need not match our indexes, so the head cannot be told which slice to stop using. Instead it
snapshots and pauses. Once it reports that the state would survive, the warned slices are deleted. When their workers
have gone, the head continues with the slices that still answer its probe.
"""

from dataclasses import replace

from reslice.protocol import DRAIN_SECONDS, Report
from reslice_operator.api.control import Drain
from reslice_operator.api.epoch import Saving, Starting, Training
from reslice_operator.api.status import Slice, Status, with_control
from reslice_operator.plan.inputs import PlanInputs
from reslice_operator.plan.observed import Group, Host


def _head_report(inputs: PlanInputs, status: Status) -> Report | None:
    host = inputs.controller_host(status)
    return host.heard.report if host and host.heard else None


def _warned(status: Status) -> list[Slice]:
    return [record for record in status.slices if record.state == "Draining"]


def unannounced(status: Status) -> Slice | None:
    """A warned slice that the head has not paused for. It may be in the mesh even if we count it as a spare."""
    epoch, drain = status.control.epoch, status.control.drain
    if not isinstance(epoch, Starting | Training):
        return None
    announced = drain.warned if drain and isinstance(epoch, Starting) else ()
    return next((record for record in _warned(status) if record.uid not in announced), None)


def advance(inputs: PlanInputs, status: Status) -> Status:
    drain, report = status.control.drain or Drain(), _head_report(inputs, status)
    if drain.removed and _is_over(inputs, drain, report):
        drain = Drain()
    drain = replace(drain, warned=tuple(record.uid for record in _warned(status) if record.uid))
    if report is None or not _may_remove(inputs, status, drain, report):
        return with_control(status, drain=drain if drain.size else None)
    removal = Drain(
        removed=(*drain.removed, *drain.warned),
        removed_at=inputs.now,
        silent_before=drain.silent_before if drain.removed else report.probe.unresponsive,
    )
    status = status.ending("Released", {record.name: record.reason for record in _warned(status)})
    return with_control(status, drain=removal)


def _may_remove(inputs: PlanInputs, status: Status, drain: Drain, report: Report) -> bool:
    controller = inputs.controller(status)
    if not drain.warned or (controller and controller.queued):  # The queue removes the hosts, and the slices stay.
        return False
    paused = report.epoch == status.epoch and not isinstance(status.control.epoch, Saving)
    return paused and (report.probe.expendable or 0) >= drain.size


def _is_over(inputs: PlanInputs, drain: Drain, report: Report | None) -> bool:
    """A replacement may answer before the head has missed the slice, so the hosts count as well as the probe."""
    newly_silent = set(report.probe.unresponsive if report else ()) - set(drain.silent_before)
    answering = any(host.slice_uid in drain.removed and _may_answer(host) for host in inputs.observed.hosts)
    overdue = inputs.now - (drain.removed_at or 0) > DRAIN_SECONDS
    return len(newly_silent) >= len(drain.removed) or not answering or overdue


def _may_answer(host: Host) -> bool:
    return host.running and host.exit is None and host.node is not None and not host.node.unreachable


def has_lingering_predecessor(inputs: PlanInputs, group: Group) -> bool:
    """A deleted slice's worker may answer the probe until its grace period ends, and pass for its replacement."""
    return any(h.slice_name == group.name and h.slice_uid != group.uid for h in inputs.leaving if _may_answer(h))
