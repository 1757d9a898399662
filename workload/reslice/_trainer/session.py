"""One membership epoch of a training loop: when its state is copied, how it stops for a resize, and how it ends."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from reslice._host.control import events
from reslice._host.errors import NeedsRollback, ResliceError, StateDonated, UnfitState, explaining_donation
from reslice._host.log import log
from reslice._trainer.copies.copies import Copies
from reslice._trainer.copies.live_state import LiveState
from reslice._trainer.copies.step import Step, with_numpy_copies
from reslice._trainer.data.batches import BatchShape, Rows
from reslice._trainer.data.inputs import Inputs
from reslice._trainer.data.loops import Loops
from reslice._trainer.health.device_probe import DeviceProbe
from reslice._trainer.mesh import own_transfers, state_is_sharded
from reslice._trainer.phases import Phases
from reslice._trainer.recorder import Recorder
from reslice._trainer.script import Script
from reslice._trainer.state.layout import Commit, Layout
from reslice._trainer.state.warm_start import warm_started
from reslice._trainer.world import World, highest_of_each
from reslice.protocol import EpochReport

_TIMING_EVERY = 5
_PROBE_EVERY = 10
_BRIEF_PHASE_SECONDS = _SLOW_STEP_SECONDS = 1.0
_STEPS_BEFORE_PROBING = 5


class Session:
    def __init__(self, script: Script, world: World, mesh: Mesh) -> None:
        self._script, self._world, self.mesh = script, world, mesh
        self.step = self._first_step = 0
        self.reached = 0
        """The highest step that was committed in an earlier epoch. Steps up to it are replays."""
        self.phases, self.recorder = Phases(world), Recorder(script.settings.check_plan, world)
        self.inputs = Inputs(world, script, mesh, self._leave_if_stopped)
        self.copies: Copies | None = None
        self.live: LiveState | None = None
        self._stage: Literal["training", "stopping", "paused", "finishing"] = "training"
        """While it is stopping, the state is saved for a resize, and the rest of the loop's body still runs."""
        self._loops, self._phase_seconds = Loops(self.inputs), dict[str, float]()
        self._loss_is_in_state, self._step_seconds = False, 0.0
        has_probe = world.directive.checks.times_devices and world.has_peers
        self._probe = DeviceProbe(self.mesh.local_devices) if has_probe else None

    @property
    def is_paused(self) -> bool:
        return self._stage == "paused"

    @property
    def has_committed(self) -> bool:
        return self.step > self._first_step

    def restored(self, caller: str = "run.commit") -> Copies:
        if self.copies is None:
            raise ResliceError(f"call run.restore before {caller}: it finds the step to resume from")
        return self.copies

    def restore(self, init: Callable[[], Any], specs: Any, warm_start: Callable[[Any], Any] | None) -> Any:
        if self.copies:
            raise ResliceError("run.restore was called twice; put all of the state in one pytree")
        world, settings = self._world, self._script.settings
        with self.phases.inside("restore"):
            try:
                layout = Layout(init, specs, self.mesh)
                copies = self.copies = Copies(world, settings, layout, self.phases.inside)
            except UnfitState as unfit:
                world.emit(events.Learned(facts=EpochReport(size_limits=unfit.limits, sharded=True)))
                raise
            state_is_sharded.set(layout.sharded_leaf is not None)
            live, directive = LiveState(world, settings, copies), world.directive
            orders = (
                directive.history.reached,
                directive.history.checkpoint_step,
                directive.save,
                directive.checks.compares_replicas,
                directive.rollback.ceiling or 0,
            )
            agreed = world.agree("directive", (*orders, world.rescued_step or 0, not live.is_possible), highest_of_each)
            self.reached, checkpoint_step, save_only, compares, ceiling, rescued, no_rescue = agreed
            if ceiling:
                copies.interval.replay(ceiling + 1)
            copies.monitor.compares_replicas = bool(compares)
            flat, source = copies.restore(self.reached, checkpoint_step) or (None, None)
            if flat:
                state = layout.from_flat(flat)
            else:
                state = warm_started(layout, warm_start) if warm_start else layout.initial()
            self.step = self._first_step = flat.step if flat else 0
            if 0 < rescued == self.step == self.reached - 1:
                self.reached = rescued  # The step after it was committed but never finished, so it is no replay.
            self.inputs.restore(self.step, flat.metadata if flat else layout.initial_metadata, trains=not save_only)
            self._loops.on_commit(layout.paths, commit := Commit(state), is_restored=True)
            copies.add(self._as_step(commit, None))
            if not flat:
                copies.make()
            live.begin(commit, possible_everywhere=not no_rescue)
            self.live, self.phases.of_loop = live, "compile"
            self.recorder.on_restore(self.step, source)
            world.emit(events.Restored(step=self.step, source=source))
        if save_only:
            self._stop(checkpoint=True, is_at_once=True)
        return state

    def _as_step(self, commit: Commit, loss: Any) -> Step:
        tracker, is_first = self.inputs.tracker, self.step == self._first_step + 1
        if is_first:
            self._loss_is_in_state = any(leaf is loss for leaf in commit.values if isinstance(leaf, jax.Array))
        # The loss is read one step late. If it is part of the state, it will have been donated by then.
        loss = jnp.copy(loss) if self._loss_is_in_state and loss is not None else loss
        copied = with_numpy_copies(commit, tracker.max_bytes)
        is_whole = copied is not None and tracker.copies_all
        tracked = partial(dict, tracker.committed_states()) if tracker.copies_all else tracker.committed_states
        return Step(self.step, copied or commit, loss, tracked, self.inputs.committed, is_whole, is_first)

    def commit(self, state: Any, loss: Any) -> None:
        copies, commit, number = self.restored(), Commit(state), self.step + 1
        assert self.live is not None
        began = time.thread_time()
        self.live.before_commit(commit)
        self._world.timer.end_step(commit.values)
        # These refuse a wrong step, so they come before anything that could keep it.
        self.recorder.on_commit(number, copies.layout, state, loss, copies.wait)
        copies.monitor.on_commit(commit, first=not self.has_committed)
        self.inputs.on_commit(number)
        self._loops.on_commit(copies.layout.paths, commit)
        self.step = number
        step = self._as_step(commit, loss)
        copies.add(step)
        self.live.add(step)
        overhead, self.live.overhead = time.thread_time() - began + self.live.overhead, 0
        self._copy_or_stop(step, overhead + copies.interval.take_overhead())
        self._world.timer.hold_up(state)

    def _copy_or_stop(self, step: Step, overhead: float) -> None:
        copies, number = self.restored(), step.number
        stop, is_due, is_checkpoint = self._world.should_stop(number), *copies.is_due(number)
        is_idle = is_due or (self._probe is not None and number % _PROBE_EVERY == 0)
        copies.validate(waits=step.is_first or is_idle or stop)
        self._report(step, overhead, devices_are_idle=is_idle and not stop)
        if stop:
            self._stop(checkpoint=is_checkpoint, is_at_once=not self.inputs.owns_loop)
        elif is_checkpoint:
            with self.phases.saving():
                self.inputs.tracker.compare_hosts()
                copies.make(checkpoint=True)
        elif is_due and self.live:
            with self.phases.saving():
                copies.interval.begin_snapshot(number)
                copies.make(hold=self.live.lend_to_snapshot())
        seconds = self.phases.take_seconds()
        blocked = 0 if is_checkpoint else seconds["save"]
        self._step_seconds = seconds["step"]
        if not (stop or step.is_first):
            copies.interval.add_step(number, seconds["step"] + blocked, blocked, is_copying=copies.is_copying)

    def _report(self, step: Step, overhead: float, *, devices_are_idle: bool) -> None:
        world, losses, probe = self._world, self.restored().losses, self._probe
        self.phases.of_loop = "step"
        is_news = world.is_leader and self._step_seconds >= _SLOW_STEP_SECONDS
        facts: dict[str, Any] = {"loss": losses.latest, "replayed": step.number <= self.reached, "overhead": overhead}
        world.emit(events.Committed(step=step.number, is_news=is_news, **facts))
        if step.is_first and self.live:
            self.live.announce()
            self.restored().interval.announce()
        if world.is_leader and (points := losses.new_curve()) is not None:
            world.emit(events.Learned(facts=EpochReport(losses=tuple(points)), can_wait=True))
        # The first steps of an epoch run no probe, so that a recovery does not wait for it to compile.
        if probe and devices_are_idle and step.number - self._first_step > _STEPS_BEFORE_PROBING:
            with world.timer.paused():
                probe.run_if_due()
        is_due = devices_are_idle or step.number % _TIMING_EVERY == 0
        if is_due and (timing := world.timer.timing(probe.seconds if probe else ())):
            world.emit(events.Timed(timing=timing))

    def _stop(self, *, checkpoint: bool, is_at_once: bool) -> None:
        """Saves this step for the next epoch to resume from. Then leaves `main`, now or at the loop's next batch."""
        copies, world = self.restored(), self._world
        with self.phases.saving():
            self.inputs.tracker.compare_hosts()
            copies.make()
            needed = not copies.is_in_memory() or checkpoint
            if world.agree("save", needed, lambda votes: any(votes) or world.should_save()):
                copies.make(checkpoint=True)
            copies.wait()
        if self.live:
            self.live.release(self.step)
        was_stopping, self._stage = self._stage != "training", "stopping"
        if is_at_once or was_stopping:
            self._leave_if_stopped()

    def _leave_if_stopped(self) -> None:
        """A script may catch the exception, which is then raised again at the next opportunity."""
        if self._stage in ("stopping", "paused"):
            self._stage = "paused"
            self._world.pause()

    @contextmanager
    def user_phase(self, name: str, timeout: float | None) -> Iterator[None]:
        """No drain can stop a phase, so a snapshot comes first, unless the phase was brief last time.

        With several hosts the phase may be one host's alone, and the rescue stands in for that snapshot.
        """
        copies, was_in_phase = self.copies, self.inputs.in_phase
        is_long = self._phase_seconds.get(name, math.inf) > _BRIEF_PHASE_SECONDS and not was_in_phase
        if copies and is_long and self.has_committed and copies.last.is_intact and not self._world.has_peers:
            with self.phases.saving(), own_transfers(self.mesh):
                copies.make()
                copies.is_in_memory()
        self._world.collectives += not self._world.has_peers  # A drain may break it off, as if it hung in one.
        began, self.inputs.in_phase = time.monotonic(), True
        try:
            with self.phases.inside("user", name, timeout):
                yield
        finally:
            self.inputs.in_phase, self._phase_seconds[name] = was_in_phase, time.monotonic() - began

    def batches(self, rows: Rows, shape: BatchShape, steps: int) -> Iterator[Any]:
        copies, first = self.restored(), self.step
        with own_transfers(self.mesh):
            self._loops.begin(steps)
        with closing(self.inputs.batches(first, rows, shape, steps)) as batches:
            for step, batch in enumerate(batches, first):
                self.recorder.on_batch(batch, shape.global_batch)
                try:
                    yield (batch, shape.weights(self.mesh)) if shape.pad else batch
                except GeneratorExit:
                    self._loops.note_variables()
                    raise
                self._leave_if_stopped()
                if self.step != step + 1:
                    raise ResliceError(
                        f"run.commit must be called once for each batch, not {self.step - step} times. To skip a batch,"
                        " commit the state as it is. run.batches reads ahead by itself, and needs no queue"
                    )
        # What follows may be slow, and fail. But a script with two loops may have thousands, which get only a snapshot.
        is_first_loop = self._loops.end(steps)
        with self.phases.saving(), own_transfers(self.mesh):
            copies.make(checkpoint=is_first_loop and steps > first)
            if is_first_loop:
                copies.wait()
        if self.live:
            self.live.release(self.step)

    def checkpoint(self, name: str | None) -> None:
        copies = self.restored("run.checkpoint")
        if copies.checkpoints is None:
            self._world.warn("NotCheckpointed", "run.checkpoint saves nothing, because the job has no spec.checkpoint")
            return
        with self.phases.saving(), explaining_donation(self.step, "run.checkpoint"):
            self.inputs.tracker.compare_hosts()
            copies.make(checkpoint=True, name=name)
            copies.wait()

    def finish(self) -> None:
        """Called when `main` has returned. Blocks until the final checkpoint is committed."""
        if self.is_paused:
            self._world.pause()
        self._stage, copies = "finishing", self.copies
        self._world.emit(events.Entered(phase="save"))  # The wait for a host that still exports is no slow step.
        self._world.finish()
        # The store may have failed briefly, or have been emptied meanwhile, so the save is tried twice.
        if copies and (problem := self._save_result(copies) and self._save_result(copies)):
            raise ResliceError(f"training has finished, but its result is not saved: {problem}")
        if copies:  # Each commit has reported the loss of the step before it.
            self._world.emit(events.Learned(facts=EpochReport(loss=copies.losses.latest)))
        self._world.agree("finish", None, len)

    def _save_result(self, copies: Copies) -> str | None:
        """Returns why the checkpoint failed, if it did."""
        try:
            with explaining_donation(self.step, "you leave the loop"):
                copies.make(checkpoint=True)
        except StateDonated:
            if copies.checkpoints:
                raise
        return copies.wait()

    def abort(self, error: BaseException) -> None:
        """Under an operator, another epoch saves the last good step, since other hosts may be stuck in this one."""
        if not (self.copies and self.copies.checkpoints):
            return
        copies, saver = self.copies, self.copies.checkpoints.saver
        if isinstance(error, NeedsRollback):
            saver.drop_unvalidated()
            saver.wait()  # If the save was validated, the rollback may need it.
        elif not self._world.has_operator and self.has_committed and self._stage != "finishing":
            try:
                saver.wait(approve=not saver.is_suspect)
                if not (copies.last.is_intact and copies.is_finite()):
                    raise ResliceError("the next step has taken it over, or it is not finite")
                copies.make(checkpoint=True)
                copies.wait()
            except Exception as problem:  # The script's own error is the one to raise.
                log.error("step %d was not saved after the error: %s", self.step, problem)

    def close(self, error: BaseException | None) -> None:
        if self.live:
            self.live.leave()
        self.inputs.tracker.close()
        if self.copies and self.copies.checkpoints:
            self.copies.checkpoints.close(error, paused=self.is_paused)
