"""Runs Python's full garbage collection when the heap has grown, and not merely because it has turned over.

Python starts one after enough objects have survived the young generations. Every long poll does survive them, so
with thousands of pods it would stop the operator every few seconds, for a walk of the heap that finds nothing.
"""

import asyncio
import gc
import sys

_NEVER = 2**30
_GROWTH = 1.25
_CHECK_SECONDS = 5.0


async def collect_as_heap_grows() -> None:
    gc.freeze()  # The imported modules.
    gc.set_threshold(*gc.get_threshold()[:2], _NEVER)
    least = sys.getallocatedblocks()
    while True:
        await asyncio.sleep(_CHECK_SECONDS)
        if sys.getallocatedblocks() > _GROWTH * least:
            gc.collect()
            least = sys.getallocatedblocks()
        least = min(least, sys.getallocatedblocks())
