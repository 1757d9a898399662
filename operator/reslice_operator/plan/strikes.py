"""The memory of recent losses: a flapping slice waits longer to join, and a failing pool is avoided."""

from collections import Counter

from reslice_operator.api.status import Slice, Status, Strike
from reslice_operator.plan.situation import Situation

_MEMORY = 3600.0
_MOST_KEPT = 128
_STABLE_AFTER = 6
"""A slice that is lost within this many settling times of becoming ready has flapped."""
_LONGEST_BACKOFF = 600.0
_AVOID_AFTER = 2
_HOLD_BACK_AFTER = 3
_LONGEST_HOLD = 120.0


def _recent(status: Status, now: float) -> list[Strike]:
    return [strike for strike in status.control.strikes if now - strike.time < _MEMORY]


def record(situation: Situation, status: Status, lost: list[Slice]) -> Status:
    if not lost:
        return status
    now, stable = situation.now, _STABLE_AFTER * situation.spec.slices.settle_seconds
    new = [
        Strike(
            time=now,
            index=s.index,
            place=s.place,
            early=s.ready_at is None or now - s.ready_at < stable,
            ready_at=s.ready_at,
        )
        for s in lost
    ]
    return status.noting(strikes=tuple(_recent(status, now) + new)[-_MOST_KEPT:])


def settling_time(situation: Situation, status: Status, index: int) -> float:
    """Doubles with each flap of this index."""
    settle = situation.spec.slices.settle_seconds
    flaps = sum(strike.early for strike in _recent(status, situation.now) if strike.index == index)
    return min(settle * 2.0**flaps, max(settle, _LONGEST_BACKOFF))


def is_held_back(situation: Situation, status: Status, index: int) -> bool:
    """A slice that dies before it is ever ready must not be created in a hot loop."""
    deaths = [s.time for s in _recent(status, situation.now) if s.early and not s.ready_at and s.index == index]
    return len(deaths) >= _HOLD_BACK_AFTER and situation.now - deaths[-1] < min(2.0 ** len(deaths), _LONGEST_HOLD)


def is_flapping(situation: Situation, record: Slice) -> bool:
    waits = (record.joins_at or 0) - (record.ready_at or 0)
    return waits > 2 * situation.spec.slices.settle_seconds + 0.5


def places_to_avoid(status: Status, now: float) -> tuple[str, ...]:
    counts = Counter(strike.place for strike in _recent(status, now))
    failing = {place for place, count in counts.items() if count >= _AVOID_AFTER}
    draining = {record.place for record in status.slices if record.state == "Draining"}
    return tuple(sorted(place for place in failing | draining if place))
