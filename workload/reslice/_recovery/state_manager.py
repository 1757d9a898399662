"""Takes a run's snapshots and checkpoints, and restores from a snapshot, a peer or a checkpoint."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax

from reslice._errors import ResliceError
from reslice._log import log
from reslice._recovery.rehearsal import rehearse
from reslice._runtimes.base import RestoreFilter, Snapshots, World
from reslice._settings import Settings
from reslice._state.flat import FlatState
from reslice._state.layout import Layout, Leaves
from reslice._state.monitor import StateMonitor, listed
from reslice.protocol import Source, Transfer

if TYPE_CHECKING:
    from reslice._recovery.checkpoints.checkpoints import Checkpoints

Captured = tuple[Leaves, Mapping[str, Any]]
"""A step's state, and the fields of `StateMetadata` that do not come from it."""


class StateManager:
    def __init__(self, world: World, settings: Settings, layout: Layout) -> None:
        self._world, self._settings, self.layout = world, settings, layout
        self._snapshots = None if layout.spanning else world.snapshots
        self._snapshot_step: int | None = None
        self._copy_unfinished = False
        self._make_up_at: int | None = None
        """The step to checkpoint in place of one whose save a resize cut short."""
        self.monitor = StateMonitor(layout, world.warn)
        self.checkpoints: Checkpoints | None = None
        if settings.checkpoint_directory:
            from reslice._recovery.checkpoints import checkpoints  # Orbax takes a second to import.

            self.checkpoints = checkpoints.Checkpoints(world, settings, layout)

    def recover(self, reached: int, checkpoint_step: int) -> tuple[FlatState, Source] | None:
        """None on a first start. Raises if progress was lost.

        `reached` and `checkpoint_step` are the highest steps known to be committed and saved.
        """
        self._check_fitness()
        started, ceiling = time.perf_counter(), self._world.directive.ceiling
        # A leaf may turn NaN some steps before the loss does. With no clean copy, a suspect one is worth a try.
        found = (
            None if ceiling is None else self._find(RestoreFilter(ceiling, skip_suspect=True), reached, checkpoint_step)
        )
        found = found or self._find(RestoreFilter(ceiling), reached, checkpoint_step)
        if found is None:
            if reached:
                raise ResliceError(self._why_lost(reached))
            self._rehearse()
            return None
        flat, source = found
        jax.block_until_ready(flat.arrays)
        self._world.report_transfer(self._transfer("load", flat.step, started))
        return self._resume(flat, source, checkpoint_step), source

    def _find(self, allowed: RestoreFilter, reached: int, checkpoint_step: int) -> tuple[FlatState, Source] | None:
        snapshots = self._snapshots
        while True:  # Each round that fails has lost a donor, so this ends.
            step = snapshots.newest(self.layout, allowed) if snapshots else None
            behind = step is None or checkpoint_step > step or allowed.max_restore_step is not None
            checkpoints = self.checkpoints if behind else None
            if checkpoints and (flat := checkpoints.load(allowed, newer_than=step, has_trained=reached > 0)):
                if snapshots:
                    snapshots.forget()
                return flat, "checkpoint"
            if snapshots is None or step is None:
                return None
            if found := snapshots.load(self.layout, step):
                return found

    def _resume(self, flat: FlatState, source: Source, checkpoint_step: int) -> FlatState:
        if self.checkpoints:
            self.checkpoints.resume_from(flat)
        health = self.monitor.resume(flat)
        flat = self._annotated(flat, {"health": health})
        if self._world.is_leader:
            size = len(self._world.slices)
            log.info("resuming at step %d from a %s, on %d slice%s", flat.step, source, size, "s" * (size > 1))
            if health.since:
                log.info("in that state, %s is not finite", listed(health.since))
        every, between = self._settings.checkpoint_every_steps, self._settings.snapshot_every_steps
        if source != "checkpoint":
            self._snapshot_step = flat.step
            if flat.step // every > checkpoint_step // every:
                self._make_up_at = (flat.step // between + 1) * between
        elif self._snapshots:
            self._take(self._snapshots, flat)
        return flat

    def _rehearse(self) -> None:
        if self._snapshots:
            rehearse(self._world, self.layout, "a snapshot", self._snapshots.round_trip, "Use another dtype")
        if checkpoints := self.checkpoints:
            checkpoints.require_writable()
            remedy = "Every host must see that same directory, and be allowed to write, list, read and delete there"
            rehearse(self._world, self.layout, f"a checkpoint in {checkpoints.root}", checkpoints.round_trip, remedy)

    def _why_lost(self, reached: int) -> str:
        ceiling, directory = self._world.directive.ceiling, self._settings.checkpoint_directory
        stored = f"{directory} holds no checkpoint" if directory else "the job has no spec.checkpoint"
        if ceiling is not None:
            return f"the loss of step {ceiling + 2} is not finite, no earlier snapshot is left, and {stored} before it"
        return (
            f"training had reached step {reached}, but no snapshot survives and {stored}."
            " Refusing to start afresh in silence: apply the job again to do that"
        )

    def _check_fitness(self) -> None:
        settings, spanning = self._settings, self.layout.spanning
        if spanning and self._world.snapshots:
            remedy = "a lost slice rewinds to the last checkpoint" if self.checkpoints else "any resize fails the job"
            self._world.warn(
                "ShardedAcrossSlices", f"{spanning} is sharded across slices, so no copy survives: {remedy}"
            )
        if self._snapshots and settings.memory_limit:
            needed = self._snapshots.bytes_needed(self.layout, checkpoints=self.checkpoints is not None)
            if needed > settings.memory_limit:
                raise ResliceError(
                    f"snapshots and checkpoints need {needed / 1e9:.3g} GB in this container, but its limit is"
                    f" {settings.memory_limit / 1e9:.3g} GB. Raise the limit, or {self._snapshots.way_to_save_memory}"
                )

    def is_due(self, step: int) -> bool:
        snapshot = self._snapshots is not None and step % self._settings.snapshot_every_steps == 0
        return snapshot or self.is_checkpoint_due(step)

    def is_checkpoint_due(self, step: int) -> bool:
        due = step % self._settings.checkpoint_every_steps == 0 or step == self._make_up_at
        return due and self.checkpoints is not None

    def keep(self, step: int, capture: Callable[[], Captured], *, checkpoint: bool) -> None:
        """Examines the step's state, snapshots it, and starts its checkpoint if asked. No step is kept twice."""
        snapshots = self._snapshots if self._snapshot_step != step else None
        saver = self.checkpoints.saver if self.checkpoints and checkpoint else None
        saver = None if saver and saver.is_saved(step) else saver
        # The monitor must see init's state, to know which of its infinities are no fault.
        if not (snapshots or saver or (self.checkpoints and not self.monitor.has_baseline)):
            return
        leaves, metadata = capture()
        self.monitor.watch_static_data(leaves)
        flat = self.layout.freeze(step, leaves)
        jax.block_until_ready(flat.arrays)
        flat = self._annotated(flat, {**metadata, "health": self.monitor.examine(flat)})
        if snapshots:
            self._take(snapshots, flat)
        if saver:
            saver.save(flat)

    def _annotated(self, flat: FlatState, metadata: Mapping[str, Any]) -> FlatState:
        lineage = self.checkpoints.lineage if self.checkpoints else []
        return replace(flat, metadata=flat.metadata.model_copy(update={**metadata, "lineage": lineage}))

    def _take(self, snapshots: Snapshots, flat: FlatState) -> None:
        self.has_snapshot_failed()
        step, started = flat.step, time.perf_counter()
        self._snapshot_step, self._copy_unfinished = step, True

        def done() -> None:
            self._copy_unfinished = False
            self._world.report_transfer(self._transfer("snapshot", step, started))

        snapshots.take(self.layout, flat, done)

    def has_snapshot_failed(self) -> bool:
        """Waits for the copy in flight, and warns if it came to nothing."""
        if self._snapshots:
            self._snapshots.wait()
        if self._copy_unfinished:
            self._world.warn(
                "SnapshotFailed",
                "a snapshot failed, so a resize may rewind to the last checkpoint. Unless a slice was lost just then,"
                " the hosts probably lack the memory for spec.snapshot.copies of the state; the log has the error",
            )
        return self._copy_unfinished

    def settle(self) -> str | None:
        """Waits for the copies in flight. Returns why the last checkpoint failed, if it did."""
        if self._snapshots:
            self._snapshots.wait()
        return self.checkpoints.saver.wait() if self.checkpoints else None

    def _transfer(self, kind: Any, step: int, started: float) -> Transfer:
        return Transfer(kind=kind, step=step, gigabytes=self.layout.nbytes / 1e9, seconds=time.perf_counter() - started)
