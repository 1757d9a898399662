"""What a training loop tells whoever watches it."""

from typing import Annotated, Literal

from pydantic import Field

from reslice.protocol import Fault, Message, Notice, Phase, Source, Transfer


class Entered(Message):
    type: Literal["entered"] = "entered"
    phase: Phase
    name: str = ""
    timeout: float | None = None
    """For the user's own phases, which have no deadline unless they give one."""


class Restored(Message):
    type: Literal["restored"] = "restored"
    step: int
    source: Source | None


class Committed(Message):
    type: Literal["committed"] = "committed"
    step: int
    loss: float | None
    replayed: bool


class Divides(Message):
    type: Literal["divides"] = "divides"
    number: int


class Curve(Message):
    type: Literal["curve"] = "curve"
    points: tuple[tuple[int, float], ...]


class Copied(Message):
    type: Literal["copied"] = "copied"
    transfer: Transfer


class SaveFailed(Message):
    type: Literal["save-failed"] = "save-failed"
    message: str


class Noticed(Message):
    type: Literal["noticed"] = "noticed"
    notice: Notice


class Faulted(Message):
    type: Literal["faulted"] = "faulted"
    fault: Fault
    exit_code: int = 1


class HostUnfit(Message):
    """Another trainer would meet the same broken device, so the slice is to be replaced."""

    type: Literal["host-unfit"] = "host-unfit"


class StartFailed(Message):
    """JAX's backend did not start, or the ranks did not find each other. That is never the script's fault."""

    type: Literal["start-failed"] = "start-failed"
    message: str


class TryingExecutable(Message):
    """An executable that an earlier trainer compiled is about to run for the first time in this one."""

    type: Literal["trying-executable"] = "trying-executable"
    key: str


class Unwinding(Message):
    """The state is safe, and the script is cleaning up before a planned resize."""

    type: Literal["unwinding"] = "unwinding"


Event = Annotated[
    Entered
    | Restored
    | Committed
    | Divides
    | Curve
    | Copied
    | SaveFailed
    | Noticed
    | Faulted
    | HostUnfit
    | StartFailed
    | TryingExecutable
    | Unwinding,
    Field(discriminator="type"),
]
