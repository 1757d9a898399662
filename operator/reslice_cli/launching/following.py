"""Shows a launched job's Events and its leader's output as they come."""

import json
import sys
from contextlib import suppress
from pathlib import Path

from reslice_cli.output import plain
from reslice_operator.api.status import Status
from reslice_operator.backends.local.directory import JobDirectory

_HEIRS = 8
"""The lowest slice leads, so only the first few are watched. A shared file system is slow to answer for thousands."""


def say(text: str) -> None:
    """Ctrl-C also ends a `tee`, and a terminal may hang up. Neither must keep the job from checkpointing."""
    with suppress(OSError):
        print(f"reslice: {plain(text)}", file=sys.stderr, flush=True)


class Follower:
    def __init__(self, directory: JobDirectory) -> None:
        self._directory = directory
        self._offsets = {path: path.stat().st_size for path in directory.logs.iterdir()}
        self._leader: Path | None = None
        self._heirs: list[str] = []

    def _take(self, path: Path, *, whole_lines: bool = False) -> bytes:
        with suppress(FileNotFoundError), path.open("rb") as file:
            start = file.seek(self._offsets.get(path, 0))
            new = file.read()
            new = new[: new.rfind(b"\n") + 1] if whole_lines else new
            self._offsets[path] = start + len(new)
            return new
        return b""

    def show_news(self) -> Status:
        """Returns the status that the output goes up to."""
        # Measured before the status is read: whatever a host prints as the leader comes after its status was stored.
        logs = [self._directory.host_log(name, 0) for name in self._heirs]
        sizes = {log: log.stat().st_size for log in logs if log.exists()}
        status, previous = self._directory.status(), self._leader
        self._heirs = [record.name for record in status.slices if not record.ended][:_HEIRS]
        if status.members:
            self._leader = self._directory.host_log(status.members[0], 0)
        output = b"".join(self._take(log) for log in dict.fromkeys([previous, self._leader]) if log)
        if self._leader:
            self._offsets |= {log: size for log, size in sizes.items() if log not in (previous, self._leader)}
        with suppress(OSError):
            sys.stdout.buffer.write(output)
            sys.stdout.buffer.flush()
        for line in self._take(self._directory.events_file, whole_lines=True).splitlines():
            with suppress(ValueError):  # A full disk can cut a line short, which must not end the job.
                event = json.loads(line)
                if event["reason"] not in ("Succeeded", "Failed", "Suspended"):  # The launcher says these as it exits.
                    say(f"{event['reason']}: {event['message']}")
        return status
