"""The interface that each runtime implements. All other code is shared between the runtimes."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, TypeVar

import jax
from jax.sharding import Mesh
from jax.stages import Compiled
from rich.filesize import decimal

from reslice._host.control import events
from reslice._host.errors import clipped
from reslice._host.log import log
from reslice._host.peers.slots import SnapshotHeader
from reslice._trainer.health.timing import StepTimer
from reslice._trainer.state.flat import FlatState
from reslice._trainer.state.layout import Layout
from reslice.protocol import Directive, Notice, Rescue, Source, Transfer, replaced

if TYPE_CHECKING:
    from reslice._trainer.data.batches import BatchShape

T = TypeVar("T")
V = TypeVar("V")


@dataclass(frozen=True)
class RestoreFilter:
    """Which snapshots and checkpoints a restore may use."""

    max_restore_step: int | None = None
    skip_suspect: bool = False
    """Skips a state in which a leaf has recently become NaN or infinite."""

    def allows(self, step: int, suspect: bool) -> bool:
        return (self.max_restore_step is None or step <= self.max_restore_step) and not (self.skip_suspect and suspect)


def slot_to_overwrite(slots: Sequence[SnapshotHeader | FlatState | None], *, suspect: bool) -> int:
    """The index of an empty slot, or else of the oldest snapshot.

    A suspect snapshot replaces another suspect one first, so that a clean one is left to roll back to.
    """
    ranks = [(-1, -1) if held is None else (suspect and not held.is_suspect, held.step) for held in slots]
    return ranks.index(min(ranks))


@dataclass(frozen=True)
class SnapshotPlan:
    """How much of a replicated leaf each host keeps. It is the same on all hosts."""

    in_parts: bool = False
    """Only its part, and its backups."""
    whole_at_stop: bool = False
    """All of its share at a planned stop, because any number of slices may be gone before the next epoch begins."""


class Snapshots(ABC):
    """Copies of the state in host memory, which survive a resize."""

    memory_advice: ClassVar[str]
    """Advice for the error that says that the container's memory limit is too low."""
    in_this_container: ClassVar[bool]
    """Whether the snapshots count against this container's memory limit."""
    copies_in_background: ClassVar[bool] = False
    """Whether `take_later` is any quicker than `take`."""
    plan = SnapshotPlan()
    parts_survive = False
    """Whether `newest` has seen pieces that are of use only with those of other slices."""
    _in_flight: Future[None] | None = None

    def spans_slices(self, layout: Layout) -> bool:
        """Whether a slice keeps pieces that only its backups can replace."""
        return any(leaf.spans_slices for leaf in layout.arrays)

    @abstractmethod
    def bytes_needed(self, layout: Layout, *, checkpoints: bool) -> int:
        """The peak memory that snapshots and checkpoints use in this container, for a replicated state."""

    @abstractmethod
    def take(self, layout: Layout, flat: FlatState, done: Callable[[], None]) -> None:
        """When this returns, the arrays may be donated. `done` is called once every copy has been made."""

    def take_later(
        self,
        layout: Layout,
        arrays: Sequence[jax.Array],
        examined: Callable[[], FlatState | None],
        done: Callable[[], None],
        *,
        hold: bool,
    ) -> None:
        """`take`, for a state that is still being examined. With `hold`, the arrays may stay in use for a while.

        Nothing is kept if the examination gives None, which it does on all hosts or on none.
        """
        if flat := examined():
            self.take(layout, flat, done)

    def steps_to_hold(self, layout: Layout) -> int:
        """How many finished steps a host must hold, so that all that survive a failure have one in common."""
        return 1

    def detach(self, layout: Layout, leaves: list[Any]) -> list[tuple[Mesh, list[Any]]]:
        """Views of a replicated state's leaves, of which one can still be read after any slice has failed."""
        return [(layout.mesh, leaves)]

    @abstractmethod
    def keep_rescued(self, layout: Layout, flat: FlatState, expect: Callable[[int], None]) -> None:
        """Adds a snapshot with no help from another slice. The newest of the others stays.

        `flat` may have NumPy arrays. `expect` is told the bytes of each piece of work before it begins.
        """

    @abstractmethod
    def round_trip(self, layout: Layout, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
        """Copies the arrays out and back as a snapshot would, and keeps nothing."""

    @abstractmethod
    def newest(self, layout: Layout, allowed: RestoreFilter) -> int | None:
        """The newest allowed step of which every member can get a snapshot."""

    @abstractmethod
    def load(self, layout: Layout, step: int, done: Callable[[], None] | None) -> tuple[FlatState, Source] | None:
        """Loads the step that `newest` found, and drops newer ones. None on every rank if it has been lost since.

        Given `done`, this also makes the state a snapshot of the new mesh, as `take` would.
        """

    @abstractmethod
    def clear(self) -> None:
        """Drops every snapshot."""

    @property
    def is_copying(self) -> bool:
        return self._in_flight is not None and not self._in_flight.done()

    def wait(self) -> None:
        """Blocks until no snapshot is being copied."""
        if self._in_flight:
            self._in_flight.result()

    def wait_until_read(self) -> None:
        """Blocks until the arrays that `take_later` holds may be donated."""
        self.wait()


@dataclass(frozen=True)
class JitContext:
    """What a runtime's `jit` needs from the run."""

    mesh: Mesh
    batch_shapes: Sequence["BatchShape"]
    compiling: Callable[[], AbstractContextManager[object]]
    """Wraps a compilation, so that it gets the compile deadline and not the step deadline."""
    layout: Callable[[], Layout | None] = lambda: None
    """The state's, once it has been restored."""
    is_internal: bool = False
    """The function is Reslice's own, so the log says nothing of it."""


def has_static_arguments(options: dict[str, Any]) -> bool:
    return options.get("static_argnums") is not None or options.get("static_argnames") is not None


def highest_of_each(votes: Sequence[Sequence[int]]) -> list[int]:
    """A decision for `World.agree`, when each rank votes on several things."""
    return [max(column) for column in zip(*votes, strict=True)]


class World(ABC):
    """One membership epoch as one process sees it: its devices, the other ranks, and the operator."""

    slices: Sequence[Sequence[jax.Device]]
    directive: Directive
    """The directive that began the epoch."""
    is_leader: bool = True
    snapshots: Snapshots | None = None
    keeps_executables: ClassVar[bool] = False
    """Whether what `jit` compiles is still there after a resize."""
    has_operator: bool = True
    read_in_parts: Callable[[Layout, dict[int, Any]], Callable[[], list[jax.Array]]] | None = None
    """Reads this host's part of TensorStore's arrays. All hosts must then call its result, which gathers them."""
    rescued_step: int | None = None
    """The newest step that this host rescued when the last epoch broke off."""
    rescue: Callable[[float], Rescue] | None = None
    """Set while the loop holds its live state. The runtime calls it, from any thread, when the epoch breaks off.

    It waits that many seconds for a step that is still running.
    """

    collectives: int = 0
    """How many programs the loop has launched that may wait for another host."""

    @property
    def has_peers(self) -> bool:
        """Whether other hosts run the loop too, and report to the operator."""
        return False

    @cached_property
    def timer(self) -> StepTimer:
        return StepTimer(is_leader=self.is_leader, has_peers=self.has_peers)

    @abstractmethod
    def emit(self, event: events.Event) -> None:
        """Passes the event on to this host's `Progress`."""

    @abstractmethod
    def should_stop(self, step: int) -> bool:
        """Called at every step boundary. It first returns true at the same step on all ranks."""

    @abstractmethod
    def should_save(self) -> bool:
        """Whether this stop needs a checkpoint. It is called only on the leader."""

    @abstractmethod
    def pause(self) -> NoReturn:
        """Raises the exception that leaves `main` for a resize. The state has been saved by then."""

    def finish(self) -> None:  # noqa: B027
        """Called before the final save, when `main` has returned or called `sys.exit(0)` on this host."""

    def together(self, action: str) -> AbstractContextManager[None]:
        """Wraps an action that every host must take, in the same order. It raises if another host does otherwise."""
        return nullcontext()

    def agree(self, topic: str, value: V, decide: Callable[[list[V]], T]) -> T:
        """A barrier. The leader calls `decide` with every rank's value, and all get the result."""
        return decide([value])

    def jit(self, function: Callable[..., Any], options: dict[str, Any], context: JitContext) -> Callable[..., Any]:
        return jax.jit(function, **options)

    def compiled(self, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Compiled:
        """The executable that this call of a result of `jit` would run."""
        compiled: Compiled = jitted.lower(*args, **kwargs).compile()
        return compiled

    @property
    def own_device(self) -> jax.Device:
        local = set(jax.local_devices())
        return next(device for devices in self.slices for device in devices if device in local)

    def memory_stats(self) -> dict[str, int]:
        """What one device says of its memory. CPUs say nothing."""
        with suppress(jax.errors.JaxRuntimeError):
            return self.own_device.memory_stats() or {}
        return {}

    def is_peer_failure(self, error: BaseException) -> bool:
        """Whether another member's failure may have caused the error. If so, do not wait for the pending save."""
        return False

    def warn(self, reason: str, message: str) -> None:
        """The operator makes one Event of what several hosts say alike."""
        log.log(logging.WARNING if self.is_leader else logging.DEBUG, "%s", message)
        self.emit(events.Noticed(notice=Notice(reason=reason, message=clipped(message))))

    def report_transfer(self, transfer: Transfer) -> None:
        if self.is_leader:
            what = {"snapshot": "snapshot of", "save": "saved", "load": "loaded"}[transfer.kind]
            log.log(
                logging.DEBUG if transfer.kind == "snapshot" else logging.INFO,  # Or they drown the script's lines.
                "%s step %d: %s in %.3g s",
                what,
                transfer.step,
                decimal(round(transfer.gigabytes * 1e9)),
                transfer.seconds,
            )
            self.emit(events.Transferred(transfer=replaced(transfer, epoch=self.directive.epoch)))
