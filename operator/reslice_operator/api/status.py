"""What the operator knows of a job. This is its only state, so a restarted operator continues from here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Concatenate, Literal, ParamSpec, Self

from reslice.protocol import Activity
from reslice_operator.api.control import Control
from reslice_operator.api.model import Json, Record, Time
from reslice_operator.api.resize import Resize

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
_ABOUT_STEPS = ("step", "reachedStep", "stepsLost")
_Fields = ParamSpec("_Fields")


@dataclass(frozen=True, kw_only=True)
class Condition(Record):
    type: str
    """Running, Degraded, Protected, Checkpointed, Succeeded or Failed."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """Why, in one word."""
    message: str = ""
    """Why, in a sentence."""
    last_transition_time: Time
    """When `status` last changed, or the reason for which the job is Degraded."""
    observed_generation: int = 0
    """The generation of the spec that this is about."""


@dataclass(frozen=True, kw_only=True)
class Slice(Record):
    name: str
    """The slice's name. On Kubernetes, that of its JobSet (MultiController) or Job (Pathways)."""
    index: int
    """The slice's place in the job. A replacement takes the index of the slice that it replaces."""
    state: SliceState = "Pending"
    """What the slice is doing."""
    reason: str = ""
    """Why."""
    uid: str | None = None
    """The UID that the backend gave it."""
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


@dataclass(frozen=True, kw_only=True)
class Goodput(Record):
    by_time: float = 0
    """The time that the new steps would take in a plain run at full size, over the wall time, from 0 to 1."""
    by_chip: float = 0
    """The productive share of the chip time that the job held, spares included."""
    seconds: dict[Activity, float] = field(default_factory=dict)
    """Wall time by activity. The parts sum to the time from the job's creation to `until`."""
    chip_seconds: float = 0
    """Chip time held."""
    productive_chip_seconds: float = 0
    """Chip time spent on new steps."""
    until: Time | None = None
    """How far the time is accounted for."""


@dataclass(frozen=True, kw_only=True)
class Copy(Record):
    step: int
    """The step that it holds."""
    time: Time
    """When it was made."""
    gigabytes: float
    """Its size, from the arrays' logical shapes."""
    gigabytes_per_second: float
    """How fast it was made."""


@dataclass(frozen=True, kw_only=True)
class LossPoint(Record):
    step: int
    """A step."""
    loss: float
    """Its loss."""


@dataclass(frozen=True, kw_only=True)
class SliceTiming(Record):
    index: int
    """Which slice."""
    wait_share: float
    """The share of a step that is spent waiting for it, from 0 to 1."""
    slow: bool = False
    """Whether it has been found to hold the others up."""


@dataclass(frozen=True, kw_only=True)
class StepTiming(Record):
    step: int
    """The step at which this was measured."""
    step_seconds: float
    """The median of the last 20 steps, without saves and `run.phase`."""
    slices: tuple[SliceTiming, ...] = ()
    """One for each slice that was training. Pathways has none."""


@dataclass(frozen=True, kw_only=True)
class Transition(Record):
    time: Time
    """When."""
    index: int
    """Which slice."""
    state: SliceState
    """Its state from then on."""


@dataclass(frozen=True, kw_only=True)
class WarningRecord(Record):
    time: Time
    """When it came."""
    step: int
    """The job's step at that time."""
    reason: str
    """The reason of its Event."""
    message: str
    """What happened."""
    count: int
    """How many warnings have had this reason, up to this one."""


@dataclass(frozen=True, kw_only=True)
class Edit(Record):
    time: Time
    """When the operator saw it."""
    step: int
    """The job's step at that time."""
    changes: tuple[str, ...]
    """Each field that it changed, with the old value and the new one."""


@dataclass(frozen=True, kw_only=True)
class NamedCheckpoint(Record):
    name: str
    """It is in `named/NAME` under the checkpoint directory."""
    step: int
    """The step that it holds."""


