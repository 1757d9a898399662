"""Judges the faults that trainers report: the job fails, restarts in place or rolls back, or a slice was lost."""

from dataclasses import replace
from typing import get_args

from reslice.protocol import Fault, SizeLimit
from reslice_operator.api.resize import LOSSES
from reslice_operator.api.status import Status, with_control
from reslice_operator.plan.epochs import inquiries, restarts, rollbacks
from reslice_operator.plan.epochs.outcome import finish
from reslice_operator.plan.epochs.triggers import Trigger
from reslice_operator.plan.health import stacks
from reslice_operator.plan.inputs import Member, PlanInputs
from reslice_operator.plan.observed import Host
from reslice_operator.plan.sizes import state_misfit

_PRECEDENCE = get_args(Fault.model_fields["kind"].annotation)


def reported(inputs: PlanInputs, status: Status) -> list[tuple[Host, Fault]]:
    """The faults of the current epoch, the likeliest cause first. What an older epoch reports disturbs nothing."""
    controller = inputs.controller_host(status)
    fault = controller.heard.report.training.fault if controller and controller.heard else None
    if controller and fault and fault.kind in ("hang", "error"):  # It will never enter the current epoch.
        return [(controller, fault)]
    entered = inputs.entered(status, status.members)
    found = [(host, report.training.fault) for host, report in entered if report.training.fault]
    return sorted(found, key=lambda pair: _PRECEDENCE.index(pair[1].kind))


def of_members(inputs: PlanInputs, status: Status) -> list[tuple[Member, Fault]]:
    """The same in rank order."""
    found = {host.uid: fault for host, fault in reported(inputs, status)}
    return [(member, found[member.host.uid]) for member in inputs.members(status) if member.host.uid in found]


def judge(
    inputs: PlanInputs, status: Status, host: Host, fault: Fault, *, no_member_lost: bool
) -> tuple[Status, Trigger | None]:
    """Until `no_member_lost` is certain, the fault may be only the effect of a slice that has failed."""
    fit = status.control.fit
    if status.control.failing or fault.kind == "error":
        return finish(inputs, status, "Failed", f"{host}: {fault.message}") if no_member_lost else status, None
    if fault.kind == "crowded":
        return with_control(status, fit=replace(fit, crowded=True)), Trigger("DeviceMemory", fault.message)
    if fault.kind == "donated":
        return with_control(status, fit=replace(fit, needs_copy=True)), Trigger("StateDonated", fault.message)
    if fault.kind == "indivisible":
        return status, Trigger("BatchSize", fault.message)
    if fault.kind == "memory":
        status = with_control(status, fit=replace(fit, too_few=max(len(status.members), fit.too_few)))
    if fault.kind == "unfit" and not state_misfit(status.control, len(status.members)):
        if status.control.size in (0, len(status.members)):  # There is no other size to go back to.
            return finish(inputs, status, "Failed", f"{host}: {fault.message}"), None
        only_size = SizeLimit(sizes=(status.control.size,), reason=fault.message)
        status = with_control(status, fit=replace(fit, only_size=only_size))
    if fault.kind in ("unfit", "memory"):
        return status, Trigger("StateSize", fault.message)
    if fault.kind == "nonfinite" and status.is_on_trial and not _has_committed(host):
        return finish(inputs, status, "Failed", fault.message), None  # A rollback would blame a good checkpoint.
    if fault.kind in ("nonfinite", "corrupt"):
        roll_back = rollbacks.after_corruption if fault.kind == "corrupt" else rollbacks.after_non_finite_loss
        if no_member_lost or not _is_starting_well(status):
            return roll_back(inputs, status, fault)
        return status, None  # The report of the epoch's first step may be on its way, and it records the resize.
    return _restart(inputs, status, host, fault) if no_member_lost else (status, None)


def _restart(inputs: PlanInputs, status: Status, host: Host, fault: Fault) -> tuple[Status, Trigger | None]:
    """A restart ends the trainers, so after a hang it first waits for their stacks."""
    if fault.kind == "crash" and host.heard and host.heard.report.terminating:  # SIGTERM also ends a loader's workers.
        return status, Trigger("SliceWarned", f"{host}: {fault.message}")
    members, found = inputs.members(status), status.control.health.stacks
    if fault.kind == "hang":
        if stacks.is_collecting(status) or stacks.hang_request(status) not in status.control.health.asked:
            return status, None
        found = found if found and found.request == stacks.hang_request(status) else None
        culprit = members[found.culprit] if found and found.culprit is not None and members else None
        summary = f". {found.summary}" if found and found.summary else ""
        trigger = Trigger("Hang", f"{culprit.host if culprit else host}: {fault.message}{summary}")
    else:
        culprit = _only_one(inputs, status, "device" if fault.kind == "device" else "crash")
        trigger = Trigger("Crash", f"{host}: {fault.message}")
    if fault.kind == "device":
        return restarts.count_device_error(inputs, status, host, culprit, trigger.detail), trigger
    resize, behind = status.control.epoch.resize, host.heard is not None and host.heard.report.epoch < status.epoch
    if behind and resize and resize.cause in LOSSES:  # It hung on the slice that was lost.
        return status, trigger
    return charge(inputs, status, trigger, culprit), trigger


def charge(inputs: PlanInputs, status: Status, trigger: Trigger, culprit: Member | None) -> Status:
    """Counts a crash or a hang as a restart. After a hang with no culprit, the hosts' checks may yet find one."""
    if culprit:
        return restarts.count_against(inputs, status, culprit, trigger.cause, trigger.detail)
    if trigger.cause == "Hang" and inquiries.is_possible(inputs, status):
        return inquiries.begin(inputs, status, trigger.detail)
    return restarts.count(inputs, status, trigger.detail)


def _only_one(inputs: PlanInputs, status: Status, kind: str) -> Member | None:
    """Trainers that have this kind of fault in several slices at once have a common cause."""
    crashed = [member for member, fault in of_members(inputs, status) if fault.kind == kind]
    return crashed[0] if len({member.slice.name for member in crashed}) == 1 else None


def _has_committed(host: Host) -> bool:
    return host.heard is not None and host.heard.report.training.resumed is not None


def _is_starting_well(status: Status) -> bool:
    healthy = {record.name for record in status.slices if record.healthy}
    return healthy >= set(status.members) and not status.control.epoch.has_stepped
