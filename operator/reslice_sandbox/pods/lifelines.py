"""Follows the worker processes of a Pathways job through the pipes that they beat on."""

import os
import select
import time
from contextlib import suppress
from pathlib import Path

_STALL = 0.5
_SILENCE = 3.0
"""After this long, Pathways gives a frozen worker up, and what was on its slice is lost."""
_POLL = 0.05


class Lifelines:
    def __init__(self, directory: Path, slices: int, hosts: int) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._slice_of: dict[int, int] = {}
        for index in range(slices):
            for host in range(hosts):
                with suppress(FileExistsError):
                    os.mkfifo(directory / f"{index}-{host}")
                self._slice_of[os.open(directory / f"{index}-{host}", os.O_RDONLY | os.O_NONBLOCK)] = index
        self._heard: dict[int, float] = {}
        self._last_beat: dict[int, bytes] = {}
        """A beat is the worker's process ID."""
        self._watched = 0.0
        """Seconds spent listening. A pause of this process, or of the machine, is no silence of the workers."""

    def frozen(self) -> set[int]:
        """The slices with a worker that lives but has stopped beating."""
        return {self._slice_of[pipe] for pipe, at in self._heard.items() if self._watched - at > _STALL}

    def down(self) -> set[int]:
        """The slices with a worker that is dead, long frozen or just replaced, after waiting a moment for news."""
        started = time.monotonic()
        select.select(list(self._heard), [], [], _POLL)
        now = self._watched = self._watched + min(time.monotonic() - started, 2 * _POLL)
        for pipe in self._slice_of:
            with suppress(BlockingIOError):
                beat = os.read(pipe, 65536)[-4:]
                if beat and self._last_beat.get(pipe) in (b"", beat):
                    self._heard[pipe] = now
                else:
                    self._heard.pop(pipe, None)
                self._last_beat[pipe] = beat
        return {index for pipe, index in self._slice_of.items() if now - self._heard.get(pipe, -1e9) > _SILENCE}
