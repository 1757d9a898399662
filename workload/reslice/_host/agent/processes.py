"""Finds and ends all that a trainer started. A loader worker that outlives it would keep the accelerators open."""

import ctypes
import os
import secrets
import signal
import subprocess
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

_MARKER = "RESLICE_TRAINER_ID"
"""Inherited by whatever a trainer starts, so that it identifies an orphan that has left the process group."""

_PR_SET_CHILD_SUBREAPER = 36


class ProcessTree:
    """A new child of this process, with the process group that it leads and whatever descends from it."""

    def __init__(self, command: Sequence[str | Path], environment: Mapping[str, str], **options: Any) -> None:
        """The options are `Popen`'s."""
        self._marker = secrets.token_hex(8)
        self.leader = subprocess.Popen(command, env={**environment, _MARKER: self._marker}, process_group=0, **options)
        self._known: set[psutil.Process] = set()
        """A dying process loses its parent and its environment. psutil tells it from a later one with its ID."""

    def kill(self) -> list[int]:
        """Returns the processes that it found. This process adopts orphans, so all of them descend from it."""
        members = []
        for process in psutil.Process().children(recursive=True):  # A parent comes before its children.
            with suppress(psutil.Error, ProcessLookupError):
                if self._is_member(process):
                    self._known.add(process)
                    members.append(process.pid)
        for pid in (*members, -self.leader.pid):  # The group too, as the list misses one whose parent has just died.
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        return members

    def end(self) -> None:
        """Call it once the leader has been reaped. A process has closed its files only when it can be reaped too."""
        pause = 0.001
        while pids := self.kill():
            time.sleep(pause)
            pause = min(2 * pause, 0.1)
            for pid in pids:
                with suppress(ChildProcessError):
                    os.waitpid(pid, os.WNOHANG)

    def _is_member(self, process: psutil.Process) -> bool:
        if process in self._known or os.getpgid(process.pid) == self.leader.pid or process.parent() in self._known:
            return True
        return process.ppid() == os.getpid() and process.environ().get(_MARKER) == self._marker


def adopt_orphans() -> None:
    """Makes this process the parent of orphaned descendants, which it is anyway if it runs as PID 1."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def reap(spared: Collection[int] = ()) -> dict[int, int]:
    """The exit codes of the children that have ended, by process ID. Other threads wait for those in `spared`."""
    codes = {}
    with suppress(ChildProcessError):
        while (dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and dead.si_pid not in spared:
            codes[dead.si_pid] = os.waitstatus_to_exitcode(os.waitpid(dead.si_pid, 0)[1])
    return codes


def oom_kills() -> int:
    """How many processes the kernel has ended for want of memory, on the whole machine."""
    with suppress(OSError, KeyError):
        return int(dict(map(str.split, Path("/proc/vmstat").read_text().splitlines()))["oom_kill"])
    return 0
