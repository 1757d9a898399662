"""Owns what must outlive a controller, keeps one running, and leaves no process behind."""

import os
import socket
import subprocess
import sys
from types import TracebackType
from typing import IO, Self

from reslice_operator.api.status import Status
from reslice_operator.backends.local import supervisor
from reslice_operator.backends.local.credentials import Credentials
from reslice_operator.backends.local.directory import JobDirectory


class Launcher:
    controller_module = f"{__package__}.controller"
    poll_seconds = 0.05

    def __init__(self, directory: JobDirectory, lock: IO[bytes], address: str = "127.0.0.1") -> None:
        """The controller and the hosts inherit `lock`, so the directory stays taken until the last of them is gone."""
        self.directory, self._lock, self._address = directory, lock, address

    def _prepare(self, port: int) -> None:
        """Called before the first controller starts."""

    def _end_hosts(self) -> None:
        """Called once the last controller is gone. Whatever still runs on this machine afterwards is killed."""

    def tend(self, status: Status, *, stopping: bool) -> str | None:
        """Called at each poll. Returns why the job should checkpoint and stop, if it should."""
        return None

    def __enter__(self) -> Self:
        supervisor.adopt_orphans()
        Credentials(self.directory.private).create(self._address)
        # The port stays open while the controller is away, so no other program can take it.
        self._listener = socket.create_server((self._address, 0))
        self._prepare(self._listener.getsockname()[1])
        self._lifeline = os.pipe()
        """Hosts stop by themselves if its writing end closes: that is, if the launcher and the controller both die."""
        self.start_controller()
        return self

    def start_controller(self) -> None:
        descriptors = [self._listener.fileno(), self._lifeline[0], self._lock.fileno()]
        arguments = [self.directory.root, *descriptors, os.getpid()]
        with self.directory.controller_log.open("ab") as log:
            self._controller = subprocess.Popen(
                [sys.executable, "-P", "-m", self.controller_module, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[*descriptors, self._lifeline[1]],
                start_new_session=True,  # Ctrl-C is for the launcher alone.
            )
        self.directory.controller_pid_file.write_text(f"{self._controller.pid}\n")

    def controller_exit_code(self) -> int | None:
        """0 once the job has ended or is suspended, and its hosts are gone."""
        return self._controller.poll()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._controller.kill()
        self._controller.wait()
        self._end_hosts()
        supervisor.kill_descendants()
        self.directory.controller_pid_file.unlink(missing_ok=True)
        self._listener.close()
        for end in self._lifeline:
            os.close(end)
