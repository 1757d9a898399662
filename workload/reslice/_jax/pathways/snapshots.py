"""Snapshots in the workers' pinned host memory, through Orbax's Snapshotter for the leaves that every slice keeps."""

import os
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from orbax.checkpoint.experimental.v1.training.pathways import Snapshotter
from pathwaysutils.experimental.split_by_mesh_axis import split_by_mesh_axis

from reslice._host.errors import UnfitState
from reslice._host.log import log
from reslice._jax.pathways.spanning import Division, SpanningSnapshot
from reslice._trainer.state.flat import FlatState
from reslice._trainer.state.layout import Layout
from reslice._trainer.world import RestoreFilter, SnapshotPlan, Snapshots, slot_to_overwrite
from reslice.protocol import Source


@dataclass(eq=False)
class _Slot:
    """A Snapshotter keeps its old snapshot until the new one is complete. Emptying it first bounds the memory."""

    snapshotter: Any = field(default_factory=Snapshotter)
    spanning: SpanningSnapshot | None = None
    whole: list[int] = field(default_factory=list)
    spread: list[int] = field(default_factory=list)
    """The arrays that are in `snapshotter`, and those in `spanning`. The others are frozen, and are in `base`."""
    base: "_Slot | None" = None
    sources: list[weakref.ref[jax.Array]] = field(default_factory=list)
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    in_parts: bool = False
    held: FlatState | None = None
    """The snapshot without its arrays, once it is complete."""

    def empty(self) -> None:
        self.held = self.spanning = self.base = None
        self.shapes = []
        self.snapshotter.save(-1, {})
        self.snapshotter.join()

    def unchanged(self, arrays: Sequence[jax.Array]) -> set[int]:
        """Arrays are immutable, so a leaf that is the same object is unchanged."""
        return {n for n, (source, array) in enumerate(zip(self.sources, arrays, strict=False)) if source() is array}

    def start(
        self, layout: Layout, step: int, arrays: Sequence[jax.Array], *, in_parts: bool = False, may_alias: bool = False
    ) -> None:
        frozen, self.in_parts = self.base.unchanged(arrays) if self.base else set(), in_parts
        self.shapes, self.sources = [array.shape for array in arrays], list(map(weakref.ref, arrays))
        self.whole, self.spread, axis = [], [], layout.slice_axis
        for n, leaf in enumerate(layout.arrays):
            if n not in frozen:
                spans = leaf.spans_slices or (in_parts and Division.of(leaf.raw.shape, leaf.raw.sharding, axis))
                (self.spread if spans else self.whole).append(n)
        self.snapshotter.replica_axis_index = layout.mesh.axis_names.index(axis.name)
        self.snapshotter.save(step, [arrays[n] for n in self.whole], may_alias=may_alias)
        shardings = [layout.arrays[n].raw.sharding for n in self.spread]
        self.spanning = SpanningSnapshot([arrays[n] for n in self.spread], shardings, axis) if shardings else None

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
        if leaf := layout.first_of_other_shape(self.shapes):  # A head's script never changes, so a resize is the cause.
            raise UnfitState(f"the shape of {leaf} in the state depends on the number of devices", ())
        if (older := self.base.load(layout) if self.base else []) is None:
            return None
        own, targets = {*self.whole, *self.spread}, [leaf.raw for leaf in layout.arrays]
        arrays = {n: array for n, array in enumerate(older) if n not in own}
        older.clear()  # Or the devices would need room for the other leaves twice.
        assembled = self.spanning.load([targets[n] for n in self.spread], layout.slice_axis) if self.spanning else []
        whole = None if assembled is None else self._load_replicated([targets[n] for n in self.whole])
        if assembled is None or whole is None:
            return None
        arrays.update(zip(self.whole + self.spread, whole + assembled, strict=True))
        return [arrays[n] for n in range(len(targets))]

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


