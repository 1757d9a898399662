"""Saves checkpoints in the background, so that every rank reaches the same verdict on each.

A save is staged, written, vouched for by a finite loss, committed and read back. Only then are older ones pruned.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from etils import epath

from reslice._control import events
from reslice._errors import ResliceError, clipped
from reslice._log import log
from reslice._recovery.checkpoints import arrays
from reslice._recovery.checkpoints.manifest import Manifest
from reslice._recovery.checkpoints.problems import first, in_background, problem_of, shows_damage
from reslice._recovery.checkpoints.read_back import read_back
from reslice._recovery.checkpoints.store import Store, Superseded, TakenOver
from reslice._runtimes.base import World
from reslice._state import inspection
from reslice._state.encoding import digest_of_json
from reslice._state.flat import FlatState
from reslice._state.layout import Layout
from reslice._state.monitor import listed
from reslice.protocol import Transfer


@dataclass
class _Save:
    step: int
    suspect: bool
    result: Future[str | None] = field(default_factory=Future)
    """Why it failed, if it did."""
    vouched: Future[bool] = field(default_factory=Future)
    """Whether it is to be committed. The first answer stands."""

    def decide(self, *, commit: bool) -> None:
        if not self.vouched.done():
            self.vouched.set_result(commit)


class Saver:
    SALVAGE_SECONDS = 60
    """How long a script that has failed waits for a checkpoint, or for the other ranks."""

    def __init__(self, world: World, store: Store, layout: Layout, keep: int, claim: Callable[[], None]) -> None:
        """The leader calls `claim` before each save."""
        self._world, self._store, self._layout, self._keep, self._claim = world, store, layout, keep, claim
        self._save: _Save | None = None
        self.whole_step: int | None = None
        """A step that need not be saved again, as long as its checkpoint is there."""
        self.known_to_differ: set[str] = set()

    def is_saved(self, step: int) -> bool:
        """For all ranks to call together. Waits for the save in flight, if it is of this step."""
        if self._save and self._save.step == step:
            self.wait()
        return step == self.whole_step and self._world.agree("saved", None, lambda _: self._is_stored(step))

    def _is_stored(self, step: int) -> bool:
        with suppress(Exception):  # Then saving it again will say what is wrong.
            entry = self._store.entry(step)
            manifest = None if entry.is_abandoned else self._store.whole_manifest(entry)
            return manifest is not None and self._store.is_own(entry, manifest)
        return False

    def save(self, flat: FlatState) -> None:
        """Returns, on all ranks together, when the arrays have left the devices."""
        self.wait()
        step, started = flat.step, time.perf_counter()
        values = {path: digest_of_json(value) for path, value in flat.metadata.values.items()}
        verdict = self._world.agree("stage", values, lambda all_: self._stage(step, all_))
        if "taken_over" in verdict:
            raise TakenOver(verdict["taken_over"])
        save = _Save(step, flat.is_suspect)
        if "path" not in verdict:
            save.result.set_result(self._report(step, verdict["problem"]))
            self._save = save
            return
        staging, writes = epath.Path(verdict["path"]), list[Any]()
        unified = inspection.unify(self._layout.arrays, flat.arrays)
        manifest = Manifest(
            step=step,
            leaves=self._layout.describe(),
            checksums=unified.checksums,
            extras=flat.metadata,
            differing=unified.differing + verdict["differing"],
        )
        self._warn_of_differences(manifest.differing)
        whole = replace(flat, arrays=unified.arrays)
        problem = problem_of(lambda: writes.extend(arrays.start_writing(staging, self._layout, whole)))
        self._world.agree("copied", None, len)
        save.result = in_background(lambda: self._finish(save, staging, manifest, problem, writes, started))
        self._save = save

    def _stage(self, step: int, values: list[dict[str, str]]) -> dict[str, Any]:
        """Where to write, or why not, and which Python values differ from host to host."""
        verdict: dict[str, Any] = {"differing": _differing(values)}

        def stage() -> None:
            try:
                self._claim()
            except TakenOver as error:
                verdict["taken_over"] = str(error)
                return
            entry = self._store.entry(step)
            manifest = None if entry.is_abandoned else self._store.whole_manifest(entry)
            if manifest and not self._store.is_own(entry, manifest):
                raise ResliceError(f"{self._store.path(step)} is another job's, and is not overwritten")
            verdict["path"] = str(self._store.stage(step))

        return {"problem": problem_of(stage)} | verdict

    def _warn_of_differences(self, differing: list[str]) -> None:
        if new := [path for path in differing if path not in self.known_to_differ]:
            self.known_to_differ.update(new)
            self._world.warn(
                "ReplicasDiffer",
                f"the replicas of {listed(new)} in the state differ. That is harmless for something like a timestamp,"
                " but in a weight it means that a host computes wrongly. Checkpoints hold one replica, and the last"
                " one whose replicas agreed is never pruned",
            )

    def _finish(
        self, save: _Save, staging: Any, manifest: Manifest, problem: str | None, writes: Sequence[Any], started: float
    ) -> str | None:
        seconds = 0.0

        def commit(problems: list[str | None]) -> tuple[bool, str | None]:
            nonlocal seconds
            problem = first(problems) or problem_of(lambda: self._finish_writing(staging))
            seconds = time.perf_counter() - started
            wanted = not problem and save.vouched.result()
            problem = problem_of(lambda: self._store.commit(staging, manifest)) if wanted else problem
            if problem or not wanted:
                problem_of(lambda: self._store.delete(staging))
            return wanted and not problem, problem

        own = first([problem, *(problem_of(write.result) for write in writes)])
        committed, problem = self._world.agree("written", own, commit)
        if committed:
            problem = self._confirm(manifest)
        if committed and not problem:
            self.whole_step, gigabytes = save.step, self._layout.nbytes / 1e9
            self._world.report_transfer(Transfer(kind="save", step=save.step, gigabytes=gigabytes, seconds=seconds))
        dropped = save.vouched.done() and not save.vouched.result()
        return None if dropped else self._report(save.step, problem)

    def _finish_writing(self, staging: Any) -> None:
        self._store.require_term()  # On an object store, a newer epoch may be writing this step to the same place.
        arrays.finish_writing(staging, self._layout)

    def _confirm(self, manifest: Manifest) -> str | None:
        """Withdraws a checkpoint that reads back wrong. One that cannot be read just now stands, and replaces none."""
        path = self._store.path(manifest.step)
        problem = read_back(self._world, path, self._layout, manifest.checksums)
        if problem and shows_damage(problem):
            if self._world.is_leader:
                problem_of(lambda: self._store.delete(path))
            return f"it does not read back as it was written ({problem})"

        def prune() -> None:
            with suppress(Superseded):  # That is the next epoch's work now.
                self._store.prune(manifest, self._keep)

        if self._world.is_leader and (problem := problem or problem_of(prune)):
            self._world.warn("PruningFailed", f"the old checkpoints in {self._store.root} stay for now: {problem}")
        return None

    def _report(self, step: int, problem: str | None) -> str | None:
        if problem is None:
            return None
        message = clipped(f"cannot save step {step} to {self._store.root}: {problem}")
        if self._world.is_leader and self._has_successor():
            log.info("epoch %d did not save step %d, since a newer one has begun", self._store.term.epoch, step)
        elif self._world.is_leader:
            log.error("%s", message)
            self._world.emit(events.SaveFailed(message=message))
        return message

    def _has_successor(self) -> bool:
        """A Pathways head's save may outlive its epoch, and then fails for no fault of the store's."""
        try:
            self._store.holds_term()
        except Exception as error:
            return type(error) is Superseded
        return False

    def vouch_for(self, step: int) -> None:
        """A finite loss has been computed from this step's state. Until then its checkpoint is not committed."""
        if self._save and self._save.step <= step:
            self._save.decide(commit=True)

    def wait(self) -> str | None:
        """Lets the save in flight commit. Returns why it failed, if it did."""
        if self._save is None:
            return None
        self._save.decide(commit=True)
        return self._save.result.result()

    def announce_end(self) -> Future[int]:
        """Done once `main` has ended on every rank, well or not. Only then can they all take part in another save."""
        return in_background(lambda: self._world.agree("ended", None, len))

    def salvage(self) -> None:
        """The script has failed, perhaps in an evaluation. The save in flight still counts, unless it is suspect."""
        if self._save and not self._save.suspect:
            self._save.decide(commit=True)
            with suppress(Exception):  # The script's own error is the one to report.
                self._save.result.result(self.SALVAGE_SECONDS)

    def abandon(self) -> None:
        """The loop has ended. A checkpoint that nothing has vouched for is dropped."""
        if self._save:
            self._save.decide(commit=False)


def _differing(digests: list[dict[str, str]]) -> list[str]:
    return [path for path, digest in digests[0].items() if any(other.get(path) != digest for other in digests)]
