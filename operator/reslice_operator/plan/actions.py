"""What must be done to the cluster so that it matches a status.

Actions derive from the status alone, and are carried out only after it is stored. So they can be repeated,
and an operator that dies between the two leaves nothing doubled or leaked.
"""

from dataclasses import dataclass
from typing import Literal

from reslice_operator.api.status import Status
from reslice_operator.plan.observed import Job, JobSet, Pod
from reslice_operator.plan.situation import Situation
from reslice_operator.plan.strikes import is_held_back, places_to_avoid

EXIT_GRACE = 15.0
"""How long the pods of a finished job get to exit by themselves, which keeps their logs."""
_WORKER_GRACE = 1
"""A Pathways worker may answer the probe throughout its grace period, and the head must not count on it."""


@dataclass(frozen=True)
class Create:
    name: str
    slices: int = 1
    avoid: tuple[str, ...] = ()


@dataclass(frozen=True)
class Delete:
    kind: Literal["JobSet", "Job", "Pod", "ElasticTrainingJob"]
    name: str
    uid: str
    grace: int | None = None
    """A pod's grace period in seconds. Without one, a pod is deleted by force."""


Action = Create | Delete


def needed(situation: Situation, status: Status) -> list[Action]:
    observed = situation.observed
    actions: list[Action] = [Delete("Pod", p.name, p.uid) for p in observed.pods if _is_stuck(p, situation.now)]
    if status.finished:
        return actions + _clean_up(situation, status)

    head = status.control.head
    if situation.spec.on_pathways:
        wanted = {head.job_set: (head.uid, head.workers)} if head else {}
        jobs = [situation.backing(status, s) for s in status.slices if s.ended and s.uid]
        for job in jobs:
            if isinstance(job, Job) and not job.deleting:
                # The pods go first, because the kubelet does not shorten a grace period that has begun.
                actions += [Delete("Pod", p.name, p.uid, _WORKER_GRACE) for p in job.pods if p.deadline is None]
                actions.append(Delete("Job", job.name, job.uid))
    else:
        due = [s for s in status.slices if not s.ended and (s.uid or not is_held_back(situation, status, s.index))]
        wanted = {s.name: (s.uid, 1) for s in due}
    actions += [
        Delete("JobSet", jobset.name, jobset.uid)
        for jobset in observed.jobsets.values()
        if jobset.name not in wanted and not jobset.deleting
    ]
    avoid = places_to_avoid(status, situation.now)
    return actions + [Create(name, slices, avoid) for name, (uid, slices) in wanted.items() if uid is None]


def expires_at(situation: Situation, status: Status) -> float | None:
    ttl = situation.spec.ttl_seconds_after_finished
    return None if ttl is None or status.finished_at is None else status.finished_at + ttl


def _is_stuck(pod: Pod, now: float) -> bool:
    """A dead node never confirms a deletion, and its pods would tie their replacements to the dead pool."""
    if pod.deadline is None or pod.node_name is None or pod.exit:
        return False
    return now > pod.deadline + EXIT_GRACE or bool(pod.node and pod.node.ready == "Unknown" and now > pod.deadline)


def _clean_up(situation: Situation, status: Status) -> list[Action]:
    observed, expiry = situation.observed, expires_at(situation, status)
    if expiry is not None and situation.now >= expiry:
        return [Delete("ElasticTrainingJob", observed.name, observed.uid)]
    overdue = situation.now >= (status.finished_at or 0) + EXIT_GRACE
    return [
        Delete("JobSet", jobset.name, jobset.uid)
        for jobset in observed.jobsets.values()
        if not jobset.finished and not jobset.deleting and (overdue or not _will_exit(jobset))
    ]


def _will_exit(jobset: JobSet) -> bool:
    return any(pod.running or pod.exit for job in jobset.jobs.values() for pod in job.pods)
