"""Stands in for a Pathways worker. Its slice's devices work for as long as it keeps beating on its pipe."""

import fcntl
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

_BEAT = 0.1
_LINGER = 12.0
"""After SIGTERM, the devices answer for most of spot's 15 s, so the head cannot tell early which slice is going.

What a real worker does is not documented.
"""


def beat(lifeline: Path) -> None:
    lifeline.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        os.mkfifo(lifeline)
    # A replacement cannot take the place of a worker that still runs. The lock goes with this process.
    fcntl.flock(os.open(lifeline.with_suffix(".lock"), os.O_CREAT | os.O_WRONLY), fcntl.LOCK_EX)
    deadlines: list[float] = []
    signal.signal(signal.SIGTERM, lambda *_: deadlines.append(time.monotonic() + _LINGER))
    pipe = None
    while not deadlines or (pipe is not None and time.monotonic() < deadlines[0]):
        try:
            pipe = pipe or os.open(lifeline, os.O_WRONLY | os.O_NONBLOCK)
            os.write(pipe, os.getpid().to_bytes(4))
        except BlockingIOError:
            pass  # The head is frozen.
        except OSError:  # There is no head.
            if pipe is not None:
                os.close(pipe)
            pipe = None
        time.sleep(_BEAT)
    sys.exit(143)


if __name__ == "__main__":
    beat(Path(sys.argv[1]))
