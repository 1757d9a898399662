"""Reads the ranks' stacks from outside, with py-spy."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from traceback import FrameSummary

import psutil
import tenacity

from reslice._host.program.processes import is_running
from reslice._host.stacks import fitted, summarize
from reslice.protocol import MAX_STACKS, Stack

_SECONDS = 4.0
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python3|^<")
_LAUNCHING = re.compile(r"_host/program/standby\.py$|runpy")
_COLLECTIVE = re.compile(r"/torch/(distributed|autograd|nn/parallel|cuda)/|/jax/")
"""Where a rank waits for the others."""


def stacks_of(ranks: Mapping[int, psutil.Process], request: str) -> tuple[Stack, ...]:
    """One for each place at which ranks are. If there are too many, the rarest are kept."""
    with ThreadPoolExecutor(16) as pool:
        stacks = dict(zip(ranks, pool.map(lambda process: _stack_of(process, request), ranks.values()), strict=True))
    counts = Counter(stacks.values())
    return tuple(
        stack.model_copy(update={"ranks": tuple(rank for rank in stacks if stacks[rank] == stack)})
        for stack in sorted(counts, key=counts.__getitem__)[:MAX_STACKS]
    )


def _stack_of(process: psutil.Process, request: str) -> Stack:
    def only(text: str) -> Stack:
        return Stack(request=request, frames=(fitted(text),), place=fitted(text))

    with suppress(psutil.Error):
        if process.status() == psutil.STATUS_STOPPED:  # It is the culprit, wherever it was when it was stopped.
            return Stack(request=request)
    if not is_running(process):
        return only("its exit")
    try:
        frames = [frame for frame in reversed(_main_thread(process.pid)) if not _LAUNCHING.search(frame.filename)]
    except (OSError, subprocess.TimeoutExpired) as error:
        return only(f"an unknown line (py-spy: {error})")
    waiting = any(_COLLECTIVE.search(frame.filename) for frame in frames[-1:])
    return summarize(request, frames, _LIBRARY.search, waiting=waiting)


@tenacity.retry(retry=tenacity.retry_if_exception_type(OSError), stop=tenacity.stop_after_attempt(3), reraise=True)
def _main_thread(pid: int) -> list[FrameSummary]:
    """It does not pause the process, which would wait forever for one in a driver. So a reading may be torn."""
    program = shutil.which("py-spy", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
    command = [program or "py-spy", "dump", "--json", "--nonblocking", "--pid", str(pid)]
    done = subprocess.run(command, capture_output=True, timeout=_SECONDS, stdin=subprocess.DEVNULL)
    try:
        threads = json.loads(done.stdout)
    except ValueError:
        raise OSError(done.stderr.decode(errors="replace").strip().partition("\n")[0]) from None
    # Python lists its newest thread first. Only newer ones know the system's ID, and after a fork it may be stale.
    named = [thread for thread in threads if thread["thread_name"] == "MainThread" or thread["os_thread_id"] == pid]
    frames = (named or threads)[-1]["frames"] if threads else []
    return [FrameSummary(frame["filename"], frame["line"], frame["name"], lookup_line=False) for frame in frames]
