"""Keeps the budget of restarts, and evicts a host that keeps causing them."""

from dataclasses import replace

from reslice._text import shorten
from reslice_operator.api.health import Offence
from reslice_operator.api.resize import Cause
from reslice_operator.api.status import Status
from reslice_operator.plan.epochs.outcome import finish
from reslice_operator.plan.health import evictions
from reslice_operator.plan.health.backoff import REMEMBERED_SECONDS
from reslice_operator.plan.inputs import Member, PlanInputs

REFILL_SECONDS = 3600.0
_MAX_REMEMBERED = 64


def count(inputs: PlanInputs, status: Status, message: str) -> Status:
    """Fails the job instead if `maxRestarts` is used up."""
    notes = replace(status.control.health, productive_at_restart=status.goodput.seconds.get("productive", 0))
    control = replace(status.control, last_crash=shorten(message), crashed_at=inputs.now, health=notes)
    status = replace(status, control=control)
    if status.restarts_spent >= inputs.spec.max_restarts:
        giving_up = f"\nGiving up: spec.maxRestarts is {inputs.spec.max_restarts}."
        return finish(inputs, status, "Failed", message + giving_up)
    return replace(status, restarts=status.restarts + 1)


def refill(status: Status) -> Status:
    """Replayed steps are not productive, so a job that keeps crashing at one step never earns this."""
    healthy_seconds = status.goodput.seconds.get("productive", 0) - status.control.health.productive_at_restart
    if not status.restarts_spent or healthy_seconds < REFILL_SECONDS:
        return status
    status = evictions.with_notes(status, replace(status.control.health, offences=()))
    return replace(status, restarts_excused=status.restarts)


def count_against(inputs: PlanInputs, status: Status, culprit: Member, cause: Cause, message: str) -> Status:
    """A fault that comes again on another machine, at the same rank or step, is the script's after all."""
    host, node = culprit.host, culprit.host.node
    new = Offence(
        time=inputs.now,
        machine=node.name if node and node.place else host.name,  # Without a place, all hosts may share one node.
        rank=culprit.rank,
        step=(host.heard and host.heard.report.step) or 0,
    )
    offences = [*(each for each in status.control.health.offences if inputs.now - each.time < REMEMBERED_SECONDS), new]
    alike = {each.machine for each in offences if each.rank == new.rank or each.step == new.step} - {new.machine}
    is_repeated = sum(each.machine == new.machine for each in offences) > 1
    evicts = is_repeated and not alike and evictions.size_without(inputs, status, culprit.slice.name) > 0
    changed = {new.machine} if evicts else alike
    judged = [replace(each, excused=evicts) if each.machine in changed else each for each in offences]
    excused = (status.restarts_excused or 0) + sum(a.excused - b.excused for a, b in zip(judged, offences, strict=True))
    notes = replace(status.control.health, offences=tuple(judged[-_MAX_REMEMBERED:]))
    status = evictions.with_notes(replace(status, restarts_excused=excused or None), notes)
    if alike:
        message += (
            "\nThis has also happened on another host at the same rank or step, so the script is the likely cause."
        )
    if evicts:
        reason = f"{host} has crashed or hung twice within an hour"
        status = evictions.evict(inputs, status, culprit, cause, reason, drill=False)
    return count(inputs, status, message)
