"""Saves checkpoints in the background, so that all ranks agree on the outcome of each.

A save is staged, written, validated by a finite loss, committed and read back. Only then are older ones pruned.
Periodic, final and named checkpoints all go through here, one at a time, so that all ranks write them in one order.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from etils import epath

from reslice._host.control import events
from reslice._host.errors import ResliceError, clipped
from reslice._host.log import log
from reslice._host.settings import Settings
from reslice._host.threads import in_background
from reslice._trainer.checkpoints import arrays, named, pruning, storage
from reslice._trainer.checkpoints.manifest import Manifest
from reslice._trainer.checkpoints.problems import describe, first_problem, problem_of, shows_damage
from reslice._trainer.checkpoints.read_back import read_back
from reslice._trainer.checkpoints.store import Store
from reslice._trainer.checkpoints.terms import Superseded, TakenOver
from reslice._trainer.state.flat import FlatState, Origin
from reslice._trainer.state.inspection import inspect
from reslice._trainer.state.layout import Layout
from reslice._trainer.state.monitor import format_paths
from reslice._trainer.world import World
from reslice.protocol import EpochReport, Transfer

_NAMED_RETRY_DELAYS = (1, 4, 15)


@dataclass(frozen=True)
class PendingSave:
    step: int
    name: str | None
    is_suspect: bool
    """A leaf of the state has recently become NaN or infinite."""
    approved: Future[bool] = field(default_factory=Future)
    """The arrays are written at once, but committed only if the loop approves. Its first decision is final."""

    def decide(self, *, approve: bool) -> None:
        if not self.approved.done():
            self.approved.set_result(approve)


@dataclass(frozen=True)
class _Staging:
    """The leader's answer at the start of a save: where to write, or why there is no such place."""

    path: str | None = None
    problem: str | None = None
    taken_over: str | None = None
    replaces: bool = False
    """The step has a checkpoint already."""


