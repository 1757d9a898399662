"""Asks slices whether they answer. pathwaysutils' probe has no deadline, so each runs in a thread of its own."""

import threading
import time
from collections.abc import Collection, Mapping, Sequence

import jax
from pathwaysutils.elastic import elastic

from reslice._log import log


class Prober:
    def __init__(self, slices: Mapping[int, Sequence[jax.Device]]) -> None:
        self.slices = slices
        self._answers = dict.fromkeys(slices, False)
        self._probes: dict[int, tuple[threading.Thread, float]] = {}
        self._lock = threading.Lock()

    @property
    def answering(self) -> set[int]:
        """As of each slice's last probe."""
        return {index for index, answered in self._answers.items() if answered}

    def probe(self, indexes: Collection[int], timeout: float) -> set[int]:
        """Those of `indexes` that answer in time. A probe that is stuck is not started a second time."""
        with self._lock:
            for index in indexes:
                if index not in self._probes or not self._probes[index][0].is_alive():
                    thread = threading.Thread(target=self._ask, args=(index,), name="reslice-probe", daemon=True)
                    self._probes[index] = thread, time.monotonic()
                    thread.start()
            probes = {index: self._probes[index] for index in indexes}
        for index, (thread, started) in probes.items():
            thread.join(max(0.0, started + timeout - time.monotonic()))
            if thread.is_alive():
                self._answers[index] = False
        return self.answering & set(indexes)

    def _ask(self, index: int) -> None:
        try:
            self._answers[index] = bool(elastic.get_active_slice_indices({index: self.slices[index]}))
        except Exception as error:
            log.debug("slice %d failed its probe: %s", index, error)
            self._answers[index] = False
