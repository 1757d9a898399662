"""Brings the list of slices up to date with their health."""

from reslice_operator.api.status import Slice, Status
from reslice_operator.plan import drain, head, strikes
from reslice_operator.plan.health import Health, abridged, examine
from reslice_operator.plan.signals import trouble_of
from reslice_operator.plan.situation import Situation

_SILENT = "its pods run, but a slice does not answer the head's probe, and it may be this one"


def refresh(situation: Situation, status: Status) -> tuple[Status, str | None]:
    """Also returns what crashed, if the user's code took a pod down."""
    # An ended slice stays listed until its object is gone, so that a restarted operator still deletes it.
    kept = [s for s in status.slices if not s.ended or (s.uid and situation.backing(status, s))]
    status = status.but(slices=tuple(kept))
    crash = None
    if situation.spec.on_pathways:
        status, crash = head.refresh(situation, status)

    healths = {s.name: _health(situation, status, s) for s in status.slices if not s.ended}
    silent = head.silent_slices(situation, status, healths) if situation.spec.on_pathways else set()
    records = [
        _update(situation, status, s, healths[s.name], s.name in silent) if s.name in healths else s
        for s in status.slices
    ]
    lost = [new for old, new in zip(status.slices, records, strict=True) if new.ended and not old.ended]
    if not situation.spec.on_pathways:  # Pathways' workers run none of the user's code.
        crashed = [s for s in lost if healths[s.name].crash and _is_charged(situation, status, s)]
        crash = healths[crashed[0].name].reason if crashed else None
    return strikes.record(situation, status.but(slices=tuple(records)), lost), crash


def _is_charged(situation: Situation, status: Status, record: Slice) -> bool:
    control = status.control
    if control.resumed and control.members and record.name not in control.members:
        return False  # The same code is training on the members, so it is more likely this slice's nodes.
    created = min((pod.created for pod in situation.hosts(status, record)), default=situation.now)
    return created >= int(control.crashed_at or 0)  # One bug takes all slices down together, and is charged once.


def _health(situation: Situation, status: Status, record: Slice) -> Health:
    spec, backing = situation.spec, situation.backing(status, record)
    if backing is None:
        if record.uid:
            return Health("lost", "it was deleted")
        held_back = strikes.is_held_back(situation, status, record.index)
        return Health("starting", "backing off: it keeps failing" if held_back else "it is being created")
    if backing.deleting and record.fingerprint is None:
        return Health("lost", "it was deleted")
    job = situation.job(status, record)
    health = examine(situation, job, spec.shape.hosts, record.fingerprint, speaks=not spec.on_pathways)
    if health.verdict == "warned" and spec.self_managed:
        return Health("ready", fingerprint=record.fingerprint)  # Nothing can ask the script to let go.
    if spec.on_pathways and record.fingerprint is None:
        evicted = any(pod.exit and pod.exit.reason == "Evicted" for pod in situation.hosts(status, record))
        if health.crash and not evicted:  # The kubelet restarts it, with a back-off that a new Job would not have.
            return Health("starting", health.reason)
        if health.verdict == "ready" and not head.is_ready(status):
            return Health("starting", head.why_not_ready(situation, status))
        if health.verdict == "ready" and drain.has_lingering_predecessor(situation, record, backing.uid):
            return Health("starting", "a worker of the Job that it replaces is still running")
    return health


def _update(situation: Situation, status: Status, record: Slice, health: Health, silent: bool) -> Slice:
    backing, jobset = situation.backing(status, record), situation.jobset(status, record)
    record = record.but(uid=backing.uid) if backing else record
    if backing and jobset and jobset.suspended and (health.verdict in ("starting", "lost")):
        # Kueue owns `suspend`. Replacing the JobSet would only lose its place in the queue.
        queued = Slice(name=record.name, index=record.index, uid=record.uid)
        return queued.but(state="Queued", reason="its JobSet is suspended, waiting for admission")
    if health.verdict == "lost" or (silent and record.state == "Draining"):
        reason = record.reason if record.state == "Draining" else abridged(health.reason)
        return record.but(state="Lost", reason=reason, holds_state=False, place=_place(situation, status, record))
    if record.state == "Draining" and (status.control.members or health.verdict != "ready"):
        return record  # A withdrawn warning matters only to a job that has nothing else to train on.
    if health.verdict == "warned":
        return record.but(state="Draining", reason=health.reason, place=_place(situation, status, record))
    if health.verdict == "starting":
        return record.but(state="Pending", reason=abridged(health.reason))
    if silent:
        state = "Pending" if _may_be_booting(situation, status, record) else "Unresponsive"
        return record.but(state=state, reason=_SILENT)
    settling = strikes.settling_time(situation, status, record.index)
    if record.healthy:  # An edit of settleSeconds may have brought its time forward.
        return record.but(joins_at=min(record.joins_at or 0, round((record.ready_at or 0) + settling, 3)))
    return record.but(
        state="Settling",
        reason="",
        fingerprint=health.fingerprint,
        place=_place(situation, status, record),
        ready_at=situation.now,
        joins_at=round(situation.now + settling, 3),
    )


def _may_be_booting(situation: Situation, status: Status, record: Slice) -> bool:
    if record.fingerprint or record.state == "Unresponsive":
        return False
    began = max(pod.scheduled_at or situation.now for pod in situation.hosts(status, record))
    return situation.now - max(began, situation.observed.listening_since) <= situation.deadlines.start


def _place(situation: Situation, status: Status, record: Slice) -> str | None:
    """What to avoid if the slice keeps failing: its pool, or else the node of the host that is in trouble."""
    hosts = sorted(situation.hosts(status, record), key=lambda pod: trouble_of(pod, situation) is None)
    if not hosts or hosts[0].node is None:
        return record.place
    return hosts[0].node.pool if situation.spec.shape.exclusive_topology else hosts[0].node.name
