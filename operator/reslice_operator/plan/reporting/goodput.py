"""Accounts for the job's wall time.

Hosts report what they spent in each epoch, as running totals. This books the part that is not yet booked, and
moves `until` forward by exactly that much, so the parts always sum to the whole. Time that no host reports is booked
by what the job was doing. What a slow slice has cost is taken out of the next productive time, and so is what
steps on fewer slices have. What is left is the time that the new steps would have taken in a plain run.
"""

from collections.abc import Mapping
from dataclasses import replace

from reslice.protocol import Activity
from reslice_operator.api.control import Booked
from reslice_operator.api.epoch import Idle, Training
from reslice_operator.api.status import Goodput, Slice, Status
from reslice_operator.plan.inputs import PlanInputs

_STEPS_TO_MEASURE = 3


def book(inputs: PlanInputs, previous: Status, status: Status) -> Status:
    """`previous` held since the last write; `status` is what this plan has made of it."""
    ledger = status.goodput
    if ledger.until is None:
        ledger = Goodput(until=inputs.observed.created)
    notes = status.control.booked
    booked_epoch, booked = notes.epoch, notes.seconds
    owed = status.control.health.slowed_seconds
    # An epoch is opened only once it is under way, because survivors close the one before it late.
    under_way = status.control.epoch.has_stepped or previous.control.epoch.has_stepped or status.finished
    last = previous.epoch if under_way else 0
    for epoch, spent in sorted(_best_reports(inputs).items()):
        if epoch < booked_epoch or (epoch >= previous.epoch and epoch != last):
            continue
        known = booked if epoch == booked_epoch else {}
        parts = {activity: seconds - known.get(activity, 0) for activity, seconds in spent.items()}
        slowed = min(owed, max(0, parts.get("productive", 0)))
        stepping, owed = parts.get("productive", 0) - slowed, owed - slowed
        size = len(previous.members) if epoch == previous.epoch else previous.control.size
        notes, speed = _speed(notes, size, inputs.spec.slices.max, _step_seconds(inputs, epoch))
        parts |= {"productive": stepping * speed, "shrunk": stepping * (1 - speed), "slowed": slowed}
        ledger = _add(inputs, previous, ledger, parts)
        booked_epoch, booked = epoch, known | {a: max(s, known.get(a, 0)) for a, s in spent.items()}
    if activity := _unreported_activity(inputs, previous, status):
        ledger = _add(inputs, previous, ledger, {activity: inputs.now - (ledger.until or 0)})
    health = replace(status.control.health, slowed_seconds=round(owed, 3))
    control = replace(status.control, booked=replace(notes, epoch=booked_epoch, seconds=booked), health=health)
    return replace(status, goodput=ledger, control=control)


def _step_seconds(inputs: PlanInputs, epoch: int) -> float | None:
    """The mean step of that epoch, while a host is still in it."""
    for report in (heard.report for heard in inputs.heard if heard.report.epoch == epoch):
        spent, resumed = report.spent.get(epoch, {}), report.training.resumed
        if resumed and (steps := (report.training.step or 0) - resumed.step) >= _STEPS_TO_MEASURE:
            return round((spent.get("productive", 0) + spent.get("replayed", 0)) / steps, 6)
    return None


def _speed(notes: Booked, size: int, most: int, step_seconds: float | None) -> tuple[Booked, float]:
    """How fast that size trains, against the largest. Unless both were measured, it goes by the number of slices."""
    full = min(max(notes.full_size, size), most)
    if size >= full or not size:
        known = notes.full_step_seconds if full == notes.full_size else None
        return replace(notes, full_size=full, full_step_seconds=step_seconds or known), 1
    measured = notes.full_step_seconds / step_seconds if notes.full_step_seconds and step_seconds else 0
    return notes, min(1, max(size / full, measured))


def _best_reports(inputs: PlanInputs) -> dict[int, Mapping[Activity, float]]:
    """Members move in lockstep, so for each epoch the most recent report stands for all."""
    best: dict[int, Mapping[Activity, float]] = {}
    for heard in inputs.heard:
        for epoch, spent in heard.report.spent.items():
            if sum(spent.values()) > sum(best.get(epoch, {}).values()):
                best[epoch] = spent
    return best


def _unreported_activity(inputs: PlanInputs, previous: Status, status: Status) -> Activity | None:
    before = previous.control.epoch
    if isinstance(before, Idle):
        return "starting" if previous.phase == "Pending" else "waiting"
    if not inputs.traits.reports:
        return "productive"  # An upper bound: the script does not report.
    if inputs.traits.wraps_command and before.has_stepped and not previous.reached_step:
        return _before_any_step(inputs, previous, status)
    if not before.has_stepped and (status.control.epoch.has_stepped or status.finished):
        return "restoring" if previous.control.size else "starting"
    if status.finished:
        return "waiting"
    return "detecting" if isinstance(before, Training) and not status.members else None


def _before_any_step(inputs: PlanInputs, previous: Status, status: Status) -> Activity | None:
    """Until a Program prints a step or its epoch ends, nobody knows whether it is starting or just prints none."""
    if status.reached_step:
        return "starting"
    if status.epoch == previous.epoch and not status.finished:
        return None
    has_failed = status.restarts > previous.restarts or status.phase == "Failed"
    is_early = inputs.now - (previous.goodput.until or 0) < inputs.deadlines.start
    return "starting" if has_failed and is_early else "productive"


def _seconds_held(inputs: PlanInputs, status: Status, record: Slice, end: float, elapsed: float) -> float:
    """A slice holds its chips from when it is scheduled, which may be long before it is ready."""
    if record.ended:
        return 0
    if record.fingerprint is not None:
        return elapsed
    began = min((host.scheduled_at or end for host in inputs.hosts(status, record)), default=end)
    return min(max(0, end - began), elapsed)


def _add(inputs: PlanInputs, held: Status, ledger: Goodput, parts: Mapping[Activity, float]) -> Goodput:
    until = ledger.until or 0
    parts = {activity: seconds for activity, seconds in parts.items() if seconds > 0}
    if not parts or inputs.now <= until:
        return ledger
    scale = min(1.0, (inputs.now - until) / sum(parts.values()))  # Hosts' clocks may run ahead of ours.
    parts = {activity: round(seconds * scale, 3) for activity, seconds in parts.items()}
    seconds = ledger.seconds | {a: round(ledger.seconds.get(a, 0) + s, 3) for a, s in parts.items()}

    chips, elapsed = inputs.spec.shape.chips, sum(parts.values())
    training = held.control.size if held.control.epoch.resize else len(held.members)
    holding = sum(_seconds_held(inputs, held, record, until + elapsed, elapsed) for record in held.slices)
    productive = (parts.get("productive", 0) + parts.get("shrunk", 0)) * training * chips
    chip_seconds = round(ledger.chip_seconds + max(productive, holding * chips), 3)
    productive = round(ledger.productive_chip_seconds + productive, 3)
    total = sum(seconds.values())
    return Goodput(
        by_time=round(seconds.get("productive", 0) / total, 4) if total else 0,
        by_chip=round(productive / chip_seconds, 4) if chip_seconds else 0,
        seconds=seconds,
        chip_seconds=chip_seconds,
        productive_chip_seconds=productive,
        until=round(until + elapsed, 3),
    )
