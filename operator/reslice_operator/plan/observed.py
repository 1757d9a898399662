"""The facts that the planner decides on: what a backend sees of one job, and what its hosts last reported."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from reslice.protocol import Greeting, Report
from reslice_operator.api.requests import Requests


@dataclass(frozen=True, slots=True)
class Heard:
    """A host's latest report, and when it arrived."""

    report: Report
    at: float
    fault_at: float | None = None
    """When the report's fault was first heard."""


@dataclass(frozen=True, slots=True)
class Node:
    """The machine that a host runs on."""

    name: str
    uid: str
    place: str | None = None
    """What to avoid if slices keep failing here: the node itself, or the pool that it belongs to."""
    rack: str | None = None
    """A wider failure domain than `place`, if one is known."""
    unreachable: bool = False
    """The backend has lost touch with it. It may still be training."""
    failure: str | None = None
    """Why nothing can train on it, as a sentence."""


@dataclass(frozen=True, slots=True)
class Exit:
    code: int | None = None
    """None if the backend removed the host without learning its exit code."""
    message: str = ""
    """The end of its output, or why it was removed."""
    exceeded: Literal["memory", "node"] | None = None
    """It was ended for exceeding its memory limit, or evicted for using too much of its node."""


@dataclass(frozen=True, slots=True)
class Host:
    """One agent or worker: a pod, or a local process."""

    name: str
    uid: str
    kind: str = "host"
    """The backend's word for it, for messages."""
    created: float = 0
    node: Node | None = None
    scheduled_at: float | None = None
    running: bool = False
    restarts: int = 0
    exit: Exit | None = None
    warning: str | None = None
    """Why it is about to be taken away, as a sentence."""
    deadline: float | None = None
    """The end of its grace period, once it is being deleted."""
    unschedulable: bool = False
    blocked: str = ""
    """Why it is not running, in the backend's words."""
    fatal_probes: tuple[str, ...] = ()
    """The user's health checks. If one fails, the backend ends the host and does not say why."""
    sidecar_failure: str | None = None
    """A process beside the trainer has crashed, as a sentence. Training goes on."""
    server_failure: str | None = None
    """A server that the trainer cannot reconnect to has ended, as a sentence. Only a controller has such servers."""
    heard: Heard | None = None
    slice_name: str | None = None
    slice_uid: str | None = None
    """The worker slice that it was created for, which may be gone by now. Only a controller's workers need these."""

    @property
    def machine(self) -> str:
        """What its faults are held against. Without a place, all hosts may share one node."""
        return self.node.name if self.node and self.node.place else self.name

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


@dataclass(frozen=True, slots=True)
class Obstacle:
    """Why the backend cannot provide hosts. It becomes the job's Degraded condition."""

    reason: str
    message: str


@dataclass(frozen=True, slots=True)
class Group:
    """Hosts that start and fail together: a slice, or a controller."""

    name: str
    uid: str
    hosts: tuple[Host, ...] = ()
    """In rank order."""
    queued: bool = False
    """A queue has not admitted it, or has taken its hosts back."""
    deleting: bool = False
    finished: bool = False
    """The backend will start no more hosts for it, and has nothing left to stop."""
    failure: str | None = None
    """Why the backend has given up starting its hosts."""
    obstacle: Obstacle | None = None
    workers: Mapping[str, "Group"] = field(default_factory=dict)
    """A controller's slices, by name."""


@dataclass(frozen=True, slots=True)
class Observed:
    name: str
    uid: str
    generation: int = 1
    created: float = 0
    groups: Mapping[str, Group] = field(default_factory=dict)
    """What `Create` has made, by name: the slices, or the controller that owns them."""
    hosts: tuple[Host, ...] = ()
    """Every host of the job, including those whose group is gone."""
    listening_since: float = 0
    """Since when reports have been received without a break. Silence before that means nothing."""
    refusal: Obstacle | None = None
    """Why the last `Create` was refused."""
    requests: Requests = field(default_factory=Requests)
    namespace: str = ""
    other_versions: Mapping[str, Greeting] = field(default_factory=dict)
    """The hosts whose reports cannot be read, by UID."""
    bad_nodes: frozenset[str] = frozenset()
    """The nodes that this or an earlier job has found bad."""

    @property
    def full_name(self) -> str:
        return f"{self.namespace}/{self.name}".removeprefix("/")
