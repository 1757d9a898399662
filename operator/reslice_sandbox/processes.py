"""Starts, finds and signals a sandbox's processes, so that none outlives the sandbox."""

import os
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

MARKER = "RESLICE_SANDBOX_ID"
"""Every process of a sandbox inherits this variable, with a value that no other sandbox has."""

_DIE_WITH_PARENT = """\
import ctypes, os, signal, sys
ctypes.CDLL(None).prctl(1, int(sys.argv[2]))
if os.getppid() != int(sys.argv[1]): sys.exit(1)
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
try: os.execvp(sys.argv[3], sys.argv[3:])
except OSError as error: print(f"cannot run {sys.argv[3]}: {error.strerror}", file=sys.stderr); sys.exit(127)
"""


def tied_to_parent(command: Sequence[str | Path], death_signal: int = signal.SIGKILL) -> list[str]:
    """Wraps the command so that the kernel sends it `death_signal` when the calling thread ends."""
    return [
        sys.executable,
        "-IS",
        "-c",
        _DIE_WITH_PARENT,
        str(os.getpid()),
        str(int(death_signal)),
        *map(str, command),
    ]


def members(sandbox_id: str, program: str | None = None) -> list[psutil.Process]:
    """All of a sandbox's processes, or those of one program or Python module."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            ours = process.pid != os.getpid() and process.environ().get(MARKER) == sandbox_id
            if ours and (program is None or program in (process.name(), *process.cmdline()[2:3])):
                found.append(process)
    return found


def end_all(sandbox_id: str) -> None:
    while found := members(sandbox_id):
        for process in found:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(found, timeout=0.2)


def signal_group(pid: int, number: int) -> None:
    """Signals every process of a container, given the ID of its first process.

    A container is a session, within which the agent gives each trainer a process group of its own.
    """
    if pid <= 1:  # A container that runs nothing has the ID 0. Sessions 0 and 1 are the machine's own.
        return
    signalled: set[int] = set()
    while found := [member for member in _container_processes(pid) if member not in signalled]:
        for member in found:
            with suppress(ProcessLookupError):
                os.kill(member, number)
        signalled.update(found)
        if number not in (signal.SIGKILL, signal.SIGSTOP):  # After any other signal, new processes may keep coming.
            return


def _container_processes(first: int) -> list[int]:
    """The session's processes and their descendants. `first` leads the list, so it never sees a child die."""
    parents, found = {}, []
    for pid in psutil.pids():
        with suppress(OSError, IndexError):
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            parent, session = int(fields[1]), int(fields[3])
            if session == first:
                found.append(pid)
            else:
                parents[pid] = parent
    while children := [pid for pid, parent in parents.items() if parent in found and pid not in found]:
        found += children
    return sorted(found, key=lambda pid: pid != first)


def free_port() -> int:
    """The port is left in TIME_WAIT. For a minute, a server can bind it but the kernel assigns it to nobody."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return int(listener.getsockname()[1])
