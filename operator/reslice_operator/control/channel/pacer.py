"""Rate-limits heartbeat replies, so that epoch changes are not delayed.

A host sends its next heartbeat when its poll is answered, so the server sets the pace. Answering all that are due at
once would make the turns of a busy event loop long, and an epoch change takes a dozen turns.
"""

import asyncio
import heapq
import itertools

Hold = asyncio.Future[None]
"""What a poll waits on."""

_PER_TURN = 8
_SLACK = 0.5
"""How much of a beat an answer may be late. `Deadlines.answer` allows a whole one."""


def release(poll: Hold) -> None:
    if not poll.done():
        poll.set_result(None)


class Pacer:
    def __init__(self) -> None:
        self._due: list[tuple[float, int, Hold]] = []
        self._order = itertools.count()

    def after(self, beat: float, poll: Hold) -> asyncio.TimerHandle:
        """Releases the poll after one beat, or somewhat later if the operator is busy."""
        loop = asyncio.get_running_loop()
        return loop.call_later(beat, self._queue, loop.time() + (1 + _SLACK) * beat, poll)

    def _queue(self, latest: float, poll: Hold) -> None:
        if not self._due:
            asyncio.get_running_loop().call_soon(self._turn)
        heapq.heappush(self._due, (latest, next(self._order), poll))

    def _turn(self) -> None:
        loop, released = asyncio.get_running_loop(), 0
        while self._due and (released < _PER_TURN or self._due[0][0] <= loop.time()):
            release(heapq.heappop(self._due)[2])
            released += 1
        if self._due:
            loop.call_soon(self._turn)