@dataclass(frozen=True, kw_only=True)
class Status(Record):
    phase: Phase = "Pending"
    """Where the job stands."""
    message: str = ""
    """What it is doing or waiting for. For a failed job, the traceback."""
    since: Time | None = None
    """When the job entered this phase."""
    advice: str | None = None
    """What you should do."""
    conditions: tuple[Condition, ...] = ()
    """Standard conditions, for `kubectl wait`."""
    observed_generation: int = 0
    """The generation of the spec that the operator has acted on."""
    observed_spec: dict[str, str] | None = None
    """An outline of that spec, from which the next edit's changes are told. Not an interface."""
    epoch: int = 0
    """The number of the current membership epoch. It never decreases."""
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
    """Crashes and hangs so far."""
    restarts_excused: int | None = None
    """Those that no longer count toward `spec.maxRestarts`: their host was evicted, or an hour went well after them."""
    timing: StepTiming | None = None
    """How long a step takes, and which slice it waits for."""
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
    snapshot_every_steps: int | None = None
    """Steps between snapshots: `spec.snapshot.everySteps`, or what their measured cost allows."""
    donation: str | None = None
    """How `run.jit` runs the step: split in two, with a copy of the state, or as the script asks, and why."""
    checkpoint: Copy | None = None
    """The newest checkpoint that this job committed."""
    named_checkpoints: tuple[NamedCheckpoint, ...] = ()
    """What `run.checkpoint(name)` has saved: the 32 with the latest steps."""
    warnings: tuple[WarningRecord, ...] = ()
    """The last three warnings of each reason, and at most 40, oldest first."""
    edits: tuple[Edit, ...] = ()
    """The last 20 edits of the spec, oldest first."""
    losses: tuple[LossPoint, ...] = ()
    """The loss curve, thinned to at most 128 points."""
    timeline: tuple[Transition, ...] = ()
    """The last 256 changes in the slices' states."""
    finished_at: Time | None = None
    """When the job succeeded or failed."""
    updated_at: Time | None = None
    """When this status was written."""
    control: Control = field(default_factory=Control)
    """The operator's own notes. Not an interface."""

    def to_json_without_steps(self) -> Json:
        """For a script with no SDK. Its steps are unknown, which 0 would not say."""
        stored = {name: value for name, value in self.to_json().items() if name not in _ABOUT_STEPS}
        return stored | {"resizes": [{k: v for k, v in each.items() if k != "step"} for each in stored["resizes"]]}

    def ending(self, state: SliceState, reasons: Mapping[str, str]) -> Self:
        """Gives up the slices that `reasons` names, and with them the state that they hold."""
        slices = (
            replace(s, state=state, reason=reasons[s.name], holds_state=False) if s.name in reasons else s
            for s in self.slices
        )
        return replace(self, slices=tuple(slices))

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def restarts_spent(self) -> int:
        return self.restarts - (self.restarts_excused or 0)

    @property
    def is_on_trial(self) -> bool:
        return self.control.revision is not None and self.control.revision.on_trial

    @property
    def is_rewinding(self) -> bool:
        return self.control.revision is not None and self.control.revision.rewinding

    @property
    def failed_edit(self) -> str | None:
        return self.control.revision.failure if self.control.revision else None

    @property
    def holds_only_copy(self) -> bool:
        """The last checkpoint failed, so releasing the slices would lose steps."""
        return bool(self.control.save_error) and any(record.alive and record.holds_state for record in self.slices)

    @property
    def members(self) -> tuple[str, ...]:
        """The names of the current epoch's slices, in rank order."""
        return self.control.epoch.members


def _setter(_: Callable[_Fields, Control]) -> Callable[Concatenate[Status, _Fields], Status]:
    """It takes the signature of `Control`, so that mypy checks the names and the values as it does in `replace`."""

    def change(status: Status, /, *_: Any, **fields: Any) -> Status:
        return replace(status, control=replace(status.control, **fields))

    return change


with_control = _setter(Control)
"""`with_control(status, kills=None)` is the status with these fields of its `control` changed."""
