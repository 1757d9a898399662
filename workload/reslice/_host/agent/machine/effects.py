"""Everything that an agent can do. Effects are performed in order, and their results come back as inputs."""

from dataclasses import dataclass

from reslice._host.assignment import Order
from reslice._host.control.events import Event
from reslice.protocol import Deadlines, Directive


@dataclass(frozen=True)
class StartStandby:
    child: int


@dataclass(frozen=True)
class Assign:
    """Turns the standby into the trainer of an epoch."""

    child: int
    directive: Directive
    attempt: int


@dataclass(frozen=True)
class Send:
    """The trainer answers an order to rescue with `RescueEnded`, and a request for its stack with `StackTaken`."""

    child: int
    order: Order


@dataclass(frozen=True)
class SignalChild:
    child: int
    number: int


@dataclass(frozen=True)
class EndChild:
    """Kills the child, if it is alive, and all that it started. The next effect waits until they are gone."""

    child: int
    grace: float = 0
    """If above zero, the child first gets SIGTERM and this many seconds."""


@dataclass(frozen=True)
class CheckDeadline:
    """Reports a hang if the current phase has run over, and then answers with `DeadlineMissed`."""

    deadlines: Deadlines
    handover: bool


@dataclass(frozen=True)
class AskIfUnderWay:
    """Proposes to the leader that the epoch commits no step. Answered by `UnderWayAnswered`, with no if it fails."""

    directive: Directive


@dataclass(frozen=True)
class RaiseFlags:
    """Raises the flags on the leader, in this order. It keeps trying while this host is in that epoch."""

    directive: Directive
    flags: tuple[str, ...]


@dataclass(frozen=True)
class WatchStart:
    """Polls the leader while this attempt lasts, and answers with `StartFailureAnswered` if a host has failed."""

    directive: Directive
    attempt: int


@dataclass(frozen=True)
class ProposeStartFailure:
    """Tells the leader that this host has failed. Answered by `StartFailureAnswered`."""

    directive: Directive
    attempt: int
    failures: int


@dataclass(frozen=True)
class EnterEpoch:
    """Starts the epoch's report. This host's server then refuses older epochs, and tells which snapshots it holds."""

    epoch: int
    abrupt: bool
    """The previous epoch did not stop at a step boundary."""


@dataclass(frozen=True)
class RejectExecutables:
    keys: frozenset[str]


@dataclass(frozen=True)
class ClearSnapshots:
    pass


@dataclass(frozen=True)
class Sleep:
    """Delays the effects that follow."""

    seconds: float


@dataclass(frozen=True)
class Log:
    level: int
    message: str


@dataclass(frozen=True)
class Exit:
    code: int


LeaderEffect = AskIfUnderWay | RaiseFlags | WatchStart | ProposeStartFailure
ChildEffect = StartStandby | Assign | Send | SignalChild | EndChild
HostEffect = EnterEpoch | CheckDeadline | RejectExecutables | ClearSnapshots | Sleep | Log | Exit
Effect = Event | ChildEffect | LeaderEffect | HostEffect
"""An event is applied to the report."""
