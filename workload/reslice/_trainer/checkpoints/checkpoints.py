"""Claims the checkpoint directory for one epoch, resumes from it and saves to it."""

import os
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
from etils import epath

from reslice._host.control import events
from reslice._host.errors import NeedsNewEpoch, NeedsRollback, ResliceError
from reslice._host.log import log
from reslice._host.settings import ResumeFrom, Settings
from reslice._host.threads import in_background
from reslice._trainer.checkpoints import arrays, files, origin, storage
from reslice._trainer.checkpoints.lease import Lease
from reslice._trainer.checkpoints.loading import Loader
from reslice._trainer.checkpoints.problems import first_problem, problem_of
from reslice._trainer.checkpoints.read_back import read_back
from reslice._trainer.checkpoints.saving import Saver
from reslice._trainer.checkpoints.schedule import Schedule
from reslice._trainer.checkpoints.store import Store
from reslice._trainer.checkpoints.terms import Superseded, TakenOver, Term
from reslice._trainer.state.flat import FlatState
from reslice._trainer.state.inspection import inspect
from reslice._trainer.state.layout import Layout
from reslice._trainer.world import RestoreFilter, World

_POLL_SECONDS = 2.0
_RELEASE_SECONDS = 10


def _term(settings: Settings, epoch: int) -> Term:
    if settings.job_created is not None:
        return Term(settings.job_created, settings.job_uid, epoch)
    now = time.time_ns()  # With no operator, each run is a job of its own.
    return Term(now // 10**9, f"local-{now}-{os.getpid()}", epoch)


def _is_recoverable(world: World, error: BaseException) -> bool:
    return isinstance(error, NeedsRollback | NeedsNewEpoch) or world.is_peer_failure(error)


class Checkpoints:
    def __init__(self, world: World, settings: Settings, layout: Layout) -> None:
        self._world, self._layout = world, layout
        self._store = Store(settings.checkpoint_directory or "", _term(settings, world.directive.epoch))
        self._request, self._claimed = settings.checkpoint_resume_from, False
        self._lease = Lease(self._store, settings, world.directive.job)
        self._loader = Loader(world, self._store, layout)
        self.saver = Saver(world, self._store, layout, settings, self._prepare_to_save)
        self.schedule = Schedule(world, settings)
        self.lineage = [self._store.term.job]
        is_new = not world.directive.history.reached or world.directive.history.moved_from is not None
        self._is_new: bool = world.agree("new to the directory", is_new, lambda votes: bool(votes[0]))
        if self._is_new:
            if problem := world.agree("volume", None, lambda _: storage.why_temporary(settings)):
                raise ResliceError(problem)
            self._wait_for_directory()
        # A job that has trained does not wait for the store, so that it can recover while the store is down.
        is_due = world.is_leader and not self._is_new
        self._first_claim = in_background(lambda: problem_of(self._take_over) if is_due else None)

    @property
    def root(self) -> Any:
        return self._store.root

    def _wait_for_directory(self) -> None:
        has_waited = False
        while holder := self._loader.on_leader(f"see which job uses {self.root}", self._try_to_take_over):
            if not has_waited:
                self._world.warn("CheckpointDirectoryInUse", f"{holder}. This job waits until that one has ended")
                self._world.emit(events.Entered(phase="user", name="waiting for the checkpoint directory"))
            has_waited = True
            time.sleep(random.SystemRandom().uniform(0, _POLL_SECONDS))  # Or two that wait could collide every time.
        if has_waited:
            self._world.emit(events.Entered(phase="restore"))

    def _try_to_take_over(self) -> str | None:
        """Returns who has the directory. Any other obstacle is reported at the directory's next use."""
        if self._request:
            origin.require_apart(self._request, self._store)
        if holder := self._lease.holder():
            self._require_same_model()
            return holder
        try:
            self._take_over()
        except TakenOver as error:  # Another job came at the same moment.
            return str(error)
        except Exception:
            return self._lease.holder()
        return None

    def _require_same_model(self) -> None:
        for entry in [entry for entry in self._store.entries() if entry.is_committed and not entry.is_abandoned][:1]:
            manifest = self._store.read_manifest(entry)
            if manifest and not self._may_change_model(self._store.is_own(entry, manifest)):
                manifest.require_model(self._store.path(entry), self._layout)

    def _take_over(self) -> None:
        """Checks the model first, so that a job with the wrong directory does not lock out the directory's owner."""
        self._require_same_model()
        if notice := self._lease.acquire(outbid=self._is_new and not self._claimed):
            self._world.warn("CheckpointDirectoryTakenOver", notice)
        self._claimed = True

    def close(self, error: BaseException | None, *, paused: bool) -> None:
        """Every rank calls this last, however `main` was left. Unless the job goes on, the directory is released."""
        self.schedule.close()
        self.saver.drop_unvalidated()
        world = self._world

        def release() -> None:
            self._lease.stop_renewing()
            if paused:
                if world.is_leader and world.should_save():
                    self._lease.release("stopped")
            elif error is None:
                if world.is_leader:
                    self._lease.release("ended")
            elif not self._lease.has_epochs or not _is_recoverable(world, error):
                self._lease.release("ended")  # On any rank, since the leader sees only that a peer has gone.

        with suppress(Exception):  # The lease then lapses.
            in_background(release).result(_RELEASE_SECONDS)

    def _may_change_model(self, is_own: bool) -> bool:
        if self._request is None:
            return False
        return is_own or Store(self._request.directory or str(self.root), self._store.term).root == self.root

    def _prepare_to_save(self, name: str | None) -> None:
        if not name:
            self.schedule.restart_clock()
        self._claim()
        if self._request and self.saver.origin and not name:
            origin.set_aside_later(self._request, self._store, self.saver.origin)

    def _claim(self) -> None:
        """Claims the directory again if the store was unreachable when the epoch began, or has been emptied since."""
        self._first_claim.result()
        if not self._claimed or not self._store.holds_term():
            if self._claimed:
                self._world.warn(
                    "CheckpointUnavailable", f"{self.root} has been emptied; new checkpoints are saved there"
                )
            self._take_over()

    def _require_ownership(self) -> None:
        """Raises on the leader if another writer has taken over. Other errors are reported at the next use."""
        self._first_claim.result()
        try:
            self._store.holds_term()
        except TakenOver:
            if self._claimed or not self._is_new:
                raise
        except Superseded:  # If this epoch is simply over, the operator ignores its error.
            raise ResliceError(
                f"a later epoch of this same job has written to {self.root}, so the job's status is an old copy, and"
                " nothing could be saved. Start it as a new job"
            ) from None
        except Exception:
            return

    def _require_shared(self) -> None:
        if problem := storage.why_not_shared(self._world, self._store):
            raise ResliceError(problem)

    def load(self, allowed: RestoreFilter, *, newer_than: int | None, has_trained: bool) -> FlatState | None:
        if self._world.is_leader:
            self._require_ownership()  # After the claim, no older epoch changes the directory.
        self._require_shared()
        request, flat = self._request, None
        name = request.name if request else None
        for store in self._stores_to_resume_from():
            loader = self._loader if store is self._store else Loader(self._world, store, self._layout)
            if flat := loader.load(allowed, newer_than=newer_than, own_only=has_trained, request=name):
                break
        if flat or newer_than is None:  # Otherwise a snapshot is restored, which no checkpoint holds.
            self.schedule.restart_clock()
        if flat is None and request and newer_than is None:
            return self._load_origin(request, allowed)
        if flat and request and not has_trained and self._world.is_leader:
            log.info("resumeFrom has been carried out before, so the run goes on from its newest checkpoint")
        if flat and flat.metadata.lineage[-1:] != self.lineage[-1:] and not has_trained:
            self._loader.on_leader(f"adopt {self._store.path(flat.step)}", partial(self._adopt, flat))
        return flat

    def _stores_to_resume_from(self) -> list[Store]:
        """After an edit of the directory, the newest checkpoint is in the old one until the next is saved."""
        stores, request, moved_from = [self._store], self._request, self._world.directive.history.moved_from
        if not (request or moved_from):
            return stores
        stores += [Store(moved_from, self._store.term)] if moved_from else []

        def newest_first() -> list[int]:
            usable = [n for n, store in enumerate(stores) if not request or origin.is_carried_out(request, store)]
            return sorted(usable, key=lambda n: -stores[n].newest_step())

        return [stores[n] for n in self._loader.on_leader("list the checkpoints", newest_first)]

    def _load_origin(self, request: ResumeFrom, allowed: RestoreFilter) -> FlatState | None:
        if flat := origin.load(request, self._world, self._store, self._layout, allowed):
            self.require_writable()
            self._loader.on_leader(f"adopt {self.root}", partial(origin.adopt_relatives, self._store, flat))
        return flat

    def _adopt(self, flat: FlatState) -> None:
        """Marks the checkpoints that a new job resumes from, and damaged ones, as its own to prune or replace."""
        self._claim()
        for entry in self._store.entries():
            writer = manifest.metadata.lineage[-1:] if (manifest := self._store.read_manifest(entry)) else []
            if writer and (writer[0] in flat.metadata.lineage or entry.step in self._loader.damaged):
                self._store.adopt(entry.step)

    def resume_from(self, flat: FlatState) -> None:
        job = self._store.term.job
        self.lineage = [other for other in flat.metadata.lineage if other != job] + [job]
        self.saver.saved_step = None if flat.step in self._loader.damaged else flat.step
        self.saver.origin = flat.metadata.origin if self._request else None
        if self._world.directive.rollback.ceiling is not None:
            what = f"set aside the checkpoints after step {flat.step} in {self.root}"
            self._loader.on_leader(what, lambda: self._abandon_after(flat.step))

    def _abandon_after(self, step: int) -> None:
        self._claim()
        self._store.abandon_after(step)

    def require_writable(self) -> None:
        """On a first start, a store that cannot be written is an error now rather than at the end."""
        if "[" in str(self.root):
            raise ResliceError(f"Orbax reads a [ in a path as a pattern, so it cannot checkpoint in {self.root}")
        if problem := self._world.agree("claim", None, lambda _: problem_of(self._claim)):
            raise ResliceError(f"cannot write checkpoints to {self.root}: {problem}")
        self._require_shared()

    def round_trip(self, layout: Layout, sample: Sequence[jax.Array]) -> Sequence[jax.Array] | str:
        """All ranks must call this together. Writes the arrays as a save would, and returns them, or the problem."""
        agree, paths, loaded = self._world.agree, list[str](), list[jax.Array]()

        def stage(_: object) -> list[Any]:
            return [problem_of(lambda: paths.append(str(self._store.scratch()))), *paths]

        def read() -> None:
            files.refresh(self._store.root)
            loaded.extend(arrays.read(path, layout, layout.initial_metadata))

        problem: str | None
        problem, *staged = agree("scratch", None, stage)
        if staged:
            path, checksums = epath.Path(staged[0]), inspect(layout.arrays, sample).checksums
            problem = self.saver.start_writing(path, layout, FlatState(0, sample, layout.initial_metadata))()
            problem = problem or agree("scratch read", problem_of(read), first_problem)
            problem = problem or read_back(self._world, path, layout, checksums)
            if self._world.is_leader:
                with suppress(Exception):  # The next epoch's claim deletes it too.
                    self._store.delete(path)
        if problem and self._world.is_leader:
            self._require_ownership()
        return problem or loaded
