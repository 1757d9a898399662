"""Finds and loads the checkpoint to resume from. All ranks agree on whether each one is usable.

Only proven damage makes a run rewind. A store that is unreachable, or denies a read, may hold a good checkpoint.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax

from reslice._host.errors import ResliceError
from reslice._trainer.capacity import require_size_of_copy
from reslice._trainer.checkpoints import arrays, files
from reslice._trainer.checkpoints.entry import MANIFEST, Entry
from reslice._trainer.checkpoints.manifest import DAMAGED, Manifest
from reslice._trainer.checkpoints.partial import completed, matching
from reslice._trainer.checkpoints.problems import WrongChecksum, describe, first_problem, problem_of, shows_damage
from reslice._trainer.checkpoints.read_back import open_arrays
from reslice._trainer.checkpoints.store import Store
from reslice._trainer.state.flat import FlatState, is_suspect
from reslice._trainer.state.inspection import inspect
from reslice._trainer.state.layout import Layout
from reslice._trainer.world import RestoreFilter, World

T = TypeVar("T")
_RETRY_DELAYS = (1, 4, 15, 40, 60)
_NONE_READABLE = (
    "No checkpoint can be read. Move them to start from scratch. If Reslice did not write them, give the job a new"
    " directory, and go on from them with resumeFrom.directory if they are Orbax's, or else with warm_start."
)


class _Unavailable(Exception):
    """The store did not answer, which says nothing about the checkpoint."""


class _Damaged(Exception):
    """The store answered with wrong data."""


class Loader:
    def __init__(self, world: World, store: Store, layout: Layout) -> None:
        self._world, self._store, self._layout = world, store, layout
        self.damaged: set[int] = set()

    def load(
        self, allowed: RestoreFilter, *, newer_than: int | None, own_only: bool, request: str | None = None
    ) -> FlatState | None:
        """Raises if there are checkpoints but none is usable, and there is no snapshot to resume from instead.

        With a `request`, only the checkpoints that descend from that `resumeFrom` count.
        """
        candidates = self.on_leader(f"list the checkpoints in {self._store.root}", self._store.entries)
        problems = []
        for entry in (entry for entry in candidates if not entry.is_half_written):
            step, path = entry.step, self._store.path(entry)
            if (newer_than is not None and step <= newer_than) or not allowed.allows(step, suspect=False):
                continue
            if entry.is_abandoned:
                problems.append(f"checkpoint {path} was abandoned by a rollback or a resumeFrom")
                continue
            try:
                found = self._read(path, partial(self._read_manifest, entry))
                if request and not found.metadata.descends_from(request):
                    return None
                if own_only and not self._store.is_own(entry, found):
                    problems.append(f"checkpoint {path} is another job's ({found.metadata.lineage[-1]})")
                    self._world.warn("CheckpointForeign", f"{problems[-1]}, so this job does not resume from it")
                    continue
                require_size_of_copy(self._world.directive, self._layout, found.odd_leaf(self._layout))
                found.require_model(path, self._layout)
                if allowed.allows(step, is_suspect(step, found.metadata)):
                    return self._read(path, partial(self._read_arrays, path, found, self._layout))
            except _Damaged as damage:
                self.damaged.add(step)
                problems.append(f"checkpoint {path} is damaged: {damage}")
                self._world.warn("CheckpointDamaged", f"{problems[-1]}; falling back to the one before")
        if newer_than is not None or allowed.skip_suspect:
            return None
        foreign = self.on_leader(f"list {self._store.root}", lambda: list(map(str, self._store.foreign()))[-3:])
        if problems := problems + [f"{path} has no {MANIFEST}" for path in foreign]:
            raise ResliceError("\n".join([*problems, _NONE_READABLE]))
        return None

    def load_exactly(self, entry: Entry, *, in_part: bool) -> FlatState:
        path, layout = self._store.path(entry), self._layout
        try:
            manifest = self._read(path, partial(self._read_manifest, entry))
            if in_part and manifest.leaves != layout.describe():
                layout = matching(layout, manifest, path)
            else:
                manifest.require_model(path, layout)
            flat = self._read(path, partial(self._read_arrays, path, manifest, layout))
        except _Damaged as damage:
            raise ResliceError(f"checkpoint {path} is damaged: {damage}") from None
        return flat if layout is self._layout else completed(self._world, self._layout, layout, flat, manifest.leaves)

    def on_leader(self, what: str, work: Callable[[], T]) -> T:
        """All ranks must call this together. The leader does the work, with retries."""

        def attempt() -> T:
            try:
                return work()
            except ResliceError:
                raise
            except Exception as error:
                raise _Unavailable(describe(error)) from None

        return self._world.agree("checkpoints", None, lambda _: self._with_retries(what, attempt))

    def on_all(self, what: str, work: Callable[[], T]) -> T:
        """All ranks must call this together. Each does the work, and all try again if one has failed."""

        def attempt() -> T:
            results: list[T] = []
            problem = self._world.agree("on all", problem_of(lambda: results.append(work())), first_problem)
            if problem:
                raise ResliceError(f"cannot {what}: {problem}") if shows_damage(problem) else _Unavailable(problem)
            return results[0]

        return self._with_retries(what, attempt)

    def _with_retries(self, what: str, attempt: Callable[[], T]) -> T:
        for delay in (0, *_RETRY_DELAYS):
            time.sleep(delay)
            try:
                return attempt()
            except _Unavailable as error:
                problem = str(error)
            self._world.warn("CheckpointUnavailable", f"cannot {what} at the moment: {problem}")
        raise ResliceError(f"cannot {what}, and nothing shows it to be damaged, so the job does not rewind: {problem}")

    def _read(self, path: Any, read: Callable[[], T]) -> T:
        """Data can be corrupted in transit, so damage only counts if a second read finds it too."""
        try:
            return self._with_retries(f"read {path}", read)
        except _Damaged:
            return self._with_retries(f"read {path}", read)

    def _read_manifest(self, entry: Entry) -> Manifest:
        if not entry.is_committed:
            raise _Damaged(f"it has no {MANIFEST}")
        files.refresh(self._store.root)
        manifest = None
        try:
            manifest = self._store.read_manifest(entry)
            own = None if manifest else DAMAGED
        except ResliceError:
            raise
        except Exception as error:
            own = describe(error)
        problem = self._world.agree("manifest", own, first_problem)
        if problem or not manifest:
            raise _Damaged(problem) if problem == DAMAGED else _Unavailable(problem)
        return manifest

    def _read_arrays(self, path: Any, manifest: Manifest, layout: Layout) -> FlatState:
        loaded, gathers = list[jax.Array](), list[Callable[[], list[jax.Array]]]()

        def read() -> None:
            if layout is not self._layout:
                loaded.extend(arrays.read_some(path, layout))
            elif self._world.read_in_parts and not arrays.is_empty(layout):
                stored = open_arrays(path, layout, ocdbt="manifest.ocdbt" in files.names(path / "state"))
                gathers.append(self._world.read_in_parts(layout, stored))
            else:
                loaded.extend(arrays.read(path, layout, manifest.metadata))

        files.refresh(self._store.root)
        own = problem_of(read)
        problem, proven = self._world.agree("read", own, lambda problems: self._classify(path, first_problem(problems)))
        if problem:
            raise _Damaged(problem) if proven else _Unavailable(problem)
        loaded = gathers.pop()() if gathers else loaded  # A collective, so only once every host has its part.
        _, checksums, differences = inspect(layout.arrays, loaded)
        if differences:
            raise _Unavailable(f"the devices have read different copies of {differences[0].path}")
        try:
            return manifest.flat_state(layout, loaded, checksums)
        except WrongChecksum as error:
            raise _Damaged(error) from None

    def _classify(self, path: Any, problem: str | None) -> tuple[str | None, bool]:
        """Returns the problem, and whether it proves damage.

        Orbax reports a file as missing when access is denied, so only a directory listing proves that it is.
        """
        if problem is None or shows_damage(problem):
            return problem, True
        names: set[str] = set()
        listed = problem_of(lambda: names.update(files.names(path / "state"))) is None
        return problem, listed and arrays.METADATA not in names
