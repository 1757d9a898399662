"""The ledger of wall time.

Hosts report what they spent in each epoch, as running totals. The ledger books the part that it has not yet
booked, and moves `until` forward by exactly that much, so the parts always sum to the whole. Time that no
host can speak for is booked by what the job was doing.
"""

from collections.abc import Mapping

from reslice.protocol import Activity
from reslice_operator.api.status import Goodput, Status
from reslice_operator.plan.situation import Situation


def book(situation: Situation, previous: Status, status: Status) -> Status:
    """`previous` held since the last write; `status` is what this plan has made of it."""
    ledger = status.goodput
    if ledger.until is None:
        ledger = Goodput(until=situation.observed.created)
    booked_epoch, booked = status.control.booked_epoch, status.control.booked
    # An epoch is opened only once it is under way, because survivors close the one before it late.
    last = previous.epoch if status.control.resumed or previous.control.resumed or status.finished else 0
    for epoch, spent in sorted(_best_reports(situation).items()):
        if epoch < booked_epoch or (epoch >= previous.epoch and epoch != last):
            continue
        known = booked if epoch == booked_epoch else {}
        ledger = _add(situation, previous, ledger, {a: s - known.get(a, 0) for a, s in spent.items()})
        booked_epoch, booked = epoch, known | {a: max(s, known.get(a, 0)) for a, s in spent.items()}
    if activity := _unspoken_activity(situation, previous, status):
        ledger = _add(situation, previous, ledger, {activity: situation.now - (ledger.until or 0)})
    return status.but(goodput=ledger).noting(booked_epoch=booked_epoch, booked=booked)


def _best_reports(situation: Situation) -> dict[int, Mapping[Activity, float]]:
    """Members move in lockstep, so for each epoch the freshest account stands for all."""
    best: dict[int, Mapping[Activity, float]] = {}
    for heard in situation.heard:
        for epoch, spent in heard.report.spent.items():
            if sum(spent.values()) > sum(best.get(epoch, {}).values()):
                best[epoch] = spent
    return best


def _unspoken_activity(situation: Situation, previous: Status, status: Status) -> Activity | None:
    before = previous.control
    if not before.members:
        return "starting" if previous.phase == "Pending" else "waiting"
    if situation.spec.self_managed:
        return "productive"  # An upper bound: the script does not report.
    if not before.resumed and (status.control.resumed or status.finished):
        return "restoring" if before.size else "starting"
    if status.finished:
        return "waiting"
    return "detecting" if before.resumed and not before.saving and not status.control.members else None


def _add(situation: Situation, held: Status, ledger: Goodput, parts: Mapping[Activity, float]) -> Goodput:
    until = ledger.until or 0
    parts = {activity: seconds for activity, seconds in parts.items() if seconds > 0}
    if not parts or situation.now <= until:
        return ledger
    scale = min(1.0, (situation.now - until) / sum(parts.values()))  # Hosts' clocks may run ahead of ours.
    parts = {activity: round(seconds * scale, 3) for activity, seconds in parts.items()}
    seconds = ledger.seconds | {a: round(ledger.seconds.get(a, 0) + s, 3) for a, s in parts.items()}

    chips, elapsed = situation.spec.shape.chips, sum(parts.values())
    training = held.control.size if held.control.resize else len(held.control.members)
    holding = sum(record.fingerprint is not None and not record.ended for record in held.slices)
    productive = parts.get("productive", 0) * training * chips
    chip_seconds = round(ledger.chip_seconds + max(productive, elapsed * holding * chips), 3)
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
