"""Keeps what tracing has found in the agents, so that a recovery can use it at once and check it afterwards."""

import hashlib
import random
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from reslice._log import log
from reslice._runtimes.multicontroller.compile.background import Background
from reslice._runtimes.multicontroller.compile.executables import Executables
from reslice._runtimes.multicontroller.compile.reach import Reach
from reslice._state.tracing import TracedState, trace

_TRACE_SETTINGS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
)


class Trace:
    """The stored result of tracing one function. Make it before the function is traced, which may change things."""

    def __init__(self, store: Executables, *roots: Any) -> None:
        self._store, self._roots, self._reach = store, roots, Reach(*roots)
        self._settings = [jax.config.values.get(name) for name in _TRACE_SETTINGS]
        self._generators = _global_generators()

    def _key(self, conditions: object) -> str:
        return hashlib.sha256(repr((self._reach.digest, self._settings, conditions)).encode()).hexdigest()

    def recall(self, conditions: object) -> Any:
        """What was kept under the same conditions, or None."""
        if self._reach.digest and (data := self._store.stored_anywhere(self._key(conditions))):
            with suppress(Exception):  # It may name a class that an edit has removed.
                return self._reach.loads(data)
        return None

    def is_skippable(self) -> bool:
        """Call it right after tracing. A script may count on what that does, such as setting a nonlocal variable."""
        digest = self._reach.digest
        return digest is not None and digest == Reach(*self._roots).digest and self._generators == _global_generators()

    def keep(self, conditions: object, result: Any, is_repeatable: Callable[[], bool] = lambda: True) -> bool:
        """A result that holds something which another process cannot name, such as a local function, is not kept.

        Nor is one that this thread cannot trace alike, since it would fail its check after every resize.
        """
        try:
            data = self._reach.dumps(result)
            if self._reach.loads(data) == result and is_repeatable():
                self._store.store(self._key(conditions), data)
                return True
        except Exception as error:
            log.debug("a resize will trace again, because the result of tracing cannot be kept: %s", error)
        return False


def _global_generators() -> object:
    return random.getstate(), repr(np.random.get_state()[2:]), np.random.get_state()[1].tobytes()  # type: ignore[index]


def trace_state(
    init: Callable[[], Any], mesh: Mesh, store: Executables, background: Background, *, recall: bool, keep: bool
) -> TracedState:
    stored = Trace(store, init)
    recalled: TracedState | None = stored.recall("init") if recall else None
    traced = recalled or trace(init)

    def is_unchanged() -> bool:
        with jax.set_mesh(mesh):
            return trace(init).restores_like(traced)

    if recalled:
        background.check("the function that was given to run.restore", is_unchanged)
    if keep and (recalled or stored.is_skippable()):
        background.defer(lambda: stored.keep("init", traced, lambda: recalled is not None or is_unchanged()))
    return traced
