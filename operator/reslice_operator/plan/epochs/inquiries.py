"""After a hang with no odd one out, or a tie between replicas, every host is checked before a trainer starts again."""

from dataclasses import replace

from reslice_operator.api.checks import Inquiry
from reslice_operator.api.epoch import Starting
from reslice_operator.api.status import Status, with_control
from reslice_operator.plan.epochs import restarts
from reslice_operator.plan.inputs import PlanInputs

_MAX_START_TIMEOUTS = 2
"""The user's check alone may take one."""


def is_possible(inputs: PlanInputs, status: Status) -> bool:
    """A Pathways head runs no checks, and a drill's hang has no culprit to find."""
    members = [] if inputs.is_hang_drilled(status) else inputs.members(status)
    return bool(members) and all(member.host.heard and member.host.heard.report.checked for member in members)


def begin(inputs: PlanInputs, status: Status, restart: str | None = None) -> Status:
    """For the epoch that is about to begin."""
    inquiry = Inquiry(epoch=status.epoch + 1, since=inputs.now, slices=status.members, restart=restart)
    return with_control(status, checks=replace(status.control.checks, inquiry=inquiry, pairs=()))


def follow(inputs: PlanInputs, status: Status, awaited: set[str]) -> Status:
    """A member that has been evicted or lost meanwhile is taken for the cause, and the job then spends no restart."""
    if (inquiry := status.control.checks.inquiry) is None:
        return status
    is_whole = {record.name for record in status.slices if record.healthy}.issuperset(inquiry.slices)
    is_late = inputs.now - inquiry.since > _MAX_START_TIMEOUTS * inputs.deadlines.start
    is_open = isinstance(status.control.epoch, Starting) and not is_late and not awaited.isdisjoint(inquiry.slices)
    if is_whole and is_open:
        return status
    status = with_control(status, checks=replace(status.control.checks, inquiry=None))
    return restarts.count(inputs, status, inquiry.restart) if is_whole and inquiry.restart else status