class Saver:
    def __init__(
        self, world: World, store: Store, layout: Layout, settings: Settings, claim: Callable[[str | None], None]
    ) -> None:
        """The leader calls `claim` before each save, with its name."""
        self._world, self._store, self._layout, self._claim = world, store, layout, claim
        self._keep, self._keep_every = settings.checkpoint_keep, settings.checkpoint_keep_every_steps
        self._pending: PendingSave | None = None
        self._writer: Future[str | None] = Future()
        """Gives why the pending save has failed, if it has."""
        self.saved_step: int | None = None
        """A step that need not be saved again, as long as its checkpoint is still in the store."""
        self.origin: Origin | None = None
        self.spikes: Sequence[int] = ()
        """The steps at which the loss spiked. The last checkpoint before each is not pruned."""

    def is_saved(self, step: int) -> bool:
        """All ranks must call this together. It waits for the pending save if that is of the same step."""
        if self._pending and self._pending.step == step:
            self.wait()
        return step == self.saved_step and self._world.agree("saved", None, lambda _: self._is_stored(step))

    def _is_stored(self, step: int) -> bool:
        with suppress(Exception):  # The step is then saved again, which reports what is wrong.
            entry = self._store.entry(step)
            manifest = None if entry.is_abandoned else self._store.read_manifest(entry)
            if manifest and self._store.is_own(entry, manifest):
                # After a `resumeFrom`, it may be the same step of the history that was left.
                return self.origin in (None, manifest.metadata.origin) or self.origin.step == step
        return False

    def save(self, flat: FlatState, name: str | None = None) -> None:
        """All ranks must call this together. It returns when the arrays have been copied off the devices."""
        self.wait()
        save, started = PendingSave(flat.step, name, flat.is_suspect), time.perf_counter()
        _, checksums, differences = inspect(self._layout.arrays, flat.arrays)
        if differences:
            raise ResliceError(
                f"step {flat.step} is not saved, because the replicas of {format_paths(d.path for d in differences)} in"
                " the state differ, and a resume would give every host the same one. Compute it alike on all hosts, or"
                " keep it out of the state"
            )
        staged = self._world.agree("stage", None, lambda _: self._stage(save))
        if staged.taken_over is not None:
            raise TakenOver(staged.taken_over)
        if staged.path is None:
            self._pending, self._writer = save, Future()
            self._writer.set_result(self._report_failure(save, str(staged.problem)))
            return
        manifest = Manifest(step=flat.step, leaves=self._layout.describe(), checksums=checksums, extras=flat.metadata)
        written = self.start_writing(epath.Path(staged.path), self._layout, flat)
        self._world.agree("copied", None, len)
        finish = partial(self._finish, save, staged, manifest, written, started)
        self._pending, self._writer = save, in_background(finish, "checkpoints")

    def start_writing(self, path: Any, layout: Layout, flat: FlatState) -> Callable[[], str | None]:
        """All ranks must call its result together, which waits for their writes and returns the problem, if any."""
        writes: list[Any] = []
        at_start = problem_of(lambda: writes.extend(arrays.start_writing(path, layout, flat)))

        def finish() -> None:
            self._store.require_term()  # On an object store, a newer epoch may be writing this step to the same place.
            arrays.finish_writing(path, layout)

        def written() -> str | None:
            own = first_problem([at_start, *(problem_of(write.result) for write in writes)])
            return self._world.agree("written", own, lambda problems: first_problem(problems) or problem_of(finish))

        return written

    def save_named(self, name: str, flat: FlatState) -> None:
        """Waits for the save, and raises if it fails: unlike a periodic one, no later save makes up for it."""
        for delay in (0, *_NAMED_RETRY_DELAYS):
            time.sleep(delay)
            self.save(flat, name)
            problem, self._pending = self.wait(), None
            if problem is None:
                return
        raise ResliceError(f"run.checkpoint({name!r}): {problem}")

    def _store_of(self, save: PendingSave) -> Store:
        return self._store.named(save.name) if save.name else self._store

    def _stage(self, save: PendingSave) -> _Staging:
        store = self._store_of(save)
        try:
            self._claim(save.name)
            entry = store.entry(save.step)
            # Whoever owns the directory owns its names.
            manifest = None if entry.is_abandoned or save.name else store.read_manifest(entry)
            if manifest and not store.is_own(entry, manifest):
                raise ResliceError(f"{store.path(entry)} is another job's, and is not overwritten")
            return _Staging(path=str(store.stage(save.step)), replaces=entry.is_committed)
        except TakenOver as error:
            return _Staging(taken_over=str(error))
        except Exception as error:
            return _Staging(problem=describe(error))

    def _finish(
        self, save: PendingSave, staged: _Staging, manifest: Manifest, written: Callable[[], str | None], started: float
    ) -> str | None:
        """Runs in the writer thread of every rank."""
        store, staging = self._store_of(save), epath.Path(staged.path)

        def commit(problems: list[str | None]) -> tuple[bool, str | None]:
            approved = not (problem := problems[0]) and save.approved.result()
            problem = problem_of(lambda: store.commit(staging, manifest)) if approved else problem
            if problem or not approved:
                problem_of(lambda: store.unstage(save.step, staging))
            return approved and not problem, problem

        problem = written()
        seconds = time.perf_counter() - started
        if staged.replaces and not problem:  # The commit deletes the old copy.
            problem = read_back(self._world, staging, self._layout, manifest.checksums)
        committed, problem = self._world.agree("approved", problem, commit)
        if committed:
            problem = read_back(self._world, store.path(save.step), self._layout, manifest.checksums)
            # All ranks wait for this, since any of them may read the directory next.
            problem = self._world.agree("pruned", problem, lambda all_: self._prune(save, manifest, all_[0]))
        if committed and not problem:
            self._report_success(save, seconds)
            self.saved_step = self.saved_step if save.name else save.step
            return None
        problem = problem and (storage.why_not_shared(self._world, self._store) or problem)  # A host may be new.
        if problem is None or (save.approved.done() and not save.approved.result()):
            return None
        return self._report_failure(save, problem)

    def _prune(self, save: PendingSave, newest: Manifest, read_problem: str | None) -> str | None:
        """Deletes a checkpoint that reads back wrong. If it cannot be read at all, it stays, and so do older ones."""
        store = self._store_of(save)
        if read_problem and shows_damage(read_problem):
            problem_of(lambda: store.delete(store.path(save.step)))
            return f"it does not read back as it was written ({read_problem})"

        def prune() -> None:
            with suppress(Superseded):  # The newer epoch will prune.
                if save.name:
                    named.replace_others(store, newest)
                else:
                    pruning.prune(store, newest, self._keep, self._keep_every, self.spikes)
                    named.prune_passed(store, save.step)
                self._world.emit(events.Learned(facts=EpochReport(named=named.listing(self._store))))

        if problem := read_problem or problem_of(prune):
            self._world.warn("PruningFailed", f"the old checkpoints in {store.root} were not pruned: {problem}")
        return None

    def _report_success(self, save: PendingSave, seconds: float) -> None:
        """The job cannot resume from a named checkpoint, so the operator must not take it for one."""
        if not save.name:
            gigabytes = self._layout.nbytes / 1e9
            self._world.report_transfer(Transfer(kind="save", step=save.step, gigabytes=gigabytes, seconds=seconds))
        elif self._world.is_leader:
            log.info("saved %s", self._store_of(save).path(save.step))

    def _report_failure(self, save: PendingSave, problem: str) -> str:
        message = clipped(f"cannot save step {save.step} to {self._store_of(save).root}: {problem}")
        if self._world.is_leader and self._is_superseded():
            log.info("epoch %d did not save step %d, since a newer one has begun", self._store.term.epoch, save.step)
        elif self._world.is_leader:
            log.error("%s", message)
            if not save.name:
                self._world.emit(events.Learned(facts=EpochReport(save_error=message)))
        return message

    def _is_superseded(self) -> bool:
        """A Pathways head's save may outlive its epoch. It then fails, although nothing is wrong with the store."""
        try:
            self._store.holds_term()
        except Exception as error:
            return type(error) is Superseded
        return False

    def validate_up_to(self, step: int) -> None:
        """A finite loss has been computed from this step's state, so a save of it or an earlier one may commit."""
        if self._pending and self._pending.step <= step:
            self._pending.decide(approve=True)

    @property
    def is_suspect(self) -> bool:
        return self._pending is not None and self._pending.is_suspect

    def wait(self, *, approve: bool = True) -> str | None:
        """Waits for the pending save, which no later loss can then validate. Returns why it failed, if it did."""
        if self._pending is None:
            return None
        self._pending.decide(approve=approve)
        return self._writer.result()

    def drop_unvalidated(self) -> None:
        if self._pending:
            self._pending.decide(approve=False)
