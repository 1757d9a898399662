"""Measures how long this host keeps its devices waiting.

Collectives make a step equally long on all hosts, and they finish it together. So the host that holds the others up is
the one whose devices stand idle the longest before it hands them the next step. It may only be out of step with
them, though, if all loops take longer than the devices do. It holds them up only for as long as their loops wait.
"""

import queue
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from reslice._host.stacks import current_frames
from reslice.protocol import TIMING_STEPS, Timing

T = TypeVar("T")
_SAMPLES_PER_STEP, _MIN_SAMPLE_SECONDS, _MAX_SAMPLE_SECONDS = 12, 0.01, 0.5


@dataclass
class _Work:
    """A program that was queued on the devices."""

    finished_at: float | None = None


class _Step(NamedTuple):
    seconds: float
    idle: float
    own: float
    waited: float


class StepTimer:
    """Only the loop's thread may call its methods. Time in a save, a compilation or `run.phase` is left out."""

    def __init__(self, *, is_leader: bool, has_peers: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self.delay = 0.0
        """A drill holds up each step by this many seconds."""
        self._is_leader, self._has_peers, self._clock = is_leader, has_peers, clock
        self._steps: deque[_Step] = deque(maxlen=TIMING_STEPS)
        self._began: float | None = None
        self._counted_until = clock()
        self._idle = self._own = self._paused = self._waited = 0.0
        self._pauses, self._loop = 0, threading.get_ident()
        self._is_preparing = self._has_dispatched = False
        self._work = _Work(clock())
        self._to_watch: queue.SimpleQueue[tuple[_Work, jax.Array]] = queue.SimpleQueue()
        if has_peers:
            threading.Thread(target=self._note_finishes, name="reslice-timer", daemon=True).start()
            threading.Thread(target=self._sample_loop, name="reslice-sampler", daemon=True).start()

    @property
    def is_waiting(self) -> bool:
        """Whether the devices have work that they have not finished."""
        return self._work.finished_at is None

    def _count_idle_time(self) -> None:
        now, finished_at = self._clock(), self._work.finished_at
        if self._has_peers and finished_at is not None and not self._pauses:
            idle = now - max(finished_at, self._counted_until)
            self._idle += idle
            # What the leader does after a step is logging, which any other leader would do too.
            self._own += idle if self._is_preparing or not self._is_leader else 0
        self._counted_until = now

    def _watch(self, outputs: Any) -> None:
        leaves = reversed(jax.tree.leaves(outputs)) if self._has_peers else ()
        array: Any = next((leaf for leaf in leaves if isinstance(leaf, jax.Array) and not leaf.is_deleted()), None)
        if array is not None and jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            array = jax.random.key_data(array)
        if array is None or array.is_ready():
            self._work = _Work(self._clock())
        else:
            self._work = _Work()
            self._to_watch.put((self._work, array))

    def _note_finishes(self) -> None:
        while True:
            work, array = self._to_watch.get()
            with suppress(RuntimeError, ValueError):  # It was donated, or the step failed, which the loop will find.
                array.block_until_ready()
            work.finished_at = self._clock()
            del array

    def _sample_loop(self) -> None:
        """A script may wait for a result anywhere, as in `float(loss)`. Only its stack tells that from work."""
        while True:
            step_seconds, began = self._steps[-1].seconds if self._steps else 0, time.monotonic()
            time.sleep(min(max(_MIN_SAMPLE_SECONDS, step_seconds / _SAMPLES_PER_STEP), _MAX_SAMPLE_SECONDS))
            if not self._pauses and _may_be_blocked(self._loop, has_work=self.is_waiting):
                self._waited += time.monotonic() - began

    def read_input(self, read: Callable[[], T]) -> T:
        self._count_idle_time()
        self._is_preparing = True
        batch = read()
        self._count_idle_time()
        return batch

    def dispatch(self, call: Callable[[], T]) -> T:
        self._count_idle_time()
        before, self._work = self._work, _Work()
        try:
            outputs = call()
        except BaseException:
            self._work = before
            raise
        self._is_preparing, self._has_dispatched = False, self._has_dispatched or not self._pauses
        self._watch(outputs)
        return outputs

    @contextmanager
    def paused(self) -> Iterator[None]:
        began, self._pauses = self._clock(), self._pauses + 1
        try:
            yield
        finally:
            self._pauses, self._counted_until = self._pauses - 1, self._clock()
            self._paused += 0 if self._pauses else self._counted_until - began

    def end_step(self, state_leaves: list[Any]) -> None:
        """A step of plain `jax.jit` is not seen until now, so of the time before it only the input is known."""
        if self._has_dispatched:
            self._count_idle_time()
        else:
            self._waited += self._clock() - self._counted_until  # Its call may have waited, and has no frame.
            self._watch(state_leaves)
        now = self._clock()
        if self._began is not None and not self._pauses:
            self._steps.append(_Step(max(0, now - self._began - self._paused), self._idle, self._own, self._waited))
        self._began = self._counted_until = now
        self._idle = self._own = self._paused = self._waited = 0.0
        self._is_preparing = self._has_dispatched = False

    def hold_up(self, state: Any) -> None:
        """Does as a slow input would."""
        if self.delay:
            self._watch(jax.block_until_ready(state))
            self.read_input(self._sleep_for_drill)

    def _sleep_for_drill(self) -> None:
        """In short naps, so that a hang ends when its drill is broken off."""
        began = time.monotonic()
        while (left := began + self.delay - time.monotonic()) > 0:
            time.sleep(min(left, _MAX_SAMPLE_SECONDS))

    def timing(self, probe_seconds: tuple[float, ...]) -> Timing | None:
        if len(self._steps) < TIMING_STEPS:
            return None
        seconds, idle, own, waited = map(sorted, zip(*self._steps, strict=True))
        return Timing(
            step_seconds=round(statistics.median_high(seconds), 6),
            idle_seconds=round(statistics.median_high(idle), 6),
            own_seconds=round(own[TIMING_STEPS // 4], 6),
            waited_seconds=round(statistics.median_high(waited), 6),
            probe_seconds=probe_seconds,
        )


def _may_be_blocked(thread: int, *, has_work: bool) -> bool:
    """An array's own `block_until_ready` has no frame, so a function that names it is taken to be in it."""
    if (frame := current_frames().get(thread)) is None:
        return False
    return "/jax/_src/" in frame.f_code.co_filename or (has_work and "block_until_ready" in frame.f_code.co_names)
