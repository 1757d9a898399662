"""Snapshots in the workers' pinned host memory, through Orbax's Snapshotter for the leaves that every slice has."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import jax
from orbax.checkpoint.experimental.v1.training.pathways import Snapshotter

from reslice._log import log
from reslice._runtimes.base import RestoreFilter, Snapshots, slot_to_overwrite
from reslice._runtimes.pathways.spanning import SpanningSnapshot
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
    spanning: SpanningSnapshot | None = None
    spans: list[bool] = field(default_factory=list)
    """For each array, whether it is in `spanning`."""
    held: _SnapshotInfo | None = None

    def empty(self) -> None:
        self.held = self.spanning = None
        self.snapshotter.save(-1, {})
        self.snapshotter.join()

    def start(self, layout: Layout, step: int, arrays: Sequence[jax.Array]) -> None:
        self.spans = [leaf.spans_slices for leaf in layout.arrays]
        replicated, spanning = self._parted(arrays)
        self.snapshotter.save(step, replicated)
        _, shardings = self._parted([leaf.raw.sharding for leaf in layout.arrays])
        self.spanning = SpanningSnapshot(spanning, shardings) if spanning else None

    def finish(self, step: int, redundancy: int) -> bool:
        """Waits for every copy, and returns whether they were all made."""
        self.snapshotter.join()
        try:
            if self.spanning:
                self.spanning.back_up(redundancy)
        except RuntimeError as error:
            log.warning("the snapshot of step %d has failed: %s", step, error)
            self.spanning = None
            return False
        return bool(self.snapshotter.latest.step == step)  # Orbax only logs a copy that fails.

    def load(self, layout: Layout) -> list[jax.Array] | None:
        """None if the slices that had some part of it are all lost."""
        replicated, spanning = self._parted([leaf.raw for leaf in layout.arrays])
        assembled = self.spanning.load(spanning) if self.spanning else []
        whole = None if assembled is None else self._load_replicated(replicated)
        if assembled is None or whole is None:
            return None
        both = iter(whole), iter(assembled)
        return [next(both[spans]) for spans in self.spans]

    def _load_replicated(self, targets: list[Any]) -> list[jax.Array] | None:
        try:
            arrays = self.snapshotter.load(targets, reset_snapshot_state=False)
        except RuntimeError as error:
            if isinstance(error, jax.errors.JaxRuntimeError) or "No active replicas" not in str(error):
                raise
            return None
        return [  # The Snapshotter restores to device memory, whatever the target says.
            jax.device_put(array, target.sharding) if target.sharding.memory_kind == "pinned_host" else array
            for array, target in zip(arrays, targets, strict=True)
        ]

    def _parted(self, items: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        pairs = list(zip(items, self.spans, strict=True))
        return [item for item, spans in pairs if not spans], [item for item, spans in pairs if spans]


class PinnedSnapshots(Snapshots):
    memory_advice = "set ENABLE_PATHWAYS_PERSISTENCE=1, so that the workers write checkpoints"
    in_this_container = False

    def __init__(self, copies: int, redundancy: int = 1) -> None:
        self._redundancy = redundancy
        self._slots, self._scratch = [_Slot() for _ in range(copies)], _Slot()
        self._copies = ThreadPoolExecutor(1, "reslice-snapshot")

    def bytes_needed(self, layout: Layout, *, checkpoints: bool) -> int:
        """Snapshots stay on the workers. A checkpoint passes through the head, unless the workers write it."""
        return layout.nbytes if checkpoints and os.environ.get("ENABLE_PATHWAYS_PERSISTENCE") != "1" else 0

    def take(self, layout: Layout, flat: FlatState, done: Callable[[], None]) -> None:
        self.wait()  # The Snapshotter would skip the step instead.
        slot = self._slots[slot_to_overwrite([slot.held for slot in self._slots], suspect=flat.is_suspect)]
        slot.empty()
        held = _SnapshotInfo(flat.step, flat.is_suspect, flat.metadata)
        slot.start(layout, held.step, flat.arrays)

        def finish() -> None:
            if slot.finish(held.step, self._redundancy):
                slot.held = held
                done()

        self._in_flight = self._copies.submit(finish)

    def round_trip(self, layout: Layout, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
        self._scratch.start(layout, 0, arrays)
        try:
            loaded = self._scratch.load(layout) if self._scratch.finish(0, self._redundancy) else None
            if loaded is None:
                raise jax.errors.JaxRuntimeError("DATA_LOSS: a trial snapshot has failed; the log has the error")
            return loaded
        finally:
            self._scratch.empty()

    def newest(self, layout: Layout, allowed: RestoreFilter) -> int | None:
        self.wait()
        held = [slot.held for slot in self._slots if slot.held]
        return max((copy.step for copy in held if allowed.allows(copy.step, copy.suspect)), default=None)

    def load(self, layout: Layout, step: int, done: Callable[[], None] | None) -> tuple[FlatState, Source] | None:
        slot, held = next((slot, slot.held) for slot in self._slots if slot.held and slot.held.step == step)
        if (arrays := slot.load(layout)) is None:
            slot.empty()
            return None
        flat = FlatState(step, arrays, held.metadata)
        # Copy it to the new mesh: a new slice then has a replica, and nothing refers to the old mesh.
        for other in self._slots:
            if other is not slot:
                other.empty()
        if done:
            self.take(layout, flat, done)
            self.wait()
        if any(other.held for other in self._slots if other is not slot):
            slot.empty()
        return flat, "snapshot"

    def clear(self) -> None:
        self.wait()
        for slot in self._slots:
            slot.empty()
