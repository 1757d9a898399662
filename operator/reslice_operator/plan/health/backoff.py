"""Remembers recent failures: a flapping slice waits longer to join, and a place that keeps failing is avoided."""

from collections import Counter

from reslice_operator.api.control import SliceFailure
from reslice_operator.api.status import Slice, Status, with_control
from reslice_operator.plan.inputs import PlanInputs

REASON = "backing off: it keeps failing"
REMEMBERED_SECONDS = 3600.0
_MAX_REMEMBERED = 128
_STABLE_AFTER = 6
"""A slice that is lost within this many settling times of becoming ready has flapped."""
_MAX_SETTLING_SECONDS = 600.0
_AVOID_AFTER = 2
_AVOID_EVICTED_SECONDS = 24 * 3600.0
_HOLD_BACK_AFTER = 3
_MAX_HOLD_SECONDS = 120.0


def recent(status: Status, now: float) -> list[SliceFailure]:
    return [failure for failure in status.control.failures if now - failure.time < REMEMBERED_SECONDS]


def remember(inputs: PlanInputs, status: Status, lost: list[Slice]) -> Status:
    if not lost:
        return status
    now, stable = inputs.now, _STABLE_AFTER * inputs.spec.slices.settle_seconds
    new = [
        SliceFailure(
            time=now,
            index=record.index,
            place=record.place,
            early=record.ready_at is None or now - record.ready_at < stable,
            ready_at=record.ready_at,
            reason=None if record.ready_at else record.reason,
        )
        for record in lost
    ]
    failures = tuple(recent(status, now) + new)[-_MAX_REMEMBERED:]
    return with_control(status, failures=failures)


def settling_time(inputs: PlanInputs, status: Status, index: int) -> float:
    """Doubles with each flap of this index."""
    settle = inputs.spec.slices.settle_seconds
    flaps = sum(failure.early for failure in recent(status, inputs.now) if failure.index == index)
    return min(settle * 2.0**flaps, max(settle, _MAX_SETTLING_SECONDS))


def is_held_back(inputs: PlanInputs, status: Status, index: int) -> bool:
    """A slice that dies before it is ever ready must not be created again in a tight loop."""
    times = [f.time for f in recent(status, inputs.now) if f.early and not f.ready_at and f.index == index]
    return len(times) >= _HOLD_BACK_AFTER and inputs.now - times[-1] < min(2.0 ** len(times), _MAX_HOLD_SECONDS)


def why_held_back(status: Status, index: int) -> str:
    """No host is left to look at meanwhile, so this repeats the last cause."""
    causes = [failure.reason for failure in status.control.failures if failure.index == index and failure.reason]
    return f"{REASON}. Last time, {causes[-1]}" if causes else REASON


def is_flapping(inputs: PlanInputs, record: Slice) -> bool:
    waits = (record.joins_at or 0) - (record.ready_at or 0)
    return waits > 2 * inputs.spec.slices.settle_seconds + 0.5


def places_that_failed_twice(status: Status, now: float) -> tuple[str, ...]:
    counts = Counter(failure.place for failure in recent(status, now))
    failing = {place for place, count in counts.items() if count >= _AVOID_AFTER}
    evicted = {each.place for each in status.control.health.verdicts if now - each.time < _AVOID_EVICTED_SECONDS}
    return tuple(sorted(place for place in failing | evicted if place))


def places_to_avoid(status: Status, now: float) -> tuple[str, ...]:
    draining = {record.place for record in status.slices if record.state == "Draining" and record.place}
    return tuple(sorted({*places_that_failed_twice(status, now), *draining}))
