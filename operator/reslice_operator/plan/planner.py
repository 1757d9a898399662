"""`plan` is the operator's whole policy: from what is and what was, what should be."""

from dataclasses import dataclass

from reslice_operator.api.spec import Spec
from reslice_operator.api.status import Status
from reslice_operator.plan import (
    actions,
    drain,
    epochs,
    events,
    fleet,
    goodput,
    outcome,
    progress,
    roster,
    summary,
    writes,
)
from reslice_operator.plan.actions import Action
from reslice_operator.plan.directives import Orders, orders
from reslice_operator.plan.events import Event
from reslice_operator.plan.observed import Observed
from reslice_operator.plan.situation import Situation

_URGENT_TICK = 0.1


@dataclass(frozen=True)
class Plan:
    status: Status
    """To be stored first; `previous` itself if nothing is worth a write. Its `message` is the plan's reason."""
    live: Status
    """The same with the latest progress, for metrics."""
    actions: tuple[Action, ...]
    events: tuple[Event, ...]
    orders: Orders
    wake_at: float | None


def plan(spec: Spec, observed: Observed, previous: Status, now: float, *, progress_seconds: float = 10) -> Plan:
    situation = Situation(spec, observed, round(now, 3))
    live, noticed, wake_at = previous, list[Event](), None
    if not previous.finished:
        live, wake_at = _decide(situation, previous)
        live = goodput.book(situation, previous, live)
        live, noticed = events.notices(situation, live)
        live = summary.describe(situation, previous, live)

    due_at = writes.due_at(previous, live, progress_seconds)
    status = live.but(updated_at=situation.now) if due_at is not None and due_at <= now else previous
    wakes = [wake_at, due_at, actions.expires_at(situation, status)]
    if not status.finished or any(not jobset.finished for jobset in observed.jobsets.values()):
        urgent = not status.finished and (
            outcome.faults(situation, status) or drain.awaits_paused_head(situation, status)
        )
        wakes.append(now + (_URGENT_TICK if urgent else min(progress_seconds, situation.deadlines.beat)))
    return Plan(
        status=status,
        live=live,
        actions=tuple(actions.needed(situation, status)),
        events=(*noticed, *events.between(previous, status)),
        orders=orders(situation, status),
        wake_at=min((time for time in wakes if time is not None and time > now), default=None),
    )


def _decide(situation: Situation, status: Status) -> tuple[Status, float | None]:
    status = progress.absorb(situation, status)
    if outcome.has_succeeded(situation, status):
        return outcome.conclude(situation, status), None
    if not situation.sizes(status) and not status.control.size:  # After an edit, the job waits for another.
        message = "no allowed number of slices divides the batch; pass pad=True to run.batches"
        return outcome.finish(situation, status, "Failed", message), None

    restart = None
    if situation.spec.on_pathways:  # The head's last words count although it exits right after them.
        status, restart = outcome.judge(situation, status)
    if not status.finished:
        status, crash = roster.refresh(situation, status)
        if crash:
            status = outcome.spend_budget(situation, status, crash)
    if not status.finished and not situation.spec.on_pathways:
        status, restart = outcome.judge(situation, status)
    if status.finished:
        return status, None
    status, wake_at = epochs.advance(situation, status, restart)
    return fleet.restock(situation, status), wake_at
