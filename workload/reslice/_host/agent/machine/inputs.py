"""Everything that can happen to an agent. A child is known by the number that `StartStandby` gave it."""

from dataclasses import dataclass

from reslice._host.control.events import Event
from reslice.protocol import Directive


@dataclass(frozen=True)
class Tick:
    """Time has passed."""


@dataclass(frozen=True)
class DirectiveReceived:
    directive: Directive


@dataclass(frozen=True)
class Dismissed:
    """The job is gone, or has dropped this pod for good."""

    save: bool = False
    """The trainer is to checkpoint first."""


@dataclass(frozen=True)
class Signalled:
    """The pod has received a signal, such as SIGTERM."""

    number: int


@dataclass(frozen=True)
class StandbyReady:
    child: int


@dataclass(frozen=True)
class TrainerEvent:
    child: int
    event: Event


@dataclass(frozen=True)
class ChildExited:
    """Comes once for each child, after all of its events, whether it was killed or not."""

    child: int
    code: int
    """Negative for a signal."""
    out_of_memory: bool = False
    """It got SIGKILL, and the kernel has ended some process for want of memory since it started."""


@dataclass(frozen=True)
class DeadlineMissed:
    """`CheckDeadline` has reported a hang."""

    epoch: int


@dataclass(frozen=True)
class UnderWayAnswered:
    epoch: int
    under_way: bool


@dataclass(frozen=True)
class StartFailureAnswered:
    epoch: int
    attempt: int
    first: tuple[int, int] | None
    """The rank that failed first in this attempt, and its failures in a row. None if the leader did not answer."""


Input = (
    Tick
    | DirectiveReceived
    | Dismissed
    | Signalled
    | StandbyReady
    | TrainerEvent
    | ChildExited
    | DeadlineMissed
    | UnderWayAnswered
    | StartFailureAnswered
)
