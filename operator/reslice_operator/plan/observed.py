"""The facts that the planner decides on: one job's corner of the cluster, and what its pods last said."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from reslice.protocol import Report


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    uid: str
    pool: str | None = None
    ready: str = "True"
    shutting_down: bool = False
    network_down: bool = False
    taints: Mapping[str, float | None] = field(default_factory=dict)
    """When each taint appeared; None if it was already there when the operator first looked."""
    maintenance_at: float | None = None
    in_maintenance: bool = False


@dataclass(frozen=True, slots=True)
class Heard:
    report: Report
    at: float
    fault_at: float | None = None
    """When the report's fault was first heard."""


@dataclass(frozen=True, slots=True)
class Exit:
    code: int
    reason: str = ""
    message: str = ""


@dataclass(frozen=True, slots=True)
class Pod:
    name: str
    uid: str
    index: int = 0
    created: float = 0
    node_name: str | None = None
    scheduled_at: float | None = None
    running: bool = False
    restarts: int = 0
    exit: Exit | None = None
    deadline: float | None = None
    """The end of its grace period, once it is being deleted."""
    disruption: str | None = None
    unschedulable: bool = False
    blocked: str = ""
    """Why it is not running, in the scheduler's or the kubelet's words."""
    node: Node | None = None
    heard: Heard | None = None
    job_name: str | None = None
    job_uid: str | None = None


@dataclass(frozen=True)
class Job:
    name: str
    uid: str
    deleting: bool = False
    failed: bool = False
    pods: tuple[Pod, ...] = ()
    created: float = 0

    @cached_property
    def hosts(self) -> tuple[Pod, ...]:
        """The oldest pod of each index. The Job controller's replacements never join a running slice."""
        oldest = {pod.index: pod for pod in sorted(self.pods, key=lambda p: (p.created, p.deadline is None))[::-1]}
        return tuple(oldest[index] for index in sorted(oldest))


@dataclass(frozen=True, slots=True)
class JobSet:
    name: str
    uid: str
    suspended: bool = False
    finished: bool = False
    deleting: bool = False
    jobs: Mapping[str, Job] = field(default_factory=dict)
    created: float = 0


@dataclass(frozen=True, slots=True)
class Observed:
    name: str
    uid: str
    generation: int = 1
    created: float = 0
    jobsets: Mapping[str, JobSet] = field(default_factory=dict)
    pods: tuple[Pod, ...] = ()
    """Every pod of the job, those whose Job is gone included."""
    listening_since: float = 0
    """Since when the operator has been hearing the job without a break. Silence before that means nothing."""
    refusal: str | None = None
    """Why the API server refused the last JobSet."""
