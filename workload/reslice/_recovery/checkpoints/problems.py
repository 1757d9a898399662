"""Turns storage errors into strings ("problems"), so that ranks can exchange them and agree on an outcome."""

import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

import jax

from reslice._text import shorten

T = TypeVar("T")
_MAX_PROBLEM_LENGTH = 1000
_DAMAGE = re.compile(
    r"\b(DATA_LOSS|NOT_FOUND|OUT_OF_RANGE): "
    r"|\b(FAILED_PRECONDITION|INVALID_ARGUMENT): .*(decod|decompress|ZSTD|Truncated)"
    r"|^(JSONDecodeError|UnicodeDecodeError|WrongChecksum)"
)


class WrongChecksum(Exception):
    def __init__(self, path: str) -> None:
        super().__init__(f"the checksum of {path} is wrong")


def problem_of(work: Callable[[], object]) -> str | None:
    """Runs `work`, and describes its error, if any. A device failure is not a storage problem, and is raised."""
    try:
        work()
    except jax.errors.JaxRuntimeError:
        raise
    except Exception as error:
        return describe(error)
    return None


def describe(error: Exception) -> str:
    return shorten(f"{type(error).__name__}: {error}", _MAX_PROBLEM_LENGTH)


def shows_damage(problem: str) -> bool:
    """Whether the store answered with wrong data. After any other failure, the checkpoint may still be good."""
    return bool(_DAMAGE.search(problem))


def first_problem(problems: Sequence[str | None]) -> str | None:
    return next(filter(None, problems), None)


def in_background(work: Callable[[], T]) -> Future[T]:
    """A daemon thread, because a store that hangs must not keep a failed script from exiting."""
    future: Future[T] = Future()
    pending = [work]

    def run() -> None:
        try:
            # Release the closure first: a daemon thread that frees arrays while Python exits aborts the process.
            future.set_result(pending.pop()())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="reslice-checkpoint", daemon=True).start()
    return future
