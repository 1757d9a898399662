"""Bounds the time that `with` and `finally` blocks get when `main` is left for a resize.

The head holds the snapshots, so it cannot be killed and started again as a trainer can. Instead, a block that
takes too long is interrupted with an exception, as Ctrl-C would do, and the blocks around it still run.
"""

import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import jax

from reslice._host.log import log
from reslice._host.threads import without_collection

SECONDS_AFTER_PAUSE = 10.0
"""A head on a spot node has 15 seconds in all."""
SECONDS_AFTER_FAILURE = 3.0
GIVE_UP_SECONDS = 60.0
"""How long interrupts may have no effect before it counts as a hang. Native code does not see them."""
_REPEAT_SECONDS = 1.0
_INTERRUPT = signal.SIGRTMIN + 2


class _Overdue(BaseException):
    """Not an `Exception`, so that a retry loop in a cleanup does not swallow it."""


class PhaseBrokenOff(BaseException):
    """Leaves `main` from inside a `run.phase` that would outlast the hosts that have the state."""


class CleanupWatchdog:
    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._can_interrupt = threading.current_thread() is threading.main_thread()
        self._in_main = False
        self._cause: BaseException | None = None
        self._paused = False
        self._due_at = self._interrupted_at = 0.0
        self._exit: SystemExit | None = None
        self._breaks_off = False
        if self._can_interrupt:
            signal.signal(_INTERRUPT, self._on_interrupt)

    def call(self, main: Callable[[Any], Any], run: Any) -> Any:
        """Calls `main`. If its cleanup is cut short, this raises what began the cleanup."""
        self._cause, self._paused, self._breaks_off = None, False, False
        try:
            try:
                self._in_main = True
                return main(run)
            finally:
                self._in_main = False
        except _Overdue as overdue:
            log.warning("interrupted a `with` or `finally` block that held up the resize", exc_info=overdue)
            raise self._cause or overdue from None
        finally:
            self._in_main, self._cause = False, None  # Its traceback would keep the old state on the devices.

    def begin(self, pause: BaseException) -> None:
        """`main` is about to be left by this exception, with the state safe."""
        if self._in_main and not self._paused:
            self._due_at, self._paused, self._cause = time.monotonic() + SECONDS_AFTER_PAUSE, True, pause

    def watch(self) -> bool:
        """Called by the watchdog. Interrupts an overdue cleanup. Returns True if interrupts keep having no effect."""
        now = time.monotonic()
        if not self._in_main:
            return False
        if not self._paused and (failure := self._slice_failure()) is not self._cause and not self._paused:
            self._due_at, self._cause = now + SECONDS_AFTER_FAILURE, failure
        if self._cause is None or now < self._due_at:
            return False
        if now - self._interrupted_at >= _REPEAT_SECONDS:
            self._interrupted_at = now
            self._interrupt()
        return now > self._due_at + GIVE_UP_SECONDS

    def exit(self, code: int) -> None:
        """Raises `SystemExit` in the script, wherever it is, so that its cleanup and its atexit handlers run."""
        self._exit = SystemExit(code)
        self._interrupt()

    def break_off(self) -> None:
        """Raises `PhaseBrokenOff` in `main`, unless that is being left already."""
        if self._in_main and self._cause is None:
            self._breaks_off = True
            self._interrupt()

    def _interrupt(self) -> None:
        if self._can_interrupt:
            signal.pthread_kill(self._thread, _INTERRUPT)

    def _on_interrupt(self, *_: object) -> None:
        if stop := self._exit:
            self._exit = None
            raise stop
        breaks_off, self._breaks_off = self._breaks_off, False
        if self._in_main and breaks_off and self._cause is None:
            self.begin(cause := PhaseBrokenOff())
            raise cause
        if self._in_main and self._cause is not None and time.monotonic() >= self._due_at:
            raise _Overdue

    def _slice_failure(self) -> BaseException | None:
        """The DATA_LOSS error that the script's thread is handling. Nothing else shows that its cleanup has begun."""
        with without_collection():  # A finalizer that let another thread start or end here would freeze the process.
            handled: Any = sys._current_exceptions().get(self._thread)
        error = handled[1] if isinstance(handled, tuple) else handled  # A tuple before Python 3.12.
        first = None
        while error is not None:
            first = error if is_data_loss(error) else first
            error = error.__context__
        return first


def is_data_loss(error: BaseException) -> bool:
    return isinstance(error, jax.errors.JaxRuntimeError) and "DATA_LOSS" in str(error)
