"""The checkpoint directory, and who may change it.

    <step>/state/                  an Orbax checkpoint
    <step>/reslice.json            the manifest; a step counts only once it has one
    <step>/reslice.abandoned       the run went back to before this step
    <step>/reslice.adopted.<job>   that job began from this step's history
    <step>/reslice.outdated        its name has since been given to an earlier step
    <step>/reslice.kept            it is never pruned, whatever `keepEverySteps` has become
    reslice.new.<step>/            a step that is saved again; it counts while <step> is being replaced
    named/<name>/                  steps like these, for `run.checkpoint(name)`
    .reslice/<term>/               one for each writer; only the writer with the highest term may commit or delete

On a file system, a step is written inside the writer's term and renamed into place, and deleted by renaming it
back. A new writer removes the older terms, so a rename by a writer that has been replaced fails, however
long it was frozen. An object store has no such rename: there the term is checked right before each change.
Any other name is someone else's, and is left alone.
"""

import copy
import errno
import re
import uuid
from contextlib import suppress
from typing import Any, Self

from reslice._host.errors import ResliceError
from reslice._trainer.checkpoints import files
from reslice._trainer.checkpoints.entry import ABANDONED, ADOPTED, MANIFEST, ORBAX_SUCCESS, PENDING, Entry
from reslice._trainer.checkpoints.manifest import Manifest, parse
from reslice._trainer.checkpoints.terms import TERM_NAME, Superseded, TakenOver, Term, Writer
from reslice._trainer.state.monitor import format_paths

_CANNOT_RENAME = (errno.EMFILE, errno.ENOTSUP, errno.ENOSYS, errno.EXDEV, errno.EPERM)
"""gcsfuse on a flat bucket answers with one of the first two, always or above its rename-dir-limit."""
_STEP = re.compile(r"(reslice\.new\.)?(0|[1-9][0-9]*)")


