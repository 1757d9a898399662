"""The checkpoint directory, and who may change it.

    <step>/state/                  an Orbax checkpoint
    <step>/reslice.json            the manifest; a step counts only once it has one
    <step>/reslice.abandoned       the run went back to before this step
    <step>/reslice.adopted.<job>   that job began from this step's history
    named/<name>/                  a directory like this one, for `run.checkpoint(name)`
    .reslice/<term>/               one for each writer; only the writer with the highest term may commit or delete

On a file system, a step is written inside the writer's term and renamed into place, and deleted by renaming it
back. A new writer removes the older terms, so a rename by a writer that has been replaced fails, however
long it was frozen. An object store has no such rename: there the term is checked right before each change.
"""

import errno
import os
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from etils import epath
from etils.epath import backend

from reslice._errors import ResliceError
from reslice._recovery.checkpoints.manifest import Manifest, parse

MANIFEST = "reslice.json"
_PENDING = "reslice.pending"
_ABANDONED = "reslice.abandoned"
_ADOPTED = "reslice.adopted."
_ORBAX_SUCCESS = "commit_success.txt"
"""In a bucket, Orbax's CheckpointManager lists only the steps that have this file."""
_CANNOT_RENAME = (errno.EMFILE, errno.ENOTSUP, errno.ENOSYS, errno.EXDEV, errno.EPERM)
"""gcsfuse on a flat bucket answers with one of the first two, always or above its rename-dir-limit."""


@dataclass(frozen=True)
class Term:
    """A fencing token. A newer job or epoch has a higher term, and `job` breaks a tie within one second."""

    created: int
    job: str
    epoch: int

    @property
    def owner(self) -> str:
        return f"{self.created:012d}-job-{self.job}"  # It sorts after format 1's names, which have no job.

    @property
    def name(self) -> str:
        return f"{self.owner}-{self.epoch:09d}"


class Superseded(ResliceError):
    """A later epoch writes the checkpoints now."""


class TakenOver(Superseded):
    """Another job writes the checkpoints now."""


@dataclass(frozen=True)
class Entry:
    """A step's directory."""

    step: int
    files: frozenset[str]

    @property
    def is_committed(self) -> bool:
        return MANIFEST in self.files

    @property
    def is_half_written(self) -> bool:
        return not self.is_committed and _PENDING in self.files

    @property
    def is_abandoned(self) -> bool:
        return _ABANDONED in self.files


