"""The directory of a launched job. The launcher, the controller and the commands share nothing else.

logs/       each host's output, the controller's log and the Events
.launch/    private to the user: the job, its status, its keys, and a directory for each slice
"""

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO

from reslice_operator.api.model import Json, format_time
from reslice_operator.api.status import Status
from reslice_operator.backends.local.supervisor import open_log
from reslice_operator.plan.reporting.events import Event

_SIGN_OF_LIFE_SECONDS = 60.0
STOP, STOP_NOW = "stop", "stop-now"


def write_json(path: Path, value: Json) -> None:
    """A reader sees the old value or the new one, even after a power failure."""
    partial = path.with_name(f"{path.name}.{os.getpid()}")
    with partial.open("w", encoding="utf-8") as file:
        json.dump(value, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def take_lock(path: Path) -> IO[bytes]:
    """The lock lasts until every process that has inherited the file has ended. Raises BlockingIOError if taken."""
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        file.close()
        raise
    return file


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, FileNotFoundError) as error:
        return isinstance(error, BlockingIOError)
    return False


class JobDirectory:
    def __init__(self, root: Path, overflow: Path | None = None) -> None:
        """In `overflow`, a launcher and its controller keep what `root` does not take, as when its disk is full."""
        self.root, self.overflow = root, overflow
        self.controller_pid_file = root / "controller.pid"
        self.checkpoints = root / "checkpoints"
        """Unless the manifest names another place."""

        self.logs = root / "logs"
        self.events_file = self.logs / "events.jsonl"
        self.controller_log = self.logs / "controller.log"

        self.private = root / ".launch"
        self.job_file = self.private / "job.json"
        self.status_file = self.private / "status.json"
        self.lock_file = self.private / "lock"
        self.edit_lock_file = self.private / "job.lock"
        self.slices = self.private / "slices"
        self.allocation_file = self.private / "allocation.json"
        self.sign_of_life = self.private / "alive"
        """A launcher under Slurm keeps touching it, because another machine may not see its lock."""

    def host_log(self, slice_name: str, index: int) -> Path:
        return self.logs / f"{slice_name}-{index}.log"

    def last_sign_of_life(self) -> float | None:
        with suppress(FileNotFoundError), self.sign_of_life.open("rb") as file:  # Opening gets past NFS's cache.
            return os.fstat(file.fileno()).st_mtime
        return None

    def shows_life(self) -> bool:
        return time.time() - (self.last_sign_of_life() or 0) < _SIGN_OF_LIFE_SECONDS

    def has_processes(self) -> bool:
        return self.shows_life() or is_locked(self.lock_file)

    def request_stop(self, *, at_once: bool) -> None:
        """The file is empty, so a full disk usually takes it."""
        (self.private / (STOP_NOW if at_once else STOP)).touch()

    def stop_requests(self) -> set[str]:
        with suppress(OSError):  # Listing gets past NFS's cache.
            return {path.name for path in self.private.iterdir()} & {STOP, STOP_NOW}
        return set()

    def withdraw_stop(self) -> None:
        for name in self.stop_requests():
            with suppress(OSError):
                (self.private / name).unlink()

    def create(self) -> None:
        self.logs.mkdir(parents=True, exist_ok=True)
        self.private.mkdir(mode=0o700, exist_ok=True)
        self.slices.mkdir(exist_ok=True)

    def write(self, path: Path, value: Json) -> None:
        try:
            write_json(path, value)
        except OSError:
            if self.overflow is None:
                raise
            write_json(self.overflow / path.name, value)
        else:
            if self.overflow:
                (self.overflow / path.name).unlink(missing_ok=True)

    def read(self, path: Path) -> Json:
        """What `write` was last given."""
        if self.overflow:
            with suppress(FileNotFoundError):
                return dict(json.loads((self.overflow / path.name).read_bytes()))
        return dict(json.loads(path.read_bytes()))

    @property
    def has_overflowed(self) -> bool:
        return self.overflow is not None and (self.overflow / self.status_file.name).exists()

    def job(self) -> Json:
        """The resource, without its status."""
        return self.read(self.job_file)

    def stored_status(self) -> Json:
        with suppress(FileNotFoundError):
            return self.read(self.status_file)
        return {}

    def status(self) -> Status:
        return Status.from_json(self.stored_status())

    @contextmanager
    def _changing_job(self) -> Iterator[Json]:
        """A command may annotate the job just as Ctrl-C suspends it."""
        with ExitStack() as held:
            with suppress(OSError):  # If it cannot be opened, no command can write the job either.
                fcntl.flock(held.enter_context(self.edit_lock_file.open("ab")), fcntl.LOCK_EX)
            yield (job := self.job())
            self.write(self.job_file, job)

    def edit(self, changes: Json) -> int:
        """Replaces these fields of the spec. Returns the new generation."""
        with self._changing_job() as job:
            job["spec"] |= changes
            job["metadata"]["generation"] += 1
        return int(job["metadata"]["generation"])

    def annotate(self, name: str, value: str | None) -> None:
        with self._changing_job() as job:
            annotations = (job["metadata"].get("annotations") or {}) | {name: value}
            job["metadata"]["annotations"] = {key: text for key, text in annotations.items() if text is not None}

    def add_event(self, event: Event, now: float) -> None:
        with suppress(OSError), open_log(self.events_file) as file:
            file.write(json.dumps({"time": format_time(now), **asdict(event)}).encode() + b"\n")
