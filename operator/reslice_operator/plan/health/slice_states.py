"""Moves each slice to the state that its health calls for."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from reslice_operator.api.status import Slice, Status
from reslice_operator.plan.health import backoff
from reslice_operator.plan.health.evictions import cause_of
from reslice_operator.plan.health.groups import examine, short_reason
from reslice_operator.plan.health.hosts import Health, trouble_of
from reslice_operator.plan.inputs import PlanInputs

_SILENT = "its hosts run, but a slice does not answer the head's probe, and it may be this one"


def forget_deleted(inputs: PlanInputs, status: Status) -> Status:
    """An ended slice stays listed until the backend has deleted it, so that a restarted operator still does."""
    kept = (record for record in status.slices if not record.ended or (record.uid and inputs.group(status, record)))
    return replace(status, slices=tuple(kept))


def health_of(inputs: PlanInputs, status: Status, record: Slice) -> Health:
    group = inputs.group(status, record)
    if group is None and record.uid is None:
        held_back = backoff.is_held_back(inputs, status, record.index)
        return Health("starting", backoff.why_held_back(status, record.index) if held_back else "it is being created")
    if group is None or (group.deleting and record.fingerprint is None):
        return Health("lost", "it was deleted")
    return examine(inputs, group, record.fingerprint)


def update(
    inputs: PlanInputs, status: Status, healths: Mapping[str, Health], silent: Collection[str] = ()
) -> tuple[Status, list[Slice]]:
    """`silent` names the slices that fail a controller's probe. Also returns the slices that are newly lost."""
    records = tuple(
        _next(inputs, status, record, healths[record.name], record.name in silent) if record.name in healths else record
        for record in status.slices
    )
    lost = [new for old, new in zip(status.slices, records, strict=True) if new.ended and not old.ended]
    return backoff.remember(inputs, replace(status, slices=records), lost), lost


def _next(inputs: PlanInputs, status: Status, record: Slice, health: Health, silent: bool) -> Slice:
    if group := inputs.group(status, record):
        record = replace(record, uid=group.uid)
        if inputs.is_queued(status, record) and health.verdict in ("starting", "lost"):
            # Replacing it would only lose its place in the queue.
            reason = "it is suspended, waiting for admission"
            return Slice(name=record.name, index=record.index, uid=record.uid, state="Queued", reason=reason)
    if health.verdict == "lost" or (silent and record.state == "Draining"):
        reason = record.reason if record.state == "Draining" else short_reason(health.reason)
        return replace(record, state="Lost", reason=reason, holds_state=False, place=_place(inputs, status, record))
    if record.state == "Draining" and (status.members or health.verdict != "ready" or cause_of(status, record.name)):
        return record  # A withdrawn warning matters only to a job that has nothing else to train on.
    if health.verdict == "warned":
        return replace(record, state="Draining", reason=health.reason, place=_place(inputs, status, record))
    if health.verdict == "starting":
        return replace(record, state="Pending", reason=short_reason(health.reason))
    if silent:
        booting = _may_be_booting(inputs, status, record)
        return replace(record, state="Pending" if booting else "Unresponsive", reason=_SILENT)
    settling = backoff.settling_time(inputs, status, record.index)
    if record.healthy:  # An edit of settleSeconds may have brought its time forward.
        return replace(record, joins_at=min(record.joins_at or 0, round((record.ready_at or 0) + settling, 3)))
    return replace(
        record,
        state="Settling",
        reason="",
        fingerprint=health.fingerprint,
        place=_place(inputs, status, record),
        ready_at=inputs.now,
        joins_at=round(inputs.now + settling, 3),
    )


def _may_be_booting(inputs: PlanInputs, status: Status, record: Slice) -> bool:
    if record.fingerprint or record.state == "Unresponsive":
        return False
    began = max(host.scheduled_at or inputs.now for host in inputs.hosts(status, record))
    return inputs.waited_since(began) <= inputs.deadlines.start


def _place(inputs: PlanInputs, status: Status, record: Slice) -> str | None:
    """What to avoid if the slice keeps failing. The host that is in trouble decides."""
    hosts = sorted(inputs.hosts(status, record), key=lambda host: trouble_of(inputs, host) is None)
    return hosts[0].node.place if hosts and hosts[0].node else record.place
