"""Gives up a warned Pathways slice without losing a step.

Pathways' slice IDs need not match the indexes of the Jobs, so the head cannot be told which slice to stop using.
Instead it snapshots and pauses. Once it reports that the state would survive, the warned Jobs are deleted. When
their workers have gone, the head goes on with the slices that still answer its probe.
"""

from reslice.protocol import DRAIN_SECONDS, Report
from reslice_operator.api.status import Drain, Slice, Status
from reslice_operator.plan.observed import Pod
from reslice_operator.plan.situation import Situation


def _report(situation: Situation, status: Status) -> Report | None:
    pod = situation.head(status)
    return pod.heard.report if pod and pod.heard else None


def applies(situation: Situation, status: Status) -> bool:
    """An older head cannot pause. It trusts the indexes, and is drained as the hosts of MultiController are."""
    if not situation.spec.on_pathways or situation.spec.self_managed or status.control.head is None:
        return False
    report = _report(situation, status)
    return report is None or report.expendable is not None


def _warned(status: Status) -> list[Slice]:
    return [record for record in status.slices if record.state == "Draining"]


def size(status: Status) -> int:
    """How many slices the head must be prepared to lose."""
    drain = status.control.drain
    return len(drain.warned) + len(drain.removed) if drain else 0


def unannounced(situation: Situation, status: Status) -> Slice | None:
    """A warned slice that the head has not paused for. It may be in the mesh even if its Job counts as a spare."""
    control = status.control
    if not control.members or control.saving or not applies(situation, status):
        return None
    known = control.drain.warned if control.drain and not control.resumed else ()
    return next((record for record in _warned(status) if record.uid not in known), None)


def advance(situation: Situation, status: Status) -> Status:
    if not applies(situation, status):
        return status.noting(drain=None)
    drain, report = status.control.drain or Drain(), _report(situation, status)
    if drain.removed and _is_over(situation, drain, report):
        drain = Drain()
    drain = drain.but(warned=tuple(record.uid for record in _warned(status)))
    paused = report is not None and report.epoch == status.epoch and not status.control.saving
    jobset = situation.jobset(status)
    queued = jobset is not None and jobset.suspended  # Then Kueue removes the pods, and the Jobs must stay.
    status = status.noting(drain=drain if drain.warned or drain.removed else None)
    if not (drain.warned and report and paused) or queued or (report.expendable or 0) < size(status):
        return status
    removal = Drain(
        removed=(*drain.removed, *drain.warned),
        removed_at=situation.now,
        silent_before=drain.silent_before if drain.removed else report.unresponsive,
    )
    slices = [s.but(state="Released", holds_state=False) if s.state == "Draining" else s for s in status.slices]
    return status.but(slices=tuple(slices)).noting(drain=removal)


def _is_over(situation: Situation, drain: Drain, report: Report | None) -> bool:
    """A replacement may answer before the head has missed the slice, so the pods count as well as the probe."""
    newly_silent = set(report.unresponsive if report else ()) - set(drain.silent_before)
    serving = any(pod.job_uid in drain.removed and _may_serve(pod) for pod in situation.observed.pods)
    overdue = situation.now - (drain.removed_at or 0) > DRAIN_SECONDS
    return len(newly_silent) >= len(drain.removed) or not serving or overdue


def _may_serve(pod: Pod) -> bool:
    return pod.running and pod.exit is None and pod.node is not None and pod.node.ready != "Unknown"


def has_lingering_predecessor(situation: Situation, record: Slice, job_uid: str) -> bool:
    """A deleted Job's worker may answer the probe until its grace period ends, and pass for its replacement."""
    return any(pod.job_name == record.name and pod.job_uid != job_uid for pod in situation.leaving if _may_serve(pod))


def awaits_paused_head(situation: Situation, status: Status) -> bool:
    """Training stands still until the head's next report is acted on, and that report does not wake the planner."""
    drain = status.control.drain
    return bool(drain and drain.warned and situation.roll_call(status, status.control.members))
