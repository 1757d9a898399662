"""The events that a training loop emits. `Progress` turns them into the report that the operator receives."""

from typing import Literal

from reslice.protocol import EpochReport, Fault, Message, Notice, Phase, Rescue, Source, Stack, Timing, Transfer


class Event(Message):
    pass


class Entered(Event):
    """The loop has entered a phase, which decides its deadline and how its time is accounted for."""

    phase: Phase
    name: str = ""
    timeout: float | None = None
    """Only for `run.phase`, which has no deadline unless the user gives one."""
    first_start: bool = False
    """Only for "join": the job has not committed a step yet."""


class Announced(Event):
    """Sets one of the report's flags."""

    flag: Literal["ready", "terminating", "finished"]
    value: bool = True


class Restored(Event):
    step: int
    source: Source | None
    """None if the state came from `init`."""


class Committed(Event):
    step: int
    loss: float | None
    replayed: bool
    overhead: float = 0
    """By how much Reslice has slowed the steps since the last one, beside the time in saves."""
    is_news: bool = False
    """It is reported at once. If every host then dies, the job still knows how many steps it has lost."""


class Learned(Event):
    """The fields that are given in `facts` go into the epoch's report as they are."""

    facts: EpochReport
    can_wait: bool = False
    """They need not be sent before the next heartbeat."""


class Transferred(Event):
    """A snapshot, a checkpoint save or a restore has completed."""

    transfer: Transfer


class Noticed(Event):
    """A warning for the user. Training continues."""

    notice: Notice


class Faulted(Event):
    fault: Fault
    exit_code: int = 1


class HostUnfit(Event):
    """A device has failed. A new trainer would use the same device, so the slice must be replaced."""


class StartFailed(Event):
    """JAX's backend did not start, or the ranks did not find each other. That is never the script's fault."""

    message: str


class TryingExecutable(Event):
    """An executable that an earlier trainer compiled is about to run for the first time in this one."""

    key: str


class RescueReady(Event):
    """The loop holds its last finished state. Once it is rescuing that, its next sign of progress is due this soon."""

    seconds: float


class RescueEnded(Event):
    """The live state has been saved, or will not be."""

    rescue: Rescue


class Timed(Event):
    timing: Timing


class StackTaken(Event):
    stack: Stack


class Unwinding(Event):
    """The state is saved, and the script's `with` and `finally` blocks are running before a planned resize."""
