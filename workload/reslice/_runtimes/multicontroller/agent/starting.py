"""Tries again when an epoch's trainers fail to start JAX, as they may while the last one's devices are still busy.

JAX cannot be started twice in a process, and the ranks must start it together. So every agent replaces its trainer.
The epoch stays the same, so the operator counts no restart.
"""

import threading
import time
from collections.abc import Callable
from typing import Literal

from reslice._runtimes.multicontroller.peers.connection import PeerError
from reslice._runtimes.multicontroller.peers.rendezvous import RendezvousClient
from reslice.protocol import Directive

BACKOFF_SECONDS = (1.0, 2.0, 4.0, 8.0)
"""The pause after each failure of one host. One more failure than this costs the host."""
_POLL_SECONDS = 1.0


class StartAttempt:
    """Watches the board while this host's trainer joins. A start that is quick never asks it."""

    def __init__(self, directive: Directive, number: int, failures: int, changed: Callable[[], None]) -> None:
        """`failures` is how many attempts this host has spoiled since it last started JAX."""
        self.number, self.failures = number, failures
        self.error: str | None = None
        """Why this host's trainer failed, if it did."""
        self.outcome: Literal["retry", "unfit", "leader lost"] | None = None
        self._directive, self._changed = directive, changed
        self._news, self._closed = threading.Event(), False
        threading.Thread(target=self._watch, name="reslice-start", daemon=True).start()

    def fail(self, error: str) -> None:
        self.error = self.error or error
        self._news.set()

    def close(self) -> None:
        """The trainer has joined, or the epoch is over."""
        self._closed = True
        self._news.set()

    def _watch(self) -> None:
        board, topic = RendezvousClient(self._directive, self._directive.deadlines.heartbeat), f"retry/{self.number}"
        while self.outcome is None:
            self._news.wait(_POLL_SECONDS)
            if self._closed:
                return
            failed = self.error is not None
            try:
                if failed or board.is_raised(topic):
                    self._settle(board, topic)
            except PeerError:
                if failed:
                    self.outcome = "leader lost"
        self._changed()

    def _settle(self, board: RendezvousClient, topic: str) -> None:
        """Only the first host to fail is blamed, because its failure breaks the start of the others."""
        culprit, failures = board.propose(topic, (self._directive.rank, self.failures + 1))
        if culprit == self._directive.rank:
            self.failures = failures
        if failures <= len(BACKOFF_SECONDS):
            time.sleep(BACKOFF_SECONDS[failures - 1])
            self.outcome = "retry"
        elif culprit == self._directive.rank:
            self.outcome = "unfit"
        else:
            self._closed = True  # The culprit's pod exits, and the operator starts an epoch without it.
            self._news.set()
