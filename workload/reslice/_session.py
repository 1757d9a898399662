"""One epoch of a training loop: when its state is saved, how it drains for a resize, and how it ends."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from reslice._control import events
from reslice._data.experiment import ExperimentWatch
from reslice._data.loops import LoopEnd
from reslice._data.tracking import Tracker
from reslice._errors import NonFiniteLoss, ResliceError
from reslice._recovery.losses import Losses
from reslice._recovery.state_manager import Captured, StateManager
from reslice._runtimes.base import World
from reslice._script import Script
from reslice._state.layout import Layout
from reslice._state.monitor import listed

_STEPPING = events.Entered(phase="step")
_SAVING = events.Entered(phase="save")
_COMPILING = events.Entered(phase="compile")


class Session:
    def __init__(self, script: Script, world: World, mesh: Mesh) -> None:
        self._script, self._world, self._mesh = script, world, mesh
        self.step = self.reached = self._first_step = 0
        self.tracker = Tracker(world, script.first_states)
        self.experiment = ExperimentWatch(world, script.seed)
        self.paused = self._stopped = self._finishing = self._loss_is_in_state = False
        self._state: Any = None
        self._loop_end: LoopEnd | None = None
        """Stands in for `_state` from the end of a `run.batches` loop until the next commit."""
        self._loops = 0
        self._state_manager: StateManager | None = None
        self._losses = Losses()
        self._phases = [events.Entered(phase="start")]

    @property
    def phase(self) -> str:
        return self._phases[-1].phase

    @contextmanager
    def in_phase(self, phase: events.Entered) -> Iterator[None]:
        self._phases.append(phase)
        self._world.emit(phase)
        try:
            yield
        finally:
            self._phases.pop()
            self._world.emit(self._phases[-1])

    @contextmanager
    def compiling(self) -> Iterator[None]:
        with self.in_phase(_COMPILING):
            yield
            if self._state_manager:
                self._phases[0] = _STEPPING

    def restored(self, caller: str = "run.commit") -> StateManager:
        if self._state_manager is None:
            raise ResliceError(f"call run.restore before {caller}: it is what finds the step to go on from")
        return self._state_manager

    def restore(self, init: Callable[[], Any], specs: Any) -> Any:
        if self._state_manager:
            raise ResliceError("run.restore was called twice; put all of the state in one pytree")
        world = self._world
        with self.in_phase(events.Entered(phase="restore")):
            layout = Layout(init, specs, self._mesh)
            keeper = self._state_manager = StateManager(world, self._script.settings, layout)
            orders = world.directive.reached, world.directive.checkpoint_step, world.directive.save
            self.reached, saved, save_only = world.agree("orders", orders, _highest_of_each)
            flat, source = keeper.recover(self.reached, saved) or (None, None)
            metadata = flat.metadata if flat else layout.initial_metadata
            self._state, self._losses = layout.thaw(flat) if flat else layout.initial(), Losses(metadata.losses)
            self.step = self._first_step = flat.step if flat else 0
            if self.step:
                self.experiment.resume(self.step, metadata.experiment, same_job=self.reached > 0)
            # Several hosts compared their streams when they first tracked them, which shows up an unseeded shuffle.
            recheck = source == "checkpoint" or jax.process_count() == 1
            self.tracker.restore(self.step, metadata.tracked, metadata.experiment.streams, recheck=recheck)
            self._save(checkpoint=False)
            world.emit(events.Restored(step=self.step, source=source))
            self._phases[0] = _COMPILING  # With plain jax.jit, that is what the first step mostly is.
        if save_only:
            self._save_before_resize(checkpoint=True)
            self._pause()
        return self._state

    def commit(self, state: Any, loss: Any) -> None:
        keeper, world = self.restored(), self._world
        self.step, self._state, self._loop_end = self.step + 1, state, None
        step, points = self.step, self._losses.points
        first, due, stop = step == self._first_step + 1, keeper.is_due(step), world.should_stop(step)
        if first:
            leaves = keeper.layout.flatten(state)
            keeper.monitor.see_first_commit(leaves)
            self._loss_is_in_state = any(leaf is loss for leaf in leaves.values if isinstance(leaf, jax.Array))
        self.tracker.see_commit()
        # It is read a step late, by when the state has been donated.
        self._losses.add(step, jnp.copy(loss) if self._loss_is_in_state and loss is not None else loss)
        if first or due or stop:
            self._losses.check()
            jax.block_until_ready(state)
        if keeper.checkpoints:
            keeper.checkpoints.saver.vouch_for(step - 1 if due or loss is None else step - 2)
        self._phases[0] = _STEPPING
        world.emit(events.Committed(step=step, loss=self._losses.latest, replayed=step <= self.reached))
        if world.is_leader and (first or self._losses.points is not points):
            world.emit(events.LossCurve(points=tuple(self._losses.points)))
        if stop:
            # Inside run.batches, the rest of the loop's body runs first: it may log, evaluate or break.
            at_once = self._stopped or not world.in_batch
            self._save_before_resize(checkpoint=keeper.is_checkpoint_due(step))
            if at_once:
                self._pause()
        elif due:
            with self.in_phase(_SAVING):
                if checkpoint := keeper.is_checkpoint_due(step):
                    self.tracker.compare()
                self._save(checkpoint=checkpoint)

    def begin_loop(self, steps: int) -> None:
        if self._loop_end is None:
            return
        self._loop_end.require_progress(steps)
        if changes := self._loop_end.changes(self.restored().layout.paths, self.tracker.states()):
            self._world.warn(
                "ChangedBetweenLoops",
                f"the script changes {listed(changes)} between two run.batches loops. A resume enters main again, and"
                " so skips or repeats that. Change it inside the loop, before the step: if run.step == ...",
            )

    def end_batch(self) -> None:
        if self._stopped:
            self._pause()

    def end_loop(self, steps: int, *, trained: bool) -> None:
        """Saves, so that a failure during whatever follows the loop replays none of it."""
        self._losses.check()
        keeper = self.restored()
        leaves = self._loop_end.leaves if self._loop_end else keeper.layout.flatten(self._state)
        self._state, self._loops = None, self._loops + 1
        self._loop_end = LoopEnd.at(steps, leaves, self.tracker.states())
        with self.in_phase(_SAVING):
            # A script with a second loop may have thousands. They end in a snapshot, and `abandon` makes up for that.
            self._save(checkpoint=trained and self._loops == 1)
            if self._loops == 1:
                keeper.settle()

    def _save(self, *, checkpoint: bool) -> None:
        self.restored().keep(self.step, self._capture, checkpoint=checkpoint)

    def _capture(self) -> Captured:
        end, streams = self._loop_end, dict(self.tracker.first_items)
        return end.leaves if end else self.restored().layout.flatten(self._state), {
            "tracked": end.tracked if end else self.tracker.states(),
            "losses": self._losses.points,
            "experiment": self.experiment.current.model_copy(update={"streams": streams}),
        }

    def _save_before_resize(self, *, checkpoint: bool) -> None:
        """Makes this step the one that the next epoch goes on from."""
        keeper, world = self.restored(), self._world
        with self.in_phase(_SAVING):
            self.tracker.compare()
            self._save(checkpoint=False)
            needed = keeper.has_snapshot_failed() or checkpoint or bool(keeper.layout.spanning)
            if world.agree("save", needed, lambda votes: any(votes) or world.should_save()):
                self._save(checkpoint=True)
            keeper.settle()
        self._stopped = True

    def _pause(self) -> NoReturn:
        self.paused = True
        self._world.pause()

    def finish(self) -> None:
        """`main` has returned. So does this, once the final checkpoint is committed."""
        if self.paused:  # The script caught what should have left `main`.
            self._pause()
        self._finishing = True
        self._losses.check()
        if (keeper := self._state_manager) and keeper.checkpoints and self._has_unsaved_loop:
            keeper.checkpoints.saver.announce_end()  # To a rank that has failed, and will join in the save.
        self._world.finish(self.step)
        self._world.emit(_SAVING)
        if keeper and keeper.checkpoints:
            # The store may have failed for a moment, or have been emptied meanwhile, so it gets a second try.
            if problem := self._save_result() and self._save_result():
                raise ResliceError(f"training has finished, but its result is not saved: {problem}")
        elif keeper:
            self._save_result()
        self._world.agree("finish", None, len)

    @property
    def _has_unsaved_loop(self) -> bool:
        return self._loop_end is not None and self._loops > 1

    def _save_result(self) -> str | None:
        keeper = self.restored()
        try:
            self._save(checkpoint=True)
        except RuntimeError as error:
            if "deleted" not in str(error):
                raise
            if keeper.checkpoints:
                raise ResliceError(
                    f"the state of step {self.step} cannot be saved: it was donated to a step that was never"
                    " committed. Call run.commit before you leave the loop, or leave it before the step"
                ) from None
        return keeper.settle()

    def abandon(self, error: BaseException) -> None:
        """Decides the fate of the checkpoint in flight. After the loss of a member, waiting for it could hang."""
        if self._state_manager is None or self._state_manager.checkpoints is None:
            return
        saver = self._state_manager.checkpoints.saver
        if isinstance(error, NonFiniteLoss):
            saver.abandon()
            saver.wait()  # If it was vouched for, the rollback may need it.
            return
        if isinstance(error, Exception) and not self.paused and not self._world.is_peer_failure(error):
            if self._has_unsaved_loop and not self._finishing:
                with suppress(Exception):  # The script's own error is the one to report.
                    saver.announce_end().result(saver.SALVAGE_SECONDS)
                    self._world.finish(self.step)
                    self._save_result()
            saver.salvage()
        saver.abandon()


def _highest_of_each(rows: list[Any]) -> list[Any]:
    return [max(column) for column in zip(*rows, strict=True)]
