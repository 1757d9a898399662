"""The health of the Pathways head. It is the only controller, so losing it ends all of its slices."""

from dataclasses import replace

from reslice_operator.api.status import Slice, Status, with_control
from reslice_operator.plan.capacity import fleet
from reslice_operator.plan.epochs import outcome, restarts
from reslice_operator.plan.health.groups import examine
from reslice_operator.plan.health.hosts import Health, warning_of
from reslice_operator.plan.inputs import PlanInputs


def health_of(inputs: PlanInputs, status: Status) -> Health:
    record, group = status.control.controller, inputs.controller(status)
    if record is None or (group is None and record.uid is None):
        return Health("starting", "it is being created")
    if group is None or record.uid not in (None, group.uid):
        return Health("lost", "it was deleted")
    health = examine(inputs, group, record.fingerprint, is_controller=True)
    for host in group.hosts:
        if host.server_failure and health.verdict != "lost":  # It is restarted, but has forgotten the head's arrays.
            return Health("lost", host.server_failure, crash=not warning_of(host))
    return Health("lost", "it failed to start") if group.finished and health.verdict == "starting" else health


def update(inputs: PlanInputs, status: Status) -> Status:
    record, group = status.control.controller, inputs.controller(status)
    if record is None:
        return status
    health = health_of(inputs, status)
    if health.verdict != "lost":
        record = replace(
            record,
            uid=group.uid if group else None,
            fingerprint=health.fingerprint or record.fingerprint,
            warning=health.reason if health.verdict == "warned" else None,
        )
    elif group and group.queued:
        queued = tuple(Slice(name=s.name, index=s.index, uid=s.uid, state="Queued") for s in status.slices)
        status, record = replace(status, slices=queued), replace(record, fingerprint=None, warning=None)
    else:
        status = fleet.end_all(status, "Lost", f"the Pathways head was lost: {health.reason}")
        return restarts.count(inputs, status, health.reason) if health.crash else status
    return with_control(status, controller=record)


def is_ready(status: Status) -> bool:
    return bool(status.control.controller and status.control.controller.fingerprint)


def has_finished(inputs: PlanInputs, status: Status) -> bool:
    host = inputs.controller_host(status)
    if host is None or host.exit is None or host.exit.code != 0:
        return False
    if not inputs.traits.reports:  # Many scripts answer SIGTERM by exiting with 0.
        return not warning_of(host)
    # A wrapper shell can exit with 0 after a crash, so the SDK must have said that the script finished.
    return outcome.left_finished_note(host) or bool(host.heard and host.heard.report.finished)
