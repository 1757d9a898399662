"""Tracing and compiling that the first step after a resize does not wait for."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import NoReturn

from reslice._errors import StaleProgram

_THREAD = "reslice-compile"


class Background:
    """Nothing runs before `start` or `confirm`, since it would take the interpreter from the recovery."""

    def __init__(self) -> None:
        self._worker = ThreadPoolExecutor(1, _THREAD)
        self._lock = threading.Lock()
        self._waiting_checks: list[Callable[[], None]] = []
        self._waiting_work: list[Callable[[], object]] = []
        self._checks: list[Future[None]] = []
        self.unconfirmed: list[Callable[..., object]] = []
        """The functions of `run.jit` that have run untraced, and of whose results nothing has been kept yet."""

    def check(self, what: str, is_unchanged: Callable[[], bool]) -> None:
        self._waiting_checks.append(partial(copy_context().run, _check, what, is_unchanged))

    def defer(self, work: Callable[[], object]) -> None:
        self._waiting_work.append(partial(copy_context().run, work))

    def start(self) -> None:
        """Also raises `StaleProgram` if a check has failed by now."""
        for check in self._start_checks():
            if check.done():
                check.result()
        while self._waiting_work:
            self._worker.submit(self._waiting_work.pop(0))

    def confirm(self) -> None:
        """Waits for all checks, and raises `StaleProgram` if one has failed."""
        if not threading.current_thread().name.startswith(_THREAD):
            for check in self._start_checks():
                check.result()
            self.unconfirmed.clear()

    def distrust(self, why: str) -> NoReturn:
        """For a change that a check may have come too late to see. From now on `confirm` fails too."""
        failed, error = Future[None](), _stale(why)
        failed.set_exception(error)
        with self._lock:
            self._checks.append(failed)
        raise error

    def _start_checks(self) -> list[Future[None]]:
        with self._lock:
            while self._waiting_checks:
                self._checks.append(self._worker.submit(self._waiting_checks.pop(0)))
            return self._checks.copy()

    def close(self, *, finish: bool = False) -> None:
        self._worker.shutdown(cancel_futures=not finish)


def _check(what: str, is_unchanged: Callable[[], bool]) -> None:
    try:
        problem = None if is_unchanged() else "traces to something else than it did before the resize"
    except Exception as error:
        problem = f"cannot be traced in the background ({error!r})"
    if problem:
        raise _stale(f"{what} {problem}")


def _stale(why: str) -> StaleProgram:
    return StaleProgram(f"{why}, so the steps since the resize are taken again")
