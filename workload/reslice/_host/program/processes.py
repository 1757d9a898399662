"""Finds the processes that matter among those that a rank's command has started."""

import os
import signal
from contextlib import suppress

import psutil

from reslice._host.program.variables import ERROR_FILE


def outermost_pythons(process: psutil.Process) -> list[psutil.Process]:
    """Looks through wrappers such as a shell. A Python's own children are left out: they load its data."""
    with suppress(psutil.Error):
        if "python" in process.exe().rpartition("/")[2]:
            return [process]
        return [found for child in process.children() for found in outermost_pythons(child)]
    return []


def workers_of(launcher: psutil.Process, error_file: str) -> dict[int, psutil.Process]:
    """The workers by rank, if the process is a torchrun. It gives each an error file of its own."""
    workers = {}
    with suppress(psutil.Error, KeyError, ValueError):
        for child in launcher.children():
            if (variables := child.environ()).get(ERROR_FILE, error_file) != error_file:
                workers[int(variables["RANK"])] = child
    return workers


def is_running(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def kill_descendants(spared: int | None) -> bool:
    """Returns whether there were any. The agent adopts orphans, so no daemon is out of its reach.

    A process counts until it is reaped, because only then has it surely closed its devices and its ports.
    """
    found = [process.pid for process in psutil.Process().children(recursive=True) if process.pid != spared]
    for pid in found:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)
    return bool(found)
