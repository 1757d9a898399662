"""What a `Run` needs of a runtime. Everything else is shared between the runtimes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn, Protocol, TypeVar

import jax

from reslice._control import events
from reslice._data.batches import BatchShape
from reslice._errors import clipped
from reslice._log import log
from reslice._state.flat import FlatState
from reslice._state.layout import Layout
from reslice.protocol import Directive, Notice, Source, Transfer

T = TypeVar("T")


class Copy(Protocol):
    """A snapshot, as far as choosing among them goes."""

    @property
    def step(self) -> int: ...
    @property
    def suspect(self) -> bool: ...


@dataclass(frozen=True)
class Wanted:
    """Which copies a restore may use."""

    ceiling: int | None = None
    clean: bool = False

    def admits(self, step: int, suspect: bool) -> bool:
        return (self.ceiling is None or step <= self.ceiling) and not (self.clean and suspect)


def to_overwrite(copies: Sequence[Copy | None], *, suspect: bool) -> int:
    """The index of an empty place, else of the oldest copy. A suspect snapshot does not replace the last clean one."""
    ranks = [(-1, -1) if copy is None else (suspect and not copy.suspect, copy.step) for copy in copies]
    return ranks.index(min(ranks))


class Snapshots(ABC):
    way_to_save_memory: ClassVar[str]

    @abstractmethod
    def bytes_needed(self, layout: Layout, *, checkpoints: bool) -> int:
        """The most memory that snapshots and checkpoints take in this container."""

    @abstractmethod
    def take(self, layout: Layout, flat: FlatState, done: Callable[[], None]) -> None:
        """When this returns, the arrays may be donated. `done` is called once the copy is whole."""

    @abstractmethod
    def round_trip(self, layout: Layout, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
        """Copies the arrays out and back as a snapshot would, and keeps nothing."""

    @abstractmethod
    def newest(self, layout: Layout, wanted: Wanted) -> int | None:
        """The newest wanted step of which every member can get a snapshot."""

    @abstractmethod
    def load(self, layout: Layout, step: int) -> tuple[FlatState, Source] | None:
        """What `newest` found, or None on every rank if it has been lost since. Drops newer snapshots."""

    @abstractmethod
    def forget(self) -> None:
        """Drops every snapshot."""

    @abstractmethod
    def wait(self) -> None:
        """Until no copy is in flight."""


@dataclass(frozen=True)
class JitContext:
    """What a runtime's `jit` may ask of the `Run`."""

    mesh: jax.sharding.Mesh
    batch_shapes: Sequence[BatchShape]
    compiling: Callable[[], Any]
    """A context manager."""


class World(ABC):
    """One epoch, as one process sees it."""

    slices: Sequence[Sequence[jax.Device]]
    directive: Directive
    """The one that the epoch began with."""
    is_leader: bool = True
    snapshots: Snapshots | None = None
    in_batch: bool = False
    """The loop's body holds a batch from `run.batches`."""

    @abstractmethod
    def tell(self, event: events.Event) -> None: ...

    @abstractmethod
    def should_stop(self, step: int) -> bool:
        """Asked at every step boundary. All ranks get their first yes at the same step."""

    @abstractmethod
    def should_save(self) -> bool:
        """Whether the stop calls for a checkpoint. Only the leader is asked."""

    @abstractmethod
    def pause(self) -> NoReturn:
        """Leave the loop: the state is safe."""

    def finish(self, step: int) -> None:  # noqa: B027
        """`main` has returned on this host, or has called `sys.exit(0)`. The final save comes next."""

    def agree(self, topic: str, value: Any, decide: Callable[[list[Any]], T]) -> T:
        """A barrier. The leader decides on every rank's value, and all get the result. Both must be JSON."""
        return decide([value])

    def jit(self, function: Callable[..., Any], options: dict[str, Any], hooks: JitContext) -> Callable[..., Any]:
        return jax.jit(function, **options)

    def is_peer_failure(self, error: BaseException) -> bool:
        """Whether the error looks like the loss of a member, and so must not be lingered over."""
        return False

    def warn(self, reason: str, message: str) -> None:
        if self.is_leader:
            log.warning("%s", message)
            self.tell(events.Noticed(notice=Notice(reason=reason, message=clipped(message))))

    def measured(self, transfer: Transfer) -> None:
        if self.is_leader:
            what = {"snapshot": "snapshot of", "save": "saved", "load": "loaded"}[transfer.kind]
            log.info("%s step %d: %.4g GB at %.3g GB/s", what, transfer.step, transfer.gigabytes, transfer.rate)
            self.tell(events.Copied(transfer=transfer.model_copy(update={"epoch": self.directive.epoch})))
