"""The files through which the launcher, the controller and the node managers share one allocation."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from reslice_operator.api.model import Record
from reslice_operator.api.status import Status
from reslice_operator.backends.local.directory import JobDirectory, write_json

MAX_FRUITLESS = 3
"""After this many allocations in a row without a new checkpoint, the job is not requeued."""


def saved_step(status: Status) -> int:
    """Reslice does not see a Program's checkpoints, so its furthest step stands for them."""
    if status.control.starts:
        return status.reached_step
    return status.checkpoint.step if status.checkpoint else 0


@dataclass(frozen=True, kw_only=True)
class Allocation(Record):
    """Written once, by the launcher."""

    job_id: str
    restarts: int
    step: str | None = None
    """The step that has started Reslice on every node, if the launcher does not start steps of its own."""
    began: float
    nodes: tuple[str, ...]
    batch_host: str | None = None
    host: str
    port: int
    """Where the controller listens."""
    interface: str | None = None
    saved_step: int
    """The job's checkpoint when the allocation began."""
    fruitless: int
    """How many allocations just before this one made no new checkpoint."""

    @classmethod
    def read(cls, directory: JobDirectory) -> Self | None:
        path = directory.allocation_file
        return cls.adapter().validate_json(path.read_bytes()) if path.exists() else None

    def write(self, directory: JobDirectory) -> None:
        write_json(directory.allocation_file, self.to_json())

    @property
    def url(self) -> str:
        return f"https://{self.host}:{self.port}"

    def fruitless_by(self, status: Status) -> int:
        return self.fruitless + 1 if saved_step(status) == self.saved_step else 0

    def may_requeue(self, status: Status) -> bool:
        return not status.finished and self.fruitless_by(status) < MAX_FRUITLESS


@dataclass(frozen=True, kw_only=True)
class Placement(Record):
    slice_name: str
    uid: str
    created: float
    avoid: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()
    """In rank order. There are none until enough are free."""
    placed_at: float | None = None
    deadline: float | None = None
    """The end of its grace period, once it is being deleted."""

    def host_uid(self, index: int) -> str:
        return f"{self.uid}-{index}"


@dataclass(frozen=True, kw_only=True)
class Layout(Record):
    """Written by the controller, for its successor and for the launcher."""

    placements: tuple[Placement, ...] = ()
    absent: tuple[str, ...] = ()
    """The nodes that have no manager."""
    usable: int | None = None
    """How many nodes can train."""
    warned: bool = False
    """A manager has had SIGUSR1, which is how `sbatch --signal` warns."""

    @classmethod
    def read(cls, directory: JobDirectory) -> Self:
        with suppress(FileNotFoundError):
            return cls.adapter().validate_python(directory.read(scratch(directory) / "layout.json"))
        return cls()

    def write(self, directory: JobDirectory) -> None:
        directory.write(scratch(directory) / "layout.json", self.to_json())


def scratch(directory: JobDirectory) -> Path:
    """Emptied for each allocation."""
    return directory.private / "nodes"
