"""What the control loop needs from a backend, for one job."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from reslice_operator.api.nodes import Entries
from reslice_operator.api.spec import Spec
from reslice_operator.api.status import Status
from reslice_operator.plan.actions import Action
from reslice_operator.plan.observed import Group, Heard, Host, Observed, Obstacle
from reslice_operator.plan.reporting.events import Event


@dataclass(frozen=True, kw_only=True)
class Job(Observed):
    """A job as it is stored. It has groups, hosts and their reports only once the control loop has observed it."""

    spec: Spec
    status: Status


class BackendError(Exception):
    """A request failed, and may work when it is tried again."""


class Refused(BackendError):
    """The backend will not create a slice, and the user should see why."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.obstacle = Obstacle(reason, message)


class NodeStore(ABC):
    """Where one tenant's list of bad nodes is kept."""

    @abstractmethod
    async def read(self) -> Entries: ...

    @abstractmethod
    async def change(self, entries: Mapping[str, str | None]) -> None:
        """None removes an entry. The entries that are not named stay as they are."""


class Backend(ABC):
    bad_nodes: NodeStore | None = None
    """None where all hosts share one machine."""

    @abstractmethod
    async def load(self) -> Job | None:
        """None if there is nothing to plan, as when the job is being deleted."""

    @abstractmethod
    def observe(self, job: Job, heard: Mapping[str, Heard], now: float) -> tuple[Mapping[str, Group], tuple[Host, ...]]:
        """The job's groups by name, and all of its hosts. `heard` has the hosts' reports by UID."""

    @abstractmethod
    async def store(self, status: Status) -> bool:
        """Stores the status durably. Returns False, and stores nothing, if the job has changed since `load`."""

    @abstractmethod
    async def is_current(self) -> bool:
        """Whether the job is still as `load` returned it."""

    @abstractmethod
    async def perform(self, job: Job, action: Action) -> None:
        """Must be safe to repeat."""

    @abstractmethod
    async def announce(self, event: Event) -> None:
        """Shows the event to the user."""
