"""How a host is doing: its faults, its pace, and where it is stuck."""

from typing import Annotated, Literal

from pydantic import Field

from reslice.protocol.base import MAX_SLICES, Count, Message, Seconds, Text

MAX_LEAVES = 1024
MAX_FRAMES = 24
MAX_STACKS = 8
MAX_FRAME_TEXT = 120
TIMING_STEPS = 20
TIMING_PROBES = 3

FrameText = Annotated[str, Field(max_length=MAX_FRAME_TEXT)]


class Deadlines(Message):
    """How many seconds each kind of work may take before it counts as a hang."""

    heartbeat: float = 15
    start: float = 900
    compile: float = 1800
    step: float = 600
    save: float = 1800

    @property
    def beat(self) -> float:
        """Seconds between heartbeats: two may be lost before a host counts as silent."""
        return min(5.0, self.heartbeat / 4)

    @property
    def answer(self) -> float:
        """How long a pod waits for the operator, which delays its answer by one heartbeat interval or more."""
        return 2 * self.beat + 1


class Fault(Message):
    """Why a trainer stopped. The operator decides what follows, because only it knows whether a member was lost."""

    kind: Literal[
        "crowded",
        "donated",
        "error",
        "device",
        "corrupt",
        "nonfinite",
        "indivisible",
        "unfit",
        "memory",
        "crash",
        "hang",
        "link",
    ]
    """A batch is `indivisible`, a state is `unfit` by its `size_limits`, and a step may lack `memory` at a new size.

    Devices are `crowded` if they ran out of memory beside an extra copy of the state. A state is `corrupt` if its
    replicas differ. A `device` error may be the hardware's or the script's, which only another try can show.
    A state was `donated` to a split step, and the script still needed it.

    One trainer's fault breaks the others' collectives, so of an epoch's faults, the earliest in this list is the cause.
    """
    message: Text
    step: Count = 0
    leaves: tuple[Count, ...] = Field(default=(), max_length=MAX_LEAVES)
    """The arrays whose replicas differ, by their indexes in the state."""
    ranks: tuple[Count, ...] = Field(default=(), max_length=MAX_SLICES)
    """The hosts whose replicas differ from the majority's."""
    at: Seconds = 0
    """Program: when it happened, by the host's wall clock."""


class Notice(Message):
    """A warning for the user. Training continues."""

    reason: str = Field(pattern=r"^[A-Za-z]{1,40}$")
    message: Text


class Timing(Message):
    """A host's last `TIMING_STEPS` steps, leaving out saves, compilations and `run.phase`."""

    step_seconds: Seconds
    """The median."""
    idle_seconds: Seconds = 0
    """The median time in a step for which the devices waited for this host."""
    own_seconds: Seconds = 0
    """The same without the leader's logging, and reached in three steps of four."""
    waited_seconds: Seconds = 0
    """The median time in a step for which this host's loop waited for the devices."""
    probe_seconds: tuple[Seconds, ...] = Field(default=(), max_length=TIMING_PROBES)
    """What the same small program took on this host's devices, in the last few probes."""


class Stack(Message):
    """Where a host's training loop is, in answer to `Directive.stack_request`."""

    request: str = Field(max_length=64)
    frames: tuple[FrameText, ...] = Field(default=(), max_length=MAX_FRAMES)
    """Outermost first. Empty if the trainer does not answer, or if there is none."""
    place: FrameText = ""
    """The innermost frame of the script's own code."""
    waiting: bool = False
    """Its devices have not finished the work that it gave them."""
    ranks: tuple[Count, ...] = ()
    """Program: the ranks of the host's processes that are here."""