class PinnedSnapshots(Snapshots):
    memory_advice = "set ENABLE_PATHWAYS_PERSISTENCE=1, so that the workers write checkpoints"
    in_this_container = False

    def __init__(self, copies: int, redundancy: int = 1) -> None:
        self._redundancy = redundancy
        self._slots, self._scratch = [_Slot() for _ in range(copies)], _Slot()
        self._rescued = _Slot()
        self._spares: list[_Slot] = []
        """A slot waits here while it is the base of others. It is used again, as a Snapshotter's thread never ends."""
        self._copies = ThreadPoolExecutor(1, "reslice-snapshot")
        self.is_stopping = False

    def spans_slices(self, layout: Layout) -> bool:
        return self.plan.in_parts or super().spans_slices(layout)

    def bytes_needed(self, layout: Layout, *, checkpoints: bool) -> int:
        """Snapshots stay on the workers. A checkpoint passes through the head, unless the workers write it."""
        return layout.nbytes if checkpoints and os.environ.get("ENABLE_PATHWAYS_PERSISTENCE") != "1" else 0

    def take(self, layout: Layout, flat: FlatState, done: Callable[[], None]) -> None:
        self.wait()  # The Snapshotter would skip the step instead.
        if self.is_stopping and self.plan.whole_at_stop:
            self.plan = SnapshotPlan()
        index = slot_to_overwrite([slot.held for slot in self._slots], suspect=flat.is_suspect)
        slot, held = self._vacate(index, self._base_for(flat.arrays)), replace(flat, arrays=())
        slot.start(layout, held.step, flat.arrays, in_parts=self.plan.in_parts)
        self.parts_survive = False

        def finish() -> None:
            if slot.finish(held.step, self._redundancy):
                slot.held = held
                done()

        self._in_flight = self._copies.submit(finish)

    def _base_for(self, arrays: Sequence[jax.Array]) -> _Slot | None:
        """A snapshot that has the frozen leaves. Unless they are half of the state, keeping it would cost memory."""
        sizes = [array.nbytes for array in arrays]
        for base in (slot.base or slot for slot in self._slots if slot.held and len(self._slots) > 1):
            if (
                base.in_parts == self.plan.in_parts
                and 2 * sum(sizes[n] for n in base.unchanged(arrays)) >= sum(sizes) > 0
            ):
                return base
        return None

    def _vacate(self, index: int, base: _Slot | None) -> _Slot:
        """Puts an empty slot there, for a snapshot with that base."""
        self._spares.append(old := self._slots[index])
        needed = self._drop([old], keep=base)
        slot = self._slots[index] = next((spare for spare in self._spares if spare not in needed), None) or _Slot()
        self._spares, slot.base = [spare for spare in self._spares if spare is not slot], base
        return slot

    def _drop(self, slots: Sequence[_Slot], keep: _Slot | None = None) -> set[_Slot | None]:
        """Frees the snapshots, but for the bases of others. Returns the slots that are still needed."""
        for slot in slots:
            slot.held = None
        needed = {keep, *(each for slot in self._all if slot.held for each in (slot, slot.base))}
        for slot in {*slots, *self._slots, *self._spares} - needed:
            if slot and slot.shapes:
                slot.empty()
        return needed

    def detach(self, layout: Layout, leaves: list[Any]) -> list[tuple[Mesh, list[Any]]]:
        """An array is lost whole with any of its slices. So each gets an alias on either half of the mesh."""
        mesh, axis, half = layout.mesh, layout.slice_axis, layout.slice_count // 2
        on_mesh = {n: leaf for n, leaf in enumerate(leaves) if isinstance(leaf, jax.Array) and _mesh_of(leaf) == mesh}
        if not (half and on_mesh):
            return [(mesh, leaves)]
        keys = {n: leaves[n].dtype for n, leaf in on_mesh.items() if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)}
        views = []
        raw = on_mesh | {n: jax.random.key_data(leaves[n]) for n in keys}
        for part in split_by_mesh_axis(raw, axis.name, [half * axis.inner]):
            part |= {n: jax.random.wrap_key_data(part[n], dtype=dtype) for n, dtype in keys.items()}
            views.append(
                (next(iter(part.values())).sharding.mesh, [part.get(n, leaf) for n, leaf in enumerate(leaves)])
            )
        return views

    def keep_rescued(self, layout: Layout, flat: FlatState, expect: Callable[[int], None]) -> None:
        """The copies are made here, because the Snapshotter gives no sign of its progress."""
        slot = self._rescued
        slot.empty()
        shardings = [leaf.raw.sharding.with_memory_kind("pinned_host") for leaf in layout.arrays]
        copies = jax.device_put(list(flat.arrays), shardings, may_alias=False)
        for copy in copies:
            expect(copy.nbytes)
            jax.block_until_ready(copy)
        slot.start(layout, flat.step, copies, may_alias=True)
        if not slot.finish(flat.step, 0):
            raise RuntimeError("it was not copied to host memory; the log has the error")
        slot.held = replace(flat, arrays=())

    def abandon_rescue(self) -> None:
        """A rescue that is late may still finish. Its result must not turn up in a later epoch."""
        self._rescued = _Slot()

    @property
    def _all(self) -> list[_Slot]:
        return [*self._slots, self._rescued]

    def round_trip(self, layout: Layout, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
        self._scratch.start(layout, 0, arrays, in_parts=self.plan.in_parts)
        try:
            loaded = self._scratch.load(layout) if self._scratch.finish(0, self._redundancy) else None
            if loaded is None:
                raise jax.errors.JaxRuntimeError("DATA_LOSS: a trial snapshot has failed; the log has the error")
            return loaded
        finally:
            self._scratch.empty()

    def newest(self, layout: Layout, allowed: RestoreFilter) -> int | None:
        self.wait()
        held = [slot.held for slot in self._all if slot.held]
        return max((copy.step for copy in held if allowed.allows(copy.step, copy.is_suspect)), default=None)

    def load(self, layout: Layout, step: int, done: Callable[[], None] | None) -> tuple[FlatState, Source] | None:
        slot, held = next((slot, slot.held) for slot in self._all if slot.held and slot.held.step == step)
        if (arrays := slot.load(layout)) is None:
            self.parts_survive |= any(
                each.spanning.has_parts_left for each in (slot, slot.base) if each and each.spanning
            )
            self._drop([slot])
            return None
        flat = replace(held, arrays=arrays)
        # Copy it to the new mesh: a new slice then has a replica, and nothing refers to the old mesh.
        fallback = self._fallback_for(slot)
        self._drop([other for other in self._all if other not in (slot, fallback)])
        if done:
            self.take(layout, flat, done)
            self.wait()
        if any(other.held and other.held.step == step for other in self._slots if other is not slot):
            self._drop([slot])
        return flat, "snapshot"

    def _fallback_for(self, loaded: _Slot) -> _Slot | None:
        """A rescued state has not been examined, so the snapshot before it stays, for a rollback to go to."""
        if loaded is not self._rescued or loaded.held is None:
            return None
        clean = {slot.held.step: slot for slot in self._slots if slot.held and not slot.held.is_suspect}
        older = [step for step in clean if step < loaded.held.step]
        return clean[max(older)] if older else None

    def clear(self) -> None:
        self.wait()
        self._drop(self._all)


def _mesh_of(array: jax.Array) -> object:
    return getattr(array.sharding, "mesh", None)
