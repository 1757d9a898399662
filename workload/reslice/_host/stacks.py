"""Reads the stack of the training loop from another thread."""

import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType

from reslice._host.errors import clipped, is_library
from reslice._host.threads import without_collection
from reslice.protocol import MAX_FRAME_TEXT, MAX_FRAMES, Stack
from reslice.protocol.text import shorten

READER_THREAD = "reslice-batches"


def current_frames() -> dict[int, FrameType]:
    """Python 3.11 can deadlock if it collects garbage while it lists them."""
    with without_collection():
        return sys._current_frames()


def stack_of(thread: int, request: str, *, waiting: bool) -> Stack:
    """A loop that waits for a batch is continued by the stack of the thread that reads it."""
    running = current_frames()
    frames = list(traceback.extract_stack(running[thread])) if thread in running else []
    entry = next((n for n, frame in enumerate(frames) if frame.filename.endswith("reslice/_trainer/entry.py")), 0)
    # Inside a barrier the leader is at another line than the others, although all wait alike.
    barrier = (n + 1 for n, f in enumerate(frames) if f.name == "wait_for_all" and f.filename.endswith("peers/lane.py"))
    frames = frames[entry : next(barrier, None)]
    if any(frame.filename.endswith("reslice/_trainer/data/batches.py") for frame in frames):
        for reader in threading.enumerate():
            if reader.name.startswith(READER_THREAD) and reader.ident in running:
                frames += traceback.extract_stack(running[reader.ident])
    return summarize(request, frames, is_library, waiting=waiting)


def summarize(
    request: str, frames: Sequence[traceback.FrameSummary], is_library: Callable[[str], object], *, waiting: bool
) -> Stack:
    """Its place is the innermost of the user's own frames."""

    def describe(frame: traceback.FrameSummary) -> str:
        path = Path(frame.filename)
        name = Path(*path.parts[-2:]) if is_library(frame.filename) else path.name
        return fitted(f"{name}:{frame.lineno} in {frame.name}")

    own = [frame for frame in frames if not is_library(frame.filename)]
    place = "".join(map(describe, (own or frames)[-1:]))
    return Stack(request=request, frames=tuple(map(describe, frames[-MAX_FRAMES:])), place=place, waiting=waiting)


def fitted(frame: str) -> str:
    return shorten(clipped(frame), MAX_FRAME_TEXT)
