"""What the operator knows of a job. It is all the state there is: a restarted operator goes on from here."""

from typing import Literal

from pydantic import Field

from reslice.protocol import Activity, Source
from reslice_operator.api.model import Model, Time

Phase = Literal["Pending", "Running", "Resizing", "Waiting", "Suspended", "Succeeded", "Failed"]
SliceState = Literal[
    "Queued",
    "Pending",
    "Settling",
    "Active",
    "Spare",
    "Parked",
    "Draining",
    "Unresponsive",
    "Lost",
    "Released",
]
Cause = Literal[
    "SliceLost", "SliceWarned", "Growth", "Scaled", "Suspended", "Crash", "Hang", "NonFiniteLoss", "BatchSize"
]


class Condition(Model):
    type: str
    """Running, Degraded, Checkpointed, Succeeded or Failed."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """Why, in one word."""
    message: str = ""
    """Why, in a sentence."""
    last_transition_time: Time
    """When `status` last changed."""
    observed_generation: int = 0
    """The generation of the spec that this is about."""


class Slice(Model):
    name: str
    """The slice's JobSet (MultiController) or Job (Pathways)."""
    index: int
    """The slice's place in the job. A replacement takes the index of the slice that it replaces."""
    state: SliceState = "Pending"
    """What the slice is doing."""
    reason: str = ""
    """Why."""
    uid: str | None = None
    """The UID of that JobSet or Job."""
    fingerprint: str | None = None
    """A digest of the pods and nodes with which the slice became ready. If it changes, the slice is lost."""
    place: str | None = None
    """The node pool of a multi-host slice, otherwise the node."""
    ready_at: Time | None = None
    """When the slice became ready."""
    joins_at: Time | None = None
    """When a running job may grow onto it."""
    holds_state: bool = False
    """Whether its hosts may hold the newest snapshot."""
    trained: bool = False
    """Whether they surely do: the slice took part in the last epoch that committed a step."""

    @property
    def healthy(self) -> bool:
        return self.state in ("Settling", "Active", "Spare", "Parked")

    @property
    def alive(self) -> bool:
        return self.healthy or self.state == "Draining"

    @property
    def ended(self) -> bool:
        return self.state in ("Lost", "Released")


class ResizeSeconds(Model):
    total: float
    """From the last step before the resize to the first step after it."""
    detect: float
    """Until the new epoch reached the survivors."""
    swap: float
    """Until the new members had formed a mesh, including any wait for slices."""
    resume: float
    """To restore, compile and take one step."""


class Resize(Model):
    time: Time
    """When the resize began."""
    epoch: int = 0
    """The epoch that training resumed in."""
    step: int = 0
    """The step that training resumed from."""
    from_: int = Field(alias="from")
    """Slices before."""
    to: int = 0
    """Slices after."""
    cause: Cause
    """What set it off."""
    detail: str = ""
    """The cause, in a sentence."""
    restored_from: Source | None = None
    """Where the state came from; `peer` if any host fetched it from another."""
    steps_lost: int | None = None
    """Committed steps that had to be taken again."""
    seconds: ResizeSeconds | None = None
    """How long training stood still."""


class Goodput(Model):
    by_time: float = 0
    """The productive share of the job's wall time, from 0 to 1."""
    by_chip: float = 0
    """The productive share of the chip time that the job held, spares included."""
    seconds: dict[Activity, float] = {}
    """Wall time by activity. The parts sum to the time from the job's creation to `until`."""
    chip_seconds: float = 0
    """Chip time held."""
    productive_chip_seconds: float = 0
    """Chip time spent on new steps."""
    until: Time | None = None
    """How far the time is accounted for."""


class Copy(Model):
    step: int
    """The step that it holds."""
    time: Time
    """When it was made."""
    gigabytes: float
    """Its size, from the arrays' logical shapes."""
    gigabytes_per_second: float
    """How fast it was made."""


class LossPoint(Model):
    step: int
    """A step."""
    loss: float
    """Its loss."""


class Transition(Model):
    time: Time
    """When."""
    index: int
    """Which slice."""
    state: SliceState
    """Its state from then on."""


