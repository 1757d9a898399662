"""The Pathways head. It holds the only controller, so losing it ends every slice of its JobSet."""

from collections.abc import Mapping

from reslice_operator.api.status import Slice, SliceState, Status
from reslice_operator.plan import drain
from reslice_operator.plan.health import Health, abridged, examine
from reslice_operator.plan.situation import Situation


def _health(situation: Situation, status: Status) -> Health:
    head, jobset = status.control.head, situation.jobset(status)
    if head is None or (jobset is None and head.uid is None):
        return Health("starting", "its JobSet is being created")
    if jobset is None or head.uid not in (None, jobset.uid):
        return Health("lost", "its JobSet was deleted")
    speaks = not situation.spec.self_managed
    health = examine(situation, situation.head_job(status), 1, head.fingerprint, speaks=speaks)
    if jobset.finished and health.verdict == "starting":
        return Health("lost", "its JobSet failed")
    return health


def refresh(situation: Situation, status: Status) -> tuple[Status, str | None]:
    head, jobset = status.control.head, situation.jobset(status)
    if head is None:
        return status, None
    health = _health(situation, status)
    if health.verdict == "lost" and jobset and jobset.suspended:
        queued = [Slice(name=s.name, index=s.index, uid=s.uid, state="Queued") for s in status.slices]
        return status.but(slices=tuple(queued)).noting(head=head.but(fingerprint=None, warning=None)), None
    if health.verdict == "lost":
        status = retire(status, "Lost", f"the Pathways head was lost: {health.reason}")
        return status, health.reason if health.crash else None
    head = head.but(
        uid=jobset.uid if jobset else None,
        fingerprint=health.fingerprint or head.fingerprint,
        warning=health.reason if health.verdict == "warned" else None,
    )
    return status.noting(head=head), None


def retire(status: Status, state: SliceState, reason: str) -> Status:
    """Give up the whole JobSet. A new one follows, unless the job is suspended."""
    ended = [s if s.ended else s.but(state=state, reason=abridged(reason), holds_state=False) for s in status.slices]
    return status.but(slices=tuple(ended)).noting(head=None, drain=None)


def is_ready(status: Status) -> bool:
    return bool(status.control.head and status.control.head.fingerprint)


def why_not_ready(situation: Situation, status: Status) -> str:
    return f"waiting for the Pathways head: {_health(situation, status).reason}"


def silent_slices(situation: Situation, status: Status, healths: Mapping[str, Health]) -> set[str]:
    """The slices to blame for devices that do not answer the head's probe.

    Pathways may number slices differently from their Jobs, so only the count of silent slices is trusted.
    Each slice that Kubernetes shows to be down explains one, and one loss never drops two.
    """
    pod = situation.head(status)
    if pod is None or status.control.head is None or situation.spec.self_managed:
        return set()
    up = [s for s in status.slices if s.name in healths and healths[s.name].verdict in ("ready", "warned")]
    if pod.heard is None:  # The operator has restarted, and only the head can say that a slice has begun to answer.
        return {record.name for record in up if not record.alive}
    reported = set(pod.heard.report.unresponsive)
    unexplained = len(reported) - (status.control.head.workers - len(up))
    # Blame ends a warned slice at once, although it may be another that is silent and this one has the only copy.
    spared = {s.name for s in up if healths[s.name].verdict == "warned"} if drain.applies(situation, status) else set()
    suspects = sorted(
        up, key=lambda s: (s.fingerprint is not None, s.name in spared, s.index not in reported, s.healthy)
    )
    return {record.name for record in suspects[: max(0, unexplained)]}
