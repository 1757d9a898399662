"""The inputs of one plan, with the look-ups that its stages share."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from reslice.protocol import Deadlines, Report
from reslice_operator.api import HEAD_JOB
from reslice_operator.api.spec import Spec
from reslice_operator.api.status import Slice, Status
from reslice_operator.plan.membership import allowed_sizes
from reslice_operator.plan.observed import Heard, Job, JobSet, Observed, Pod

_RECENT_STEP = 30.0
"""Less than the 40 s of silence after which Kubernetes gives a node up."""


@dataclass(frozen=True)
class Situation:
    spec: Spec
    observed: Observed
    now: float

    @cached_property
    def deadlines(self) -> Deadlines:
        return self.spec.timeouts.deadlines

    @cached_property
    def heard(self) -> list[Heard]:
        return [pod.heard for pod in self.observed.pods if pod.heard]

    @cached_property
    def leaving(self) -> list[Pod]:
        """The pods that are being deleted."""
        return [pod for pod in self.observed.pods if pod.deadline is not None]

    @cached_property
    def last_heard(self) -> float:
        return max([self.observed.listening_since, *(heard.at for heard in self.heard)])

    def is_vouched_for(self, pod: Pod) -> bool:
        """Whether the job itself shows the pod to be alive, whatever Kubernetes can see of its node."""
        if pod.heard or not self.spec.on_pathways:
            since = max(pod.heard.at if pod.heard else 0, self.observed.listening_since)
            return self.now - since < self.deadlines.heartbeat
        return pod.running and any(  # A worker sends no heartbeat, but the head probes it, and steps with it.
            self.now - heard.at < self.deadlines.heartbeat
            and heard.report.stalled < _RECENT_STEP
            and len(heard.report.unresponsive) <= self._absent_workers
            for heard in self.heard
        )

    @cached_property
    def _absent_workers(self) -> int:
        """How many Pathways slices cannot be expected to answer, since not all of their pods run."""
        jobs = [job for jobset in self.observed.jobsets.values() for job in jobset.jobs.values()]
        workers = [job for job in jobs if not job.name.endswith(f"-{HEAD_JOB}-0")]
        present = sum(sum(pod.running for pod in job.hosts) == self.spec.shape.hosts for job in workers)
        return max(0, self.spec.slices.total - present)

    def sizes(self, status: Status) -> tuple[int, ...]:
        slices = self.spec.slices
        return allowed_sizes(slices.min, slices.max, slices.sizes, status.control.divides)

    def jobset(self, status: Status, record: Slice | None = None) -> JobSet | None:
        """The JobSet that holds the slice, or the Pathways head."""
        if self.spec.on_pathways:
            return self.observed.jobsets.get(status.control.head.job_set) if status.control.head else None
        return self.observed.jobsets.get(record.name) if record else None

    def job(self, status: Status, record: Slice) -> Job | None:
        jobset = self.jobset(status, record)
        if jobset is None:
            return None
        return jobset.jobs.get(record.name) if self.spec.on_pathways else next(iter(jobset.jobs.values()), None)

    def backing(self, status: Status, record: Slice) -> Job | JobSet | None:
        """The object whose deletion ends the slice. One with the same name and another UID is not it."""
        found = self.job(status, record) if self.spec.on_pathways else self.jobset(status, record)
        return found if found and record.uid in (None, found.uid) else None

    def hosts(self, status: Status, record: Slice) -> tuple[Pod, ...]:
        job = self.job(status, record) if self.backing(status, record) else None
        return job.hosts if job else ()

    def head_job(self, status: Status) -> Job | None:
        jobset = self.jobset(status)
        return jobset.jobs.get(f"{jobset.name}-{HEAD_JOB}-0") if jobset else None

    def head(self, status: Status) -> Pod | None:
        job = self.head_job(status)
        return job.hosts[0] if job and job.pods else None

    def speakers(self, status: Status, names: Iterable[str]) -> list[Pod]:
        """The pods that report for these slices, in rank order: all their hosts, or the Pathways head."""
        if self.spec.on_pathways:
            head = self.head(status)
            return [head] if head and names else []
        records = {record.name: record for record in status.slices}
        return [pod for name in names if name in records for pod in self.hosts(status, records[name])]

    def roll_call(self, status: Status, names: tuple[str, ...]) -> list[Report] | None:
        """These slices' reports, once every one of their pods has entered the current epoch."""
        pods = self.speakers(status, names)
        reports = [pod.heard.report for pod in pods if pod.heard and pod.heard.report.epoch == status.epoch]
        expected = 1 if self.spec.on_pathways else len(names) * self.spec.shape.hosts
        return reports if names and len(reports) == expected else None
