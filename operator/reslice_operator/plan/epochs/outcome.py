"""Decides that the job has succeeded or failed."""

from collections.abc import Sequence
from dataclasses import replace

from reslice._text import shorten
from reslice.protocol import FINISHED_NOTE, Fault
from reslice_operator.api.status import Phase, Status
from reslice_operator.plan.health.hosts import RECONNECT_SECONDS, trouble_of, warning_of
from reslice_operator.plan.inputs import PlanInputs
from reslice_operator.plan.observed import Host


def finish(inputs: PlanInputs, status: Status, phase: Phase, message: str) -> Status:
    return replace(status, phase=phase, message=shorten(message), finished_at=inputs.now)


def conclude(inputs: PlanInputs, status: Status, faults: Sequence[tuple[Host, Fault]]) -> Status:
    """The leader's script has finished. The job succeeds once the other hosts have run the rest of theirs."""
    for host, fault in faults:
        if fault.kind == "error":
            return finish(inputs, status, "Failed", f"{host}: {fault.message}")
    for host in inputs.observed.hosts:
        trouble = trouble_of(inputs, host)
        if host.heard and host.heard.report.phase == "returned" and not (trouble and trouble.lost):
            return status
    return finish(inputs, status, "Succeeded", "the script has finished")


def left_finished_note(host: Host) -> bool:
    """The backend may add a message of its own to the note."""
    return host.exit is not None and FINISHED_NOTE in host.exit.message


def may_have_finished_unheard(inputs: PlanInputs, status: Status, host: Host) -> bool:
    """An older SDK leaves no note. If it ended while the operator was down, its exit code is the only evidence."""
    if status.control.confirms_finish or host.exit is None or host.exit.code != 0:
        return False
    heard_lately = host.heard is not None and inputs.now - host.heard.at < RECONNECT_SECONDS
    return not heard_lately and not warning_of(host)
