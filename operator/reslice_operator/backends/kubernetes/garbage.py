"""Schedules Python's garbage collection, whose own schedule suits thousands of long polls badly.

Python collects the young generations when allocations outnumber deallocations. Polls replace each other, so a second's
worth would pile up for one long pause; they are collected by the clock instead. Python collects everything once enough
objects have survived that. Every poll does, so that is done only when the heap has really grown.
"""

import asyncio
import gc
import sys

_YOUNG_SECONDS = 0.1
_YOUNG_ROUNDS = 50
_GROWTH = 1.25


async def collect_garbage() -> None:
    gc.freeze()  # The imported modules.
    gc.disable()
    least = sys.getallocatedblocks()
    while True:
        for _ in range(_YOUNG_ROUNDS):
            await asyncio.sleep(_YOUNG_SECONDS)
            gc.collect(1)
        if (blocks := sys.getallocatedblocks()) > _GROWTH * least:
            gc.collect()
            least = sys.getallocatedblocks()
        least = min(least, blocks)
