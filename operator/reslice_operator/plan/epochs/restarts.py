"""Keeps the budget of restarts, and evicts a host that keeps causing them."""

from dataclasses import replace

from reslice.protocol.text import shorten
from reslice_operator.api.control import Kills
from reslice_operator.api.health import Offence
from reslice_operator.api.resize import Cause
from reslice_operator.api.status import Status, with_control
from reslice_operator.plan.epochs.outcome import finish
from reslice_operator.plan.health import evictions
from reslice_operator.plan.health.backoff import REMEMBERED_SECONDS
from reslice_operator.plan.health.hosts import is_killed, trouble_of
from reslice_operator.plan.inputs import Member, PlanInputs
from reslice_operator.plan.observed import Host

REFILL_SECONDS = 3600.0
_MAX_REMEMBERED = 64
_KILLS_IN_A_ROW = 3
_BLAME = "so the script is the likely cause."


def count(inputs: PlanInputs, status: Status, message: str) -> Status:
    """Fails the job instead if `maxRestarts` is used up."""
    notes = replace(status.control.health, productive_at_restart=status.goodput.seconds.get("productive", 0))
    status = with_control(status, last_crash=shorten(message), crashed_at=inputs.now, health=notes)
    if inputs.is_hang_drilled(status):
        return replace(status, restarts=status.restarts + 1, restarts_excused=(status.restarts_excused or 0) + 1)
    if status.restarts_spent >= inputs.spec.max_restarts:
        giving_up = f"\nGiving up: {inputs.terms.field('maxRestarts')} is {inputs.spec.max_restarts}."
        return finish(inputs, status, "Failed", message + giving_up)
    return replace(status, restarts=status.restarts + 1)


def refill(status: Status) -> Status:
    """Replayed steps are not productive, so a job that keeps crashing at one step never earns this."""
    healthy_seconds = status.goodput.seconds.get("productive", 0) - status.control.health.productive_at_restart
    if not status.restarts_spent or healthy_seconds < REFILL_SECONDS:
        return status
    status = with_control(status, health=replace(status.control.health, offences=()))
    return replace(status, restarts_excused=status.restarts)


def _offences(inputs: PlanInputs, status: Status) -> list[Offence]:
    return [each for each in status.control.health.offences if inputs.now - each.time < REMEMBERED_SECONDS]


def _offence(inputs: PlanInputs, host: Host, rank: int) -> Offence:
    step = host.heard and host.heard.report.training.step
    if inputs.traits.wraps_command:  # Most of a Program's hosts print no steps.
        step = max((heard.report.training.step or 0 for heard in inputs.heard), default=0)
    return Offence(time=inputs.now, machine=host.machine, rank=rank, step=step or 0)


def _with_offences(status: Status, offences: list[Offence]) -> Status:
    return with_control(status, health=replace(status.control.health, offences=tuple(offences[-_MAX_REMEMBERED:])))


def count_against(inputs: PlanInputs, status: Status, culprit: Member, cause: Cause, message: str) -> Status:
    """A fault that comes again on another machine, at the same rank or step, is the script's after all."""
    if inputs.is_hang_drilled(status):
        return count(inputs, evictions.convict(inputs, status, culprit.host, cause, message, evicts=False), message)
    new = _offence(inputs, culprit.host, culprit.rank)
    offences = [*_offences(inputs, status), new]
    alike = {each.machine for each in offences if each.rank == new.rank or each.step == new.step} - {new.machine}
    is_repeated = sum(each.machine == new.machine for each in offences) > 1
    evicts = is_repeated and not alike and evictions.size_without(inputs, status, culprit.slice.name) > 0
    changed = {new.machine} if evicts else alike
    judged = [replace(each, excused=evicts) if each.machine in changed else each for each in offences]
    excused = (status.restarts_excused or 0) + sum(a.excused - b.excused for a, b in zip(judged, offences, strict=True))
    status = _with_offences(replace(status, restarts_excused=excused or None), judged)
    if alike:
        message += f"\nThis has also happened on another host at the same rank or step, {_BLAME}"
        status = evictions.acquit(status, ("Crash", "Hang"), alike)
    if evicts:
        reason = f"{culprit.host} has crashed or hung twice within an hour. {message}"
        status = evictions.convict(inputs, status, culprit.host, cause, reason)
    elif cause == "Hang" or (is_repeated and not alike):
        # With no other host to try, only faults at different steps speak against the node and not the script.
        is_bad = not alike and len({each.step for each in offences if each.machine == new.machine}) > 1
        status = evictions.convict(inputs, status, culprit.host, cause, message, evicts=False, blames_node=is_bad)
    return count(inputs, status, message)


