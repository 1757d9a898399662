"""Tracks the health of a Pathways job's workers, each of which writes heartbeats to a named pipe."""

import os
import select
import time
from contextlib import suppress
from pathlib import Path

_FROZEN_AFTER = 0.5
_LOST_AFTER = 3.0
"""After this many seconds, Pathways gives up on a frozen worker, and the arrays on its slice are lost."""
_POLL_SECONDS = 0.05


class WorkerHeartbeats:
    def __init__(self, directory: Path, slices: int, hosts: int) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._slice_of: dict[int, int] = {}
        for index in range(slices):
            for host in range(hosts):
                with suppress(FileExistsError):
                    os.mkfifo(directory / f"{index}-{host}")
                self._slice_of[os.open(directory / f"{index}-{host}", os.O_RDONLY | os.O_NONBLOCK)] = index
        self._seen_at: dict[int, float] = {}
        self._last_beat: dict[int, bytes] = {}
        """A heartbeat is the worker's process ID."""
        self._watched = 0.0
        """Seconds spent listening. Time for which this process was paused does not count against the workers."""

    def frozen(self) -> set[int]:
        """The slices with a worker that is alive but sends no heartbeats."""
        return {self._slice_of[pipe] for pipe, at in self._seen_at.items() if self._watched - at > _FROZEN_AFTER}

    def down(self) -> set[int]:
        """Waits briefly for heartbeats. Returns the slices with a worker that is dead, long frozen or just replaced."""
        started = time.monotonic()
        select.select(list(self._seen_at), [], [], _POLL_SECONDS)
        now = self._watched = self._watched + min(time.monotonic() - started, 2 * _POLL_SECONDS)
        for pipe in self._slice_of:
            with suppress(BlockingIOError):
                beat = os.read(pipe, 65536)[-4:]
                if beat and self._last_beat.get(pipe) in (b"", beat):
                    self._seen_at[pipe] = now
                else:
                    self._seen_at.pop(pipe, None)
                self._last_beat[pipe] = beat
        return {index for pipe, index in self._slice_of.items() if now - self._seen_at.get(pipe, -1e9) > _LOST_AFTER}
