"""Reports a host that leaves `main` while the others keep training. They would otherwise hang until a deadline."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from reslice._control import events
from reslice._errors import ResliceError
from reslice._runtimes.multicontroller.peers.connection import PeerError
from reslice._runtimes.multicontroller.peers.messages import PeerMessage
from reslice._runtimes.multicontroller.peers.rendezvous import RendezvousClient
from reslice.protocol import Directive, Fault

_TOPIC = "left"
_WATCH_AFTER_SECONDS = 1.0
"""A recovery should not have to compete with one more connection from every host."""
_POLL_SECONDS = 0.1
_SLOW_STEP_FACTOR = 10
_CALL_TIMEOUT = 2.0
_BATCH_TIMEOUT = 30.0
_REMEDY = (
    "All hosts must leave the loop at the same step, so decide from the state or the loss, and never from a"
    " host's own clock, files or run.is_leader"
)


class Position(PeerMessage):
    """How far a host has come. All hosts pass through the same positions."""

    host: str
    step: int
    agreements: int
    calls: int


class EarlyExitWatch:
    """Follows this host's loop, and compares it with the position at which the first host left `main`.

    Work that needs no other host, such as the leader's export after the loop, is no fault however long it takes.
    """

    def __init__(
        self, rendezvous: RendezvousClient, directive: Directive, report: Callable[[events.Event], None]
    ) -> None:
        self._rendezvous, self._report, self._step_deadline = rendezvous, report, directive.deadlines.step
        index, host = divmod(directive.rank or 0, directive.hosts_per_slice)
        self._host = f"host {host} of slice {directive.slices[index]}"
        self._step = self._agreements = self._calls = 0
        self._batch_step: int | None = None
        """The step at which the loop's body took the batch that it holds."""
        self._uses_batches = self._in_user_phase = False
        self._longest_step = 0.0
        self._active_at = time.monotonic()
        self._committed_at: float | None = None
        self._loop_thread, self._done = threading.get_ident(), threading.Event()
        if len(directive.slices) * directive.hosts_per_slice > 1:
            threading.Thread(target=self._watch, name="reslice-early-exit", daemon=True).start()

    @property
    def in_batch(self) -> bool:
        return self._batch_step is not None

    def note_batch(self, held: bool) -> None:
        self._batch_step, self._uses_batches = self._step if held else None, True
        self._active_at = time.monotonic()

    def note_step(self, step: int) -> None:
        now = time.monotonic()
        if self._committed_at is not None:
            self._longest_step = max(self._longest_step, now - self._committed_at)
        self._step, self._committed_at, self._active_at = step, now, now

    def note_event(self, event: events.Event) -> None:
        if isinstance(event, events.Restored):
            self._step = event.step
        elif isinstance(event, events.Entered):
            self._in_user_phase, self._active_at = event.phase == "user", time.monotonic()

    def note_agreement(self) -> None:
        """Counts only the loop's own. Those of other threads, such as a checkpoint's, come at no fixed position."""
        self._agreements += threading.get_ident() == self._loop_thread

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Counts the calls of `run.jit` functions, but not one that is refused, for example for its local arrays."""
        self._calls, self._active_at = self._calls + 1, time.monotonic()
        try:
            yield
        except BaseException:
            self._calls -= 1
            raise

    def stop(self) -> None:
        self._done.set()

    def leave(self, step: int) -> None:
        """Waits until every host has left `main`, so that no final save can mix the shards of different steps."""
        self.stop()
        own = Position(host=self._host, step=step, agreements=self._agreements, calls=self._calls)
        first = Position.model_validate(self._rendezvous.propose(_TOPIC, own.model_dump()))
        if first.step != step:
            raise ResliceError(_describe(first, f"{self._host} left it after step {step}"))
        self._rendezvous.agree("all left", None, len)

    def _watch(self) -> None:
        if self._done.wait(_WATCH_AFTER_SECONDS):
            return
        with suppress(PeerError):  # The epoch is over.
            first = Position.model_validate(self._rendezvous.await_proposal(_TOPIC))
            while not self._done.wait(_POLL_SECONDS):
                if (evidence := self._evidence_of_training(first)) and not self._done.is_set():
                    message = _describe(first, f"{self._host} {evidence}")
                    self._report(events.Faulted(fault=Fault(kind="error", message=message)))
                    return

    def _evidence_of_training(self, first: Position) -> str | None:
        if self._step > first.step:
            return f"went on to step {self._step}"
        if self._agreements > first.agreements:
            return "is waiting for it"
        idle = time.monotonic() - self._active_at
        if self._step < first.step or idle < min(_SLOW_STEP_FACTOR * self._longest_step, self._step_deadline / 2):
            return None
        if self._calls > first.calls and (self.in_batch or not self._uses_batches) and idle > _CALL_TIMEOUT:
            return "is waiting for it in a function of run.jit"
        # A batch that is merely held proves little: the leader may be exporting before it breaks out of the loop.
        # Where steps go through run.jit, the test above finds the fault, so this one only replaces the hang report.
        timeout = 0.9 * self._step_deadline if self._calls else _BATCH_TIMEOUT
        if self._batch_step == first.step == self._step and not self._in_user_phase and idle > timeout:
            return f"has been in the next step for {idle:.0f} s (if that is slow work of its own, use run.phase)"
        return None


def _describe(first: Position, other: str) -> str:
    return f"{first.host} left main() after step {first.step}, but {other}. {_REMEDY}"