def count_device_error(inputs: PlanInputs, status: Status, host: Host, culprit: Member | None, message: str) -> Status:
    """It is tried again in place and then on other hardware. Only what survives both is put down to the script.

    Without a `culprit`, several slices had it at once, or a controller had it, which cannot tell on which slice.
    """
    controller = status.control.controller
    new = _offence(inputs, culprit.host, culprit.rank) if culprit else _offence(inputs, host, -1)
    new = new if culprit else replace(new, machine=controller.name if controller else "")
    new, earlier = replace(new, device=True), [each for each in _offences(inputs, status) if each.device]
    here = [each for each in earlier if each.machine == new.machine]
    elsewhere = [each for each in earlier if each not in here and (each.rank == new.rank or each.step == new.step)]
    can_move = culprit or (controller and inputs.spec.checkpoint)
    if len(elsewhere) > 1 or (here and not can_move):
        where = "on other hosts" if elsewhere else "after a restart"
        status = evictions.acquit(status, ("Crash",), {each.machine for each in elsewhere})
        return finish(inputs, status, "Failed", f"{message}\nThe device's error has come again {where}, {_BLAME}")
    offences = [*_offences(inputs, status), new]
    if len(here) != 1:  # If a replacement lands on the same machine, only `maxRestarts` ends the loop.
        return count(inputs, _with_offences(status, offences), message)
    status = _with_offences(status, [replace(o, excused=True) if o in (*here, new) else o for o in offences])
    if culprit:
        status = evictions.convict(
            inputs, status, culprit.host, "Crash", f"a device of {host} has failed twice. {message}"
        )
    else:
        status = evictions.evict_controller(inputs, status, new.machine)
    excused = min(status.restarts + 1, (status.restarts_excused or 0) + 2)
    return count(inputs, replace(status, restarts_excused=excused), message)


def count_kills(inputs: PlanInputs, before: Status, status: Status) -> Status:
    """A failed probe, or a kill for memory, looks like a preemption. It counts once it has kept coming back.

    A host is judged only when it is given up, because the sign of a real preemption may arrive after its SIGTERM.
    """
    last = status.control.kills
    # One cause takes many hosts down together. Only a host that was created since then shows that it has come back.
    killed = [
        host for host in inputs.observed.hosts if is_killed(host) and host.created >= int(last.time if last else 0)
    ]
    if not killed or inputs.spec.suspend:  # What has stopped the job may have signalled its hosts too.
        return status
    needed = [s.name for s in before.slices if not s.ended and (s.holds_state or not before.control.epoch.has_stepped)]
    kept = inputs.reporting_hosts(status, [record.name for record in status.slices if not record.ended])
    given_up = {host.uid for host in inputs.reporting_hosts(before, needed)} - {host.uid for host in kept}
    host = next((host for host in killed if host.uid in given_up), None)
    if host is None:
        return status
    is_probed = bool(last and host.fatal_probes and inputs.now - last.time < REMEMBERED_SECONDS)
    times = last.count + 1 if last and (is_probed or status.reached_step <= last.reached_step) else 1
    kills = Kills(count=times, time=inputs.now, reached_step=status.reached_step)
    status = with_control(status, kills=kills)
    if times < _KILLS_IN_A_ROW or not (trouble := trouble_of(inputs, host)):
        return status
    advice = "Leave the probe out: Reslice watches the trainer" if host.fatal_probes else "It may lack memory"
    return count(inputs, status, f"{trouble.reason}. That is {times} in a row, with no sign of a preemption. {advice}")
