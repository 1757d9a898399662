"""Asks slices whether they answer. pathwaysutils' probe has no deadline, so each runs in a thread of its own."""

import threading
import time
from collections.abc import Collection, Mapping, Sequence

import jax
from pathwaysutils.elastic import elastic

from reslice._host.log import log
from reslice.protocol import Deadlines

_QUEUED_STEPS = 2
"""`run.commit` reads each loss one step late, so the loop is at most this far ahead of the devices."""


class Prober:
    def __init__(self, slices: Mapping[int, Sequence[jax.Device]]) -> None:
        self.slices = slices
        self.busy: frozenset[int] = frozenset()
        """The slices that may have steps queued. A probe has to wait behind those."""
        self.lost_at: dict[int, float] = {}
        """When each slice last stopped answering."""
        # JAX compiles an executable for each checker and never frees it, so there is one for each slice.
        self._checkers = {index: elastic.DefaultSliceHealthChecker({index: slices[index]}) for index in slices}
        self._answers = dict.fromkeys(slices, False)
        self._answered_at = dict.fromkeys(slices, float("-inf"))
        self._in_flight: dict[int, float] = {}
        """When each probe that has not ended was started."""
        self._closed = False
        self._changed = threading.Condition()

    @property
    def answering(self) -> set[int]:
        """The slices that answered their last probe."""
        return {index for index, answered in self._answers.items() if answered}

    def probe(self, indexes: Collection[int], deadlines: Deadlines) -> set[int]:
        """Returns the slices among `indexes` that answer in time. A stuck probe is not started a second time."""
        with self._changed:
            probes = {} if self._closed else {index: self._start(index) for index in indexes}
            for index, started in probes.items():
                while self._in_flight.get(index) == started:
                    if (left := self._deadline(index, started, deadlines) - time.monotonic()) <= 0:
                        self._record(index, answered=False)
                        break
                    self._changed.wait(left)
            return self.answering & set(indexes)

    def close(self, timeout: float) -> None:
        """Waits for the probes in flight: a thread that leaves JAX while Python shuts down aborts the process."""
        with self._changed:
            self._closed = True
            self._changed.wait_for(lambda: not self._in_flight, timeout)

    def _start(self, index: int) -> float:
        if index not in self._in_flight:
            self._in_flight[index] = time.monotonic()
            threading.Thread(target=self._ask, args=(index,), name="reslice-probe", daemon=True).start()
        return self._in_flight[index]

    def _deadline(self, index: int, started: float, deadlines: Deadlines) -> float:
        """Busy slices run the same steps together, so the clock starts when the first of them has answered."""
        if index not in self.busy or not self._answers[index]:
            return started + deadlines.heartbeat
        answers = [self._answered_at[other] for other in self.busy if self._answered_at[other] >= started]
        return min([*answers, started + _QUEUED_STEPS * deadlines.step]) + deadlines.heartbeat

    def _ask(self, index: int) -> None:
        checker = self._checkers[index]
        try:
            answered = bool(elastic.get_active_slice_indices({index: self.slices[index]}, checker))
        except Exception as error:
            log.debug("slice %d failed its probe: %s", index, error)
            answered = False
        checker.results = {}  # The checker would keep an array on the slice until the next probe.
        with self._changed:
            self._record(index, answered=answered)
            del self._in_flight[index]
            self._changed.notify_all()

    def _record(self, index: int, *, answered: bool) -> None:
        if answered:
            self._answered_at[index] = time.monotonic()
        elif self._answers[index]:
            self.lost_at[index] = time.monotonic()
        self._answers[index] = answered
