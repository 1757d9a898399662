"""All that a host tells the operator."""

from typing import Annotated, Literal

from pydantic import Field

from reslice.protocol.base import VERSION, Address, Count, Message, Seconds, Text
from reslice.protocol.checks import Checked
from reslice.protocol.copies import Protection, Resumed, SizeLimit, Transfer
from reslice.protocol.health import MAX_STACKS, Fault, Notice, Stack, Timing
from reslice.protocol.links import LinkReport

MAX_LOSS_POINTS = 128
MAX_SIZE_LIMITS = 32
MAX_NAMED = 32

Activity = Literal[
    "productive",
    "replayed",
    "starting",
    "detecting",
    "restoring",
    "compiling",
    "saving",
    "waiting",
    "slowed",
    "evaluating",
    "overhead",
    "shrunk",
]
Phase = Literal["idle", "join", "start", "restore", "compile", "step", "save", "user", "paused", "returned"]


class EpochReport(Message):
    """What holds for one epoch. A host that moves on to the next starts with a new one."""

    step: Count | None = None
    loss: float | None = None
    losses: tuple[tuple[Count, float], ...] = Field(default=(), max_length=MAX_LOSS_POINTS)
    resumed: Resumed | None = None
    fault: Fault | None = None
    broke_off: bool = False
    """This host left the previous epoch with a fault, so the others must not wait for it to drain."""

    divides: Count | None = None
    """The number of slices must divide this, or the batch cannot be split."""
    size_limits: tuple[SizeLimit, ...] | None = Field(default=None, max_length=MAX_SIZE_LIMITS)
    """None until this epoch has traced the state."""
    sharded: bool = False
    """The state is sharded across slices. This is known together with `size_limits`."""

    snapshot: Transfer | None = None
    snapshot_age: Seconds = 0
    snapshot_every_steps: Count | None = None
    donation: Text | None = None
    """How `run.jit` runs the step, and why. Only the leader reports this."""
    recompile_seconds: Seconds = 0
    """How long the loop has stood still to compile since the epoch's first step."""
    protection: Protection | None = None
    """Only the leader reports this."""
    save_error: Text | None = None
    named: tuple[tuple[Annotated[str, Field(max_length=100)], Count], ...] | None = Field(None, max_length=MAX_NAMED)
    """The named checkpoints in the directory, with their steps. The leader lists them after each save."""

    timing: Timing | None = None
    timing_changes: Count = 0
    """Counts the changes of `timing` that are worth a plan of their own."""
    overdue: Seconds | None = None
    """The step has taken longer than this deadline, which was learned from earlier steps."""

    ahead: bool = False
    """Pathways: the head chose its slices by itself after a failure, and needs a new epoch to add others."""
    mesh_broken: bool = False
    """Pathways: a slice that this epoch runs on does not answer, whichever Job that is."""


class ProbeReport(Message):
    """What a Pathways head knows of its slices, whichever epoch it is in."""

    unresponsive: tuple[Count, ...] = ()
    """The slices that do not answer the head's probe."""
    expendable: Count | None = None
    """How many slices can go now without costing a step."""


class Report(Message):
    """What is not in `training` lasts for as long as the host does."""

    version: Literal[2] = VERSION
    job: str = Field(max_length=64)
    """The UID of the job that this pod believes it belongs to."""
    sequence: Count = 0
    """Orders the reports of one pod, which travel on two connections."""

    ready: bool = False
    terminating: bool = False
    finished: bool = False
    """The leader's script has succeeded, with the final checkpoint committed. Program: each rank of this host has."""
    address: Address | None = None
    links: LinkReport | None = None
    probe: ProbeReport = ProbeReport()
    checked: Checked | None = None

    epoch: Count = 0
    phase: Phase = "idle"
    training: EpochReport = EpochReport()

    stalled: Seconds = 0
    """Seconds since this host's last commit."""
    spent: dict[Count, dict[Activity, Seconds]] = Field(default={}, max_length=8)
    """Where the time of the last few epochs went."""
    save: Transfer | None = None
    stacks: tuple[Stack, ...] = Field(default=(), max_length=MAX_STACKS)
    """The answer to the last request: one stack, or in a Program one for each place that its ranks are at."""
    notices: tuple[Notice, ...] = Field(default=(), max_length=8)