class Store:
    def __init__(self, directory: str, term: Term) -> None:
        self.root = files.path_of(directory)
        self.writer = Writer(term, self.root / ".reslice", renames=not files.is_in_bucket(directory))

    @property
    def term(self) -> Term:
        return self.writer.term

    def named(self, name: str) -> Self:
        other = copy.copy(self)
        other.root = self.root / "named" / name
        return other

    def all_named(self) -> list[Self]:
        return [self.named(name) for name in files.names(self.root / "named")]

    def claim(self) -> None:
        files.put(self.writer.home / "term")
        self.require_term()
        if self.writer.renames:  # A mounted bucket looks like a file system, and this finds out whether it is one.
            self._discard(self.scratch())
        for name in self.terms():
            if name < self.term.name:
                with suppress(OSError):  # Its writer may still be running.
                    self._discard(self.writer.terms / name)

    def terms(self) -> list[str]:
        """Their names, lowest first."""
        return sorted(filter(TERM_NAME.fullmatch, files.names(self.writer.terms)))

    def holds_term(self) -> bool:
        """False if the directory has been emptied. Raises if another writer has taken over."""
        newest = max(self.terms(), default="")
        if newest <= self.term.name:
            return newest == self.term.name
        if (found := Term.parse(newest)).job == self.term.job:
            if found.epoch <= self.term.epoch:
                return False
            raise Superseded(f"a newer epoch has taken over {self.root}")
        raise TakenOver(
            f"another job ({found.job}) has taken over {self.root} while this one was not training."
            " Give each job a directory of its own"
        )

    def require_term(self) -> None:
        if not self.holds_term():
            raise FileNotFoundError(f"{self.root} has been emptied")

    def path(self, step: int | Entry) -> Any:
        if isinstance(step, int):
            return self.root / str(step)
        return self._beside(step.step) if step.is_beside else self.path(step.step)

    def _beside(self, step: int) -> Any:
        return self.root / f"reslice.new.{step}"

    def entry(self, step: int) -> Entry:
        usual = Entry(step, files.names(self.path(step)))
        return max(usual, Entry(step, files.names(self._beside(step)), is_beside=True), key=_rank)

    def _directories(self) -> list[Entry]:
        found = filter(None, map(_STEP.fullmatch, files.names(self.root)))
        return sorted((Entry(int(m[2]), files.names(self.root / m[0]), bool(m[1])) for m in found), key=_rank)

    def entries(self) -> list[Entry]:
        """One for each step, newest first."""
        return list({entry.step: entry for entry in self._directories() if entry.is_ours}.values())[::-1]

    def foreign(self) -> list[Any]:
        """The directories that have the name of a step, and may be another program's checkpoints."""
        filled = (entry for entry in self._directories() if _visible(entry.files) - {self.path(entry).name})
        return [self.path(entry) for entry in filled if not entry.is_ours]

    def choose(self, step: int | None) -> Entry:
        """That step, or else the newest that has not been abandoned."""
        entries = [entry for entry in self.entries() if entry.is_committed]
        for entry in entries:
            if entry.step == step or (step is None and not entry.is_abandoned):
                return entry
        steps = format_paths((str(entry.step) for entry in entries), 20)
        wanted = "" if step is None else f" of step {step}"
        hint = ". It is one itself: give its parent, and the step" * (MANIFEST in files.names(self.root))
        raise ResliceError(f"{self.root} has no checkpoint{wanted}" + f", only of {steps}" * bool(steps) + hint)

    def newest_step(self) -> int:
        return next((entry.step for entry in self.entries() if entry.is_committed and not entry.is_abandoned), -1)

    def read_manifest(self, entry: Entry) -> Manifest | None:
        """None if it is missing or damaged."""
        if not entry.is_committed:
            return None
        data = (self.path(entry) / MANIFEST).read_bytes()
        try:
            return parse(self.path(entry), entry.step, data)
        except ValueError:
            return None

    def is_own(self, entry: Entry, manifest: Manifest) -> bool:
        """Whether this job wrote or adopted it. Format 1 records no owner, and is accepted."""
        return manifest.metadata.lineage[-1:] in ([], [self.term.job]) or ADOPTED + self.term.job in entry.files

    def adopt(self, step: int) -> None:
        self.mark(step, ADOPTED + self.term.job)

    def abandon_after(self, step: int) -> None:
        """The newest goes last, so that it shows whether this has been completed."""
        for entry in reversed(self.entries()):
            manifest = self.read_manifest(entry) if entry.step > step else None
            if manifest and self.is_own(entry, manifest):
                self.mark(entry.step, ABANDONED)

    def mark(self, step: int, name: str) -> None:
        self.require_term()
        (self.path(self.entry(step)) / name).write_text("")

    def stage(self, step: int) -> Any:
        """An empty directory to write the step to. A checkpoint of that step stays whole until `commit`."""
        entry = self.entry(step)
        if _visible(entry.files) and not entry.is_ours:
            raise ResliceError(f"{self.path(step)} was not written by Reslice, and is not overwritten")
        if entry.is_beside:  # Its writer was stopped while it replaced the step.
            self.require_term()
            self._move(self._beside(step), self.path(step))
        if self.writer.renames:
            return self.scratch(str(step))
        return self._emptied(self._beside(step) if entry.is_committed else self.path(step))

    def scratch(self, name: str = "scratch") -> Any:
        """A new directory each time, since Orbax reports the first write that fails while the others still run."""
        return self._emptied(self.writer.home / f"{name}.{uuid.uuid4().hex}")

    def _emptied(self, staging: Any) -> Any:
        self.require_term()
        self._clear(staging)
        files.put(staging / PENDING)
        files.make_directory(staging / "state")
        return staging

    def commit(self, staging: Any, manifest: Manifest) -> None:
        self.require_term()
        (staging / MANIFEST).write_text(manifest.as_text())
        (staging / ORBAX_SUCCESS).write_text("")
        files.unlink(staging / PENDING)
        if staging == (path := self.path(manifest.step)):
            return
        files.make_directory(self.root)
        # A later writer deletes all that is in this one's term, so the new copy leaves it before the old one goes.
        target = self._beside(manifest.step) if files.names(path) else path
        if staging != target:
            self._clear(target)
            if not self._rename(staging, target):
                raise OSError(f"{self.root} cannot rename a directory of this size, so the next save will not try to")
        if target != path:
            self._move(target, path)

    def _move(self, source: Any, target: Any) -> None:
        """At every moment, one of the two holds a checkpoint that is committed."""
        self._clear(target)
        if self.writer.renames and self._rename(source, target):
            return
        files.put(target / PENDING)
        if "state" in (names := files.names(source)):
            files.copy_tree(source / "state", target / "state")
        self.require_term()
        for name in sorted(names - {"state"}, key=MANIFEST.__eq__):
            (target / name).write_bytes((source / name).read_bytes())
        files.unlink(target / PENDING)
        self._discard(source)

    def _clear(self, path: Any) -> None:
        if files.names(path) or (not files.is_in_bucket(path) and path.exists()):
            self._discard(path)

    def unstage(self, step: int, staging: Any) -> None:
        """After a save that failed. If it failed while it replaced the step, what was staged is the only copy."""
        if not self.entry(step).is_beside:
            self.delete(staging)
            if not self.writer.renames:  # Writes may still arrive, and must not look like a damaged checkpoint.
                files.put(staging / PENDING)

    def delete_leftovers(self, up_to: int) -> None:
        earlier = [entry for entry in self._directories() if entry.step <= up_to and entry.is_ours]
        counted = {entry.step: entry for entry in earlier}
        for entry in earlier:
            if entry.is_half_written or entry.is_abandoned or entry != counted[entry.step]:
                self.delete(self.path(entry))

    def delete(self, path: Any) -> None:
        self.require_term()
        self._discard(path)

    def _discard(self, path: Any) -> None:
        if self.writer.renames and self._rename(path, trash := self.writer.home / f"trash-{uuid.uuid4().hex}"):
            trash.rmtree()
            return
        # Deleting takes a while, and what is left must not look damaged.
        if MANIFEST in (names := files.names(path)):
            (path / PENDING).write_text("")
            for name in names & {ORBAX_SUCCESS, MANIFEST}:
                files.unlink(path / name)
        if "state" in names:
            files.remove_tree(path / "state")
        files.remove_tree(path)

    def _rename(self, directory: Any, target: Any) -> bool:
        """False if the store cannot do it. From then on it is treated as an object store."""
        try:
            directory.rename(target)
        except OSError as error:
            if error.errno not in _CANNOT_RENAME:
                raise
            self.writer.renames = False
        return self.writer.renames


def _rank(entry: Entry) -> tuple[int, bool, bool]:
    """Of a step's two directories, the higher one counts."""
    return entry.step, entry.is_committed, not entry.is_beside


def _visible(names: frozenset[str]) -> frozenset[str]:
    return frozenset(name for name in names if name[:1] not in ("", "."))