class Store:
    def __init__(self, directory: str, term: Term) -> None:
        self._is_bucket = "://" in directory
        self.root: Any = epath.Path(directory if self._is_bucket else os.path.abspath(directory))  # noqa: PTH100
        self.term, self._renames = term, not self._is_bucket
        self._terms = self.root / ".reslice"
        self._own = self._terms / term.name

    def claim(self) -> None:
        self._put(self._own / "term")
        self.require_term()
        if self._renames:  # A mounted bucket looks like a file system, and this finds out whether it is one.
            self._discard(self.scratch())
        for name in self.names(self._terms):
            if name < self.term.name:
                with suppress(OSError):  # Its writer may still be running.
                    self._discard(self._terms / name)

    def _put(self, path: Any, text: str = "") -> None:
        self._make_directory(path.parent)
        path.write_text(text)

    def _make_directory(self, path: Any) -> None:
        if not self._is_bucket:  # On a bucket, mkdir only looks the bucket up, which needs extra permissions.
            path.mkdir(parents=True, exist_ok=True)

    def refresh(self) -> None:
        """gcsfs keeps its listings for ever, and would hide what another writer has done."""
        if self._is_bucket:
            backend.fsspec_backend.fs(self.root).invalidate_cache()

    def names(self, directory: Any) -> frozenset[str]:
        """Lists a directory. Use it in place of `exists`, which returns False when access is denied."""
        self.refresh()
        try:
            return frozenset(child.name for child in directory.iterdir())
        except (FileNotFoundError, NotADirectoryError):
            return frozenset()

    def holds_term(self) -> bool:
        """False if the directory has been emptied. Raises if another writer has taken over."""
        newest = max(self.names(self._terms), default="")
        if newest <= self.term.name:
            return newest == self.term.name
        if newest.startswith(f"{self.term.owner}-"):
            raise Superseded(f"a newer epoch has taken over {self.root}")
        raise TakenOver(
            f"{_describe_owner(newest)} has taken over {self.root}. Only one job at a time can keep its checkpoints"
            " there, and the newer one wins; give each job a directory of its own"
        )

    def require_term(self) -> None:
        if not self.holds_term():
            raise FileNotFoundError(f"{self.root} has been emptied")

    def path(self, step: int) -> Any:
        return self.root / str(step)

    def entry(self, step: int) -> Entry:
        return Entry(step, self.names(self.path(step)))

    def entries(self) -> list[Entry]:
        """Newest first."""
        steps = sorted((int(name) for name in self.names(self.root) if name.isdecimal()), reverse=True)
        return [self.entry(step) for step in steps]

    def newest_step(self) -> int:
        return next((entry.step for entry in self.entries() if entry.is_committed and not entry.is_abandoned), -1)

    def read_manifest(self, entry: Entry) -> Manifest | None:
        """None if it is missing or garbled."""
        if not entry.is_committed:
            return None
        data = (self.path(entry.step) / MANIFEST).read_bytes()
        try:
            return parse(self.path(entry.step), data)
        except ValueError:
            return None

    def is_own(self, entry: Entry, manifest: Manifest) -> bool:
        """Whether this job wrote or adopted it. Format 1 records no owner, and is accepted."""
        return manifest.metadata.lineage[-1:] in ([], [self.term.job]) or _ADOPTED + self.term.job in entry.files

    def adopt(self, step: int) -> None:
        self._mark(step, _ADOPTED + self.term.job)

    def abandon(self, step: int) -> None:
        self._mark(step, _ABANDONED)

    def abandon_after(self, step: int) -> None:
        """The newest goes last, so that it shows whether this has been completed."""
        for entry in reversed(self.entries()):
            manifest = self.read_manifest(entry) if entry.step > step else None
            if manifest and self.is_own(entry, manifest):
                self.abandon(entry.step)

    def _mark(self, step: int, name: str) -> None:
        self.require_term()
        (self.path(step) / name).write_text("")

    def stage(self, step: int) -> Any:
        """An empty directory to write the step to."""
        return self._emptied(self._own / str(step) if self._renames else self.path(step))

    def scratch(self) -> Any:
        """An empty directory for a checkpoint that will never be committed."""
        return self._emptied(self._own / "scratch")

    def _emptied(self, staging: Any) -> Any:
        self.require_term()
        if self.names(staging):
            self._discard(staging)
        self._put(staging / _PENDING)
        self._make_directory(staging / "state")
        return staging

    def commit(self, staging: Any, manifest: Manifest) -> None:
        self.require_term()
        (staging / MANIFEST).write_text(manifest.model_dump_json())
        (staging / _ORBAX_SUCCESS).write_text("")
        (staging / _PENDING).unlink()
        if staging == (path := self.path(manifest.step)):
            return
        if path.exists():
            self._discard(path)
        if not self._rename(staging, path):
            raise OSError(f"{self.root} cannot rename a directory of this size, so the next save will not try to")

    def prune(self, newest: Manifest, keep: int, spikes: Sequence[int] = ()) -> None:
        """Call it once `newest` has been read back. An older checkpoint stays if `newest` has a defect that it lacks.

        Later steps are left alone: they are from before a rewind, and must not push out what replaces them.
        """
        earlier = [entry for entry in self.entries() if entry.step <= newest.step]
        leftovers = [entry for entry in earlier if entry.is_half_written or entry.is_abandoned]
        committed = [entry for entry in earlier if entry.is_committed and not entry.is_abandoned]
        # The loss of step n is computed from the state after step n - 1, so that state may be spoiled already.
        before_spikes = {next((entry for entry in committed if entry.step < spike - 1), None) for spike in spikes}
        for entry in [entry for entry in committed[keep:] if entry not in before_spikes]:
            old = self.read_manifest(entry)
            if old is None or (self.is_own(entry, old) and newest.defects <= old.defects):
                self.delete(self.path(entry.step))
        for entry in leftovers:
            self.delete(self.path(entry.step))

    def delete(self, path: Any) -> None:
        self.require_term()
        self._discard(path)

    def _discard(self, path: Any) -> None:
        if self._renames and self._rename(path, trash := self._own / f"trash-{uuid.uuid4().hex}"):
            trash.rmtree()
            return
        # Deleting takes a while, and what is left must not look damaged.
        if MANIFEST in (names := self.names(path)):
            (path / _PENDING).write_text("")
            for name in names & {_ORBAX_SUCCESS, MANIFEST}:
                (path / name).unlink()
        if "state" in names:
            (path / "state").rmtree()
        path.rmtree()

    def _rename(self, directory: Any, target: Any) -> bool:
        """False if the store cannot do it. From then on it is treated as an object store."""
        try:
            directory.rename(target)
        except OSError as error:
            if error.errno not in _CANNOT_RENAME:
                raise
            self._renames = False
        return self._renames


def _describe_owner(term: str) -> str:
    created, _, job = term.rpartition("-")[0].partition("-job-")
    when = datetime.fromtimestamp(int(created), UTC).isoformat() if created.isdecimal() else "an unknown time"
    return f"another job ({f'{job}, ' if job else ''}created at {when})"
