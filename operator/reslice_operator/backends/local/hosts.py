"""One host: a supervisor process, and the files through which any other process can observe and signal it."""

import fcntl
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from reslice_operator.backends.local import supervisor
from reslice_operator.backends.local.command import Command
from reslice_operator.backends.local.directory import JobDirectory, is_locked, take_lock
from reslice_operator.control.backend import Job
from reslice_operator.control.environment import Endpoint, runtime_variables, sdk_variables
from reslice_operator.plan.observed import Exit

_LOG_TAIL_BYTES = 3072


class LocalHost:
    def __init__(self, job: JobDirectory, slice_name: str, index: int, token_directory: Path | None = None) -> None:
        """The token is read at each heartbeat, so `token_directory` should be on the host's own machine."""
        self.job, self.index, self.name = job, index, f"{slice_name}-{index}"
        self.directory = job.slices / slice_name / str(index)
        self.log = job.host_log(slice_name, index)
        self.token_file = (token_directory or self.directory) / "token"

    @property
    def running(self) -> bool:
        """The supervisor holds a lock. Unlike a process ID, that cannot come to mean another process."""
        return is_locked(self.directory / "lock")

    def start(
        self, job: Job, endpoint: Endpoint, token: str, own: Mapping[str, str], lifeline: int, inherit: Sequence[int]
    ) -> subprocess.Popen[bytes]:
        """`own` has the variables that depend on where it runs. Raises FileExistsError if it was started before."""
        self.directory.mkdir(parents=True)
        spec, command = job.spec, Command.of(job.spec)
        env = {**os.environ, "PYTHONUNBUFFERED": "1", **runtime_variables(spec)}
        env |= sdk_variables(spec, job.uid, job.created, endpoint, str(self.token_file))
        env |= {**command.env, "PATH": command.path, **own}
        if command.is_wrapped:
            env["RESLICE_PROGRAM_LOGS"] = str(self.job.logs / "ranks")
        self.token_file.write_text(token)
        note = self.directory / "termination-message"
        note.touch()
        arguments = [self.directory, self.log, command.stop_seconds, command.grace_seconds, lifeline]
        with take_lock(self.directory / "lock") as lock, supervisor.open_log(self.log) as log:
            return subprocess.Popen(
                [sys.executable, "-IS", supervisor.__file__, *map(str, arguments), *command.host_arguments],
                env={**env, "RESLICE_TERMINATION_LOG": str(note)},
                cwd=command.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno(), lifeline, *inherit],
                start_new_session=True,
            )

    def wait(self) -> None:
        """Blocks until the host has ended, whichever process started it."""
        with suppress(FileNotFoundError), (self.directory / "lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)

    def stop(self, *, at_once: bool) -> bool:
        """Returns whether there was a process to stop."""
        with suppress(FileNotFoundError, ProcessLookupError):
            pid = int((self.directory / "supervisor-pid").read_text())
            if self.running:
                os.kill(pid, supervisor.KILL if at_once else supervisor.STOP)
                os.kill(pid, signal.SIGCONT)  # A frozen supervisor would end nothing.
                return True
        return False

    def exit(self) -> Exit:
        """For a host that is not running."""
        try:
            code = int((self.directory / "exit-code").read_text())
            note = (self.directory / "termination-message").read_text(errors="replace")
        except (FileNotFoundError, ValueError):
            return Exit(None, "its supervisor is gone")
        return Exit(code, note or (self._log_tail() if code else ""))

    def _log_tail(self) -> str:
        with suppress(OSError), self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - _LOG_TAIL_BYTES))
            return supervisor.STAMP.sub(b"", log.read()).decode(errors="replace")
        return ""
