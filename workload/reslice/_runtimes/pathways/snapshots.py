"""Snapshots in the workers' pinned host memory, through Orbax's Snapshotter."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import jax
from orbax.checkpoint.experimental.v1.training.pathways import Snapshotter

from reslice._runtimes.base import RestoreFilter, Snapshots, slot_to_overwrite
from reslice._state.flat import FlatState, StateMetadata
from reslice._state.layout import Layout
from reslice.protocol import Source


@dataclass(frozen=True)
class _SnapshotInfo:
    step: int
    suspect: bool
    metadata: StateMetadata


@dataclass
class _Slot:
    """A Snapshotter keeps its old snapshot until the new one is complete. Emptying it first bounds the memory."""

    snapshotter: Any = field(default_factory=Snapshotter)
    held: _SnapshotInfo | None = None

    def empty(self) -> None:
        self.held = None
        self.snapshotter.save(-1, {})
        self.snapshotter.join()

    def load(self, layout: Layout) -> list[jax.Array]:
        """The Snapshotter restores to device memory, whatever the target says."""
        targets = [leaf.raw for leaf in layout.arrays]
        arrays = self.snapshotter.load(targets, reset_snapshot_state=False)
        return [
            jax.device_put(array, target.sharding) if target.sharding.memory_kind == "pinned_host" else array
            for array, target in zip(arrays, targets, strict=True)
        ]


class PinnedSnapshots(Snapshots):
    memory_advice = "set ENABLE_PATHWAYS_PERSISTENCE=1, so that the workers write checkpoints"

    def __init__(self, copies: int) -> None:
        self._slots, self._scratch = [_Slot() for _ in range(copies)], _Slot()
        self._copies = ThreadPoolExecutor(1, "reslice-snapshot")
        self._in_flight: Future[None] | None = None

    def bytes_needed(self, layout: Layout, *, checkpoints: bool) -> int:
        """Snapshots stay on the workers. A checkpoint passes through the head, unless the workers write it."""
        return layout.nbytes if checkpoints and os.environ.get("ENABLE_PATHWAYS_PERSISTENCE") != "1" else 0

    def take(self, layout: Layout, flat: FlatState, done: Callable[[], None]) -> None:
        self.wait()  # The Snapshotter would skip the step instead.
        slot = self._slots[slot_to_overwrite([slot.held for slot in self._slots], suspect=flat.is_suspect)]
        slot.empty()
        held = _SnapshotInfo(flat.step, flat.is_suspect, flat.metadata)
        slot.snapshotter.save(held.step, list(flat.arrays))

        def finish() -> None:
            slot.snapshotter.join()
            if slot.snapshotter.latest.step == held.step:  # Orbax only logs a copy that fails.
                slot.held = held
                done()

        self._in_flight = self._copies.submit(finish)

    def round_trip(self, layout: Layout, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
        self._scratch.snapshotter.save(0, list(arrays))
        self._scratch.snapshotter.join()
        try:
            return self._scratch.load(layout)
        finally:
            self._scratch.empty()

    def wait(self) -> None:
        if self._in_flight:
            self._in_flight.result()

    def newest(self, layout: Layout, allowed: RestoreFilter) -> int | None:
        self.wait()
        held = [slot.held for slot in self._slots if slot.held]
        return max((copy.step for copy in held if allowed.allows(copy.step, copy.suspect)), default=None)

    def load(self, layout: Layout, step: int) -> tuple[FlatState, Source] | None:
        slot, held = next((slot, slot.held) for slot in self._slots if slot.held and slot.held.step == step)
        try:
            flat = FlatState(step, slot.load(layout), held.metadata)
        except RuntimeError as error:
            if isinstance(error, jax.errors.JaxRuntimeError) or "No active replicas" not in str(error):
                raise
            slot.empty()
            return None
        # Copy it to the new mesh: a new slice then has a replica, and nothing refers to the old mesh.
        for other in self._slots:
            if other is not slot:
                other.empty()
        self.take(layout, flat, lambda: None)
        self.wait()
        if any(other.held for other in self._slots if other is not slot):
            slot.empty()
        return flat, "snapshot"

    def clear(self) -> None:
        self.wait()
        for slot in self._slots:
            slot.empty()