class Head(Model):
    job_set: str
    workers: int
    uid: str | None = None
    fingerprint: str | None = None
    warning: str | None = None


class Drain(Model):
    """The Pathways slices that the head pauses for."""

    warned: tuple[str, ...] = ()
    """The UIDs of the Jobs that are to be deleted once the state is safe."""
    removed: tuple[str, ...] = ()
    """The UIDs of the deleted Jobs whose workers may still answer."""
    removed_at: Time | None = None
    silent_before: tuple[int, ...] = ()
    """The slice IDs that did not answer the probe even before that."""


class Strike(Model):
    time: Time
    index: int
    place: str | None = None
    ready_at: Time | None = None
    early: bool = False
    """The slice had not been healthy for long."""


class Control(Model):
    """The planner's own notes. Not an interface: only the operator reads them."""

    version: Literal[1] = 1
    serial: int = 0
    """How many JobSets have been named."""
    head: Head | None = None
    members: tuple[str, ...] = ()
    resumed: bool = False
    """The current epoch has committed a step."""
    handover: tuple[str, ...] = ()
    """The members of the epoch that is still on its way to a step boundary."""
    saving: bool = False
    """The current members are to checkpoint and stop."""
    unsaved: bool = False
    """There may be steps that no checkpoint holds, and nobody has tried to save them."""
    drain: Drain | None = None
    confirms_finish: bool | None = None
    """The job's SDK reports that the script has finished, so an exit code alone is no success."""
    resize: Resize | None = None
    """The resize in progress. Until it ends, its `epoch` is the one that it began with."""
    size: int = 0
    """The size of the last epoch that committed a step."""
    divides: int | None = None
    nonfinite_step: int | None = None
    ceiling: int | None = None
    rollback_epoch: int | None = None
    """The epoch that began the latest rollback."""
    strikes: tuple[Strike, ...] = ()
    booked_epoch: int = 0
    booked: dict[Activity, float] = {}
    """The part of that epoch's reported time which is in `goodput` already."""
    notices: tuple[str, ...] = ()
    """Digests of the notices that have become Events."""
    save_error: str | None = None
    last_crash: str = ""
    crashed_at: Time | None = None
    """When a crash was last charged, until training has resumed."""


class Status(Model):
    phase: Phase = "Pending"
    """Where the job stands."""
    message: str = ""
    """What it is doing or waiting for. For a failed job, the traceback."""
    conditions: tuple[Condition, ...] = ()
    """Standard conditions, for `kubectl wait`."""
    observed_generation: int = 0
    """The generation of the spec that the operator has acted on."""
    epoch: int = 0
    """The number of the current membership. It never goes back."""
    step: int = 0
    """Steps committed. Refreshed every few seconds."""
    reached_step: int = 0
    """The highest step committed so far. Replayed steps do not raise it."""
    loss: float | None = None
    """The latest loss."""
    active_slices: int = 0
    """How many slices are training."""
    slices: tuple[Slice, ...] = ()
    """Every slice that the job holds or has asked for."""
    restarts: int = 0
    """Crashes and hangs so far, of `spec.maxRestarts`."""
    goodput: Goodput = Goodput()
    """Where the time went."""
    resize_count: int = 0
    """Resizes so far."""
    steps_lost: int = 0
    """Steps lost in all resizes so far."""
    resizes: tuple[Resize, ...] = ()
    """The last 50 resizes, oldest first."""
    snapshot: Copy | None = None
    """The newest snapshot."""
    checkpoint: Copy | None = None
    """The newest checkpoint that this job committed."""
    losses: tuple[LossPoint, ...] = ()
    """The loss curve, thinned to at most 128 points."""
    timeline: tuple[Transition, ...] = ()
    """The last 256 changes in the slices' states."""
    finished_at: Time | None = None
    """When the job succeeded or failed."""
    updated_at: Time | None = None
    """When this status was written."""
    control: Control = Control()
    """The operator's own notes. Not an interface."""

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    def noting(self, **changes: object) -> "Status":
        return self.but(control=self.control.but(**changes))
