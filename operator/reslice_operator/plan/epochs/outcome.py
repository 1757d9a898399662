"""Decides that the job has succeeded or failed."""

from collections.abc import Sequence
from dataclasses import replace

from reslice.protocol import FINISHED_NOTE, Fault
from reslice.protocol.text import shorten
from reslice_operator.api.status import Phase, Status
from reslice_operator.plan.health.hosts import trouble_of
from reslice_operator.plan.inputs import PlanInputs
from reslice_operator.plan.observed import Host

_NOT_RUNNABLE = (2, 126, 127)
"""The exit codes for a wrong command line, and for a program that cannot be executed or found."""


def finish(inputs: PlanInputs, status: Status, phase: Phase, message: str) -> Status:
    return replace(status, phase=phase, message=shorten(message), finished_at=inputs.now)


def conclude(inputs: PlanInputs, status: Status, faults: Sequence[tuple[Host, Fault]]) -> Status:
    """The leader's script has finished. The job succeeds once the other hosts have run the rest of theirs."""
    for host, fault in faults:
        if fault.kind == "error":
            return finish(inputs, status, "Failed", f"{host}: {fault.message}")
    for host in inputs.observed.hosts:
        trouble = trouble_of(inputs, host)
        if host.heard and host.heard.report.phase == "returned" and not (trouble and trouble.verdict == "lost"):
            return status
    return finish(inputs, status, "Succeeded", "the script has finished")


def why_it_cannot_start(inputs: PlanInputs, status: Status) -> str | None:
    """A new command that ends before any host has reached `main` would end again, unless its machine is the cause."""
    revision = status.control.revision
    is_new = not status.control.size or status.is_on_trial or (revision is not None and revision.epoch > status.epoch)
    if inputs.heard or not is_new or any(record.holds_state for record in status.slices):
        return None
    for host in inputs.reporting_hosts(status, [record.name for record in status.slices if not record.ended]):
        if host.exit and (trouble := trouble_of(inputs, host)) and trouble.crash:
            has_one_machine = host.kind != "pod" and host.node is not None and host.node.place is None
            if host.exit.code in _NOT_RUNNABLE or has_one_machine:
                return f"the trainer's command cannot start: {trouble.reason}"
    return None


def left_finished_note(host: Host) -> bool:
    """The backend may add a message of its own to the note."""
    return host.exit is not None and FINISHED_NOTE in host.exit.message
