"""Background work that must not keep a failed script from exiting, however long a store or a peer hangs."""

import ast
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import NoReturn, TypeVar

T = TypeVar("T")
_pausing = threading.Lock()


def in_background(work: Callable[[], T], name: str = "background") -> Future[T]:
    future: Future[T] = Future()
    pending = [work]

    def run() -> None:
        try:
            # Release the closure first: a daemon thread that frees arrays while Python exits aborts the process.
            future.set_result(pending.pop()())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=f"reslice-{name}", daemon=True).start()
    return future


def wait_to_be_killed() -> NoReturn:
    """The agent ends this process. Exiting would run JAX's shutdown barrier, and abort the other ranks."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    while True:
        threading.Event().wait()


@contextmanager
def without_collection() -> Iterator[None]:
    """For calls into which Python 3.11 must not let another thread, as it does when it collects garbage in them."""
    with _pausing:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


def parse(source: str | bytes) -> ast.Module:
    with without_collection():  # Python 3.11 raises SystemError if another thread parses meanwhile.
        return ast.parse(source)
