"""Owns what must outlive a controller, keeps one running, and leaves no process behind."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Self

from reslice_operator.api.spec import Spec
from reslice_operator.api.status import Status
from reslice_operator.backends.local import supervisor
from reslice_operator.backends.local.command import Command
from reslice_operator.backends.local.credentials import Credentials
from reslice_operator.backends.local.directory import JobDirectory

_MEMORY = "/dev/shm"
_KILL_SECONDS = 5.0


class Launcher:
    controller_module = f"{__package__}.controller"
    poll_seconds = 0.05
    second_sigterm_kills = True

    def __init__(self, directory: JobDirectory, lock: IO[bytes], address: str = "127.0.0.1") -> None:
        """The controller and the hosts inherit `lock`, so the directory stays taken until the last of them is gone."""
        self.directory, self._lock, self._address = directory, lock, address
        self.spec, self.status = Spec.model_validate(directory.job()["spec"]), directory.status()
        command = Command.of(self.spec)
        self.stop_seconds, self.grace_seconds = command.stop_seconds, command.grace_seconds

    def _prepare(self, port: int) -> None:
        """Called before the first controller starts."""

    def _dismiss_hosts(self) -> None:
        self._lifeline_held.close()

    def _end_hosts(self) -> None:
        """Called once the last controller is gone. Whatever still runs on this machine afterwards is killed."""

    def tend(self, *, stopping: bool) -> str | None:
        """Called at each poll. Returns why the job should checkpoint and stop, if it should."""
        return None

    def refresh(self) -> Status:
        self.status = self.directory.status()
        return self.status

    def seconds_to_leave(self) -> float:
        """How long a stop may take that `tend` has asked for."""
        return self.stop_seconds

    def __enter__(self) -> Self:
        supervisor.adopt_orphans()
        Credentials(self.directory.private).create(self._address)
        # The port stays open while the controller is away, so no other program can take it.
        self._listener = socket.create_server((self._address, 0))
        self._prepare(self._listener.getsockname()[1])
        self._lifeline, held = os.pipe()
        self._lifeline_held = os.fdopen(held, "wb")
        """Hosts stop by themselves if its writing end closes: that is, if the launcher and the controller both die."""
        self._overflow = Path(tempfile.mkdtemp(prefix="reslice-", dir=_MEMORY if os.access(_MEMORY, os.W_OK) else None))
        self.directory = JobDirectory(self.directory.root, self._overflow)
        self.start_controller()
        return self

    def start_controller(self) -> None:
        descriptors = [self._listener.fileno(), self._lifeline, self._lock.fileno()]
        arguments = [self.directory.root, self._overflow, *descriptors, os.getpid()]
        with supervisor.open_log(self.directory.controller_log) as log:
            self._controller = subprocess.Popen(
                # With a buffer that a full disk keeps it from flushing, Python would exit with 120.
                [sys.executable, "-Pu", "-m", self.controller_module, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[*descriptors, self._lifeline_held.fileno()],
                start_new_session=True,  # Ctrl-C is for the launcher alone.
            )
        with suppress(OSError):
            self.directory.controller_pid_file.write_text(f"{self._controller.pid}\n")

    def controller_exit_code(self) -> int | None:
        """0 once the job has ended or is suspended, and its hosts are gone."""
        return self._controller.poll()

    def abandon(self) -> None:
        """Leaves the hosts with SIGTERM and no controller. They then checkpoint by themselves."""
        self._controller.kill()
        self._dismiss_hosts()

    def __exit__(self, *_: object) -> None:
        self._controller.kill()
        with suppress(subprocess.TimeoutExpired):
            self._controller.wait(_KILL_SECONDS)
        self._end_hosts()
        supervisor.kill_descendants(_KILL_SECONDS)
        with suppress(OSError, ValueError):
            self.refresh()
        with suppress(OSError):
            self.directory.controller_pid_file.unlink()
        shutil.rmtree(self._overflow, ignore_errors=True)
        self._listener.close()
        self._lifeline_held.close()
        os.close(self._lifeline)
