"""Judges the faults that trainers report: the job fails, restarts in place or rolls back, or a slice was lost."""

from dataclasses import replace

from reslice.protocol import Fault
from reslice_operator.api.status import Status
from reslice_operator.plan.epochs.outcome import count_restart, finish
from reslice_operator.plan.epochs.triggers import Trigger
from reslice_operator.plan.inputs import PlanInputs
from reslice_operator.plan.observed import Host

_PRECEDENCE = ("stale", "crowded", "error", "nonfinite", "indivisible", "unfit", "memory", "crash", "hang", "link")
"""One trainer's fault breaks the others' collectives, so the first kind here that is present is the cause."""


def reported(inputs: PlanInputs, status: Status) -> list[tuple[Host, Fault]]:
    """The faults of the current epoch, the likeliest cause first. What an older epoch reports disturbs nothing."""
    controller = inputs.controller_host(status)
    fault = controller.heard.report.fault if controller and controller.heard else None
    if controller and fault and fault.kind in ("hang", "error"):  # It will never enter the current epoch.
        return [(controller, fault)]
    found = [
        (host, host.heard.report.fault)
        for host in inputs.reporting_hosts(status, status.members)
        if host.heard and host.heard.report.epoch == status.epoch and host.heard.report.fault
    ]
    return sorted(found, key=lambda pair: _PRECEDENCE.index(pair[1].kind))


def judge(
    inputs: PlanInputs, status: Status, host: Host, fault: Fault, *, no_member_lost: bool
) -> tuple[Status, Trigger | None]:
    """Until `no_member_lost` is certain, the fault may be only the effect of a slice that has failed."""
    if fault.kind == "stale":
        return replace(status, control=replace(status.control, stale=True)), Trigger("StaleProgram", fault.message)
    if fault.kind == "crowded":
        return replace(status, control=replace(status.control, crowded=True)), Trigger("DeviceMemory", fault.message)
    if fault.kind == "indivisible":
        return status, Trigger("BatchSize", fault.message)
    if fault.kind == "memory":
        too_few = max(len(status.members), status.control.too_few or 0)
        status = replace(status, control=replace(status.control, too_few=too_few))
    if fault.kind in ("unfit", "memory"):
        return status, Trigger("StateSize", fault.message)
    if fault.kind == "nonfinite":
        if no_member_lost or not _is_starting_well(status):
            return _roll_back(inputs, status, fault)
        return status, None  # The report of the epoch's first step may be on its way, and it records the resize.
    if not no_member_lost:
        return status, None
    message = f"{host}: {fault.message}"
    if fault.kind == "error":
        return finish(inputs, status, "Failed", message), None
    resize, behind = status.control.epoch.resize, host.heard is not None and host.heard.report.epoch < status.epoch
    if not (behind and resize and resize.cause == "SliceLost"):  # In that case it hung on the slice that was lost.
        status = count_restart(inputs, status, message)
    return status, Trigger("Hang" if fault.kind == "hang" else "Crash", message)


def _is_starting_well(status: Status) -> bool:
    healthy = {record.name for record in status.slices if record.healthy}
    return healthy >= set(status.members) and not status.control.epoch.has_stepped


def _roll_back(inputs: PlanInputs, status: Status, fault: Fault) -> tuple[Status, Trigger | None]:
    earlier = status.control.nonfinite_step
    if earlier is not None and fault.step <= earlier:
        return finish(inputs, status, "Failed", f"{fault.message}, again after a rollback"), None
    control = replace(
        status.control,
        nonfinite_step=fault.step,
        max_restore_step=max(0, fault.step - 2),  # The loss of step n is computed from the state after step n - 1.
        rollback_epoch=status.epoch + 1,
    )
    # Only the trainers know how far back they will go, so they may abandon the last checkpoint too.
    return replace(status, checkpoint=None, control=control), Trigger("NonFiniteLoss", fault.message)
