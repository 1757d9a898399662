"""Stands in for a Pathways worker. Its slice's devices work for as long as it writes heartbeats to its pipe."""

import fcntl
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

_HEARTBEAT_SECONDS = 0.1
_SHUTDOWN_SECONDS = 12.0
"""After SIGTERM, the devices work for most of a spot VM's 15 s of notice, so probes do not show which slice is ending.

What a real worker does is not documented.
"""


def send_heartbeats(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        os.mkfifo(path)
    # A replacement cannot take the place of a worker that still runs. The lock is freed when this process ends.
    fcntl.flock(os.open(path.with_suffix(".lock"), os.O_CREAT | os.O_WRONLY), fcntl.LOCK_EX)
    deadlines: list[float] = []
    signal.signal(signal.SIGTERM, lambda *_: deadlines.append(time.monotonic() + _SHUTDOWN_SECONDS))
    pipe = None
    while not deadlines or (pipe is not None and time.monotonic() < deadlines[0]):
        try:
            pipe = pipe or os.open(path, os.O_WRONLY | os.O_NONBLOCK)
            os.write(pipe, os.getpid().to_bytes(4))
        except BlockingIOError:
            pass  # The head is frozen.
        except OSError:  # There is no head.
            if pipe is not None:
                os.close(pipe)
            pipe = None
        time.sleep(_HEARTBEAT_SECONDS)
    sys.exit(143)


if __name__ == "__main__":
    send_heartbeats(Path(sys.argv[1]))
