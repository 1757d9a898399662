"""Patches JAX and pathwaysutils as a sandbox pod imports them, so that the SDK needs no code for the sandbox."""

import functools
import importlib.abc
import importlib.machinery
import os
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

Patch = Callable[[Any], None]


class _AfterImport(importlib.abc.MetaPathFinder):
    """Patching lazily leaves a script free to configure JAX before it imports it."""

    def __init__(self, patches: dict[str, Patch]) -> None:
        self._patches = patches

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in self._patches else None
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                self._patches[name](module)

            loader.exec_module = execute_and_patch
        return spec


def _keep_gloo_on_loopback(jaxlib: Any) -> None:
    """By default it listens on whatever address the machine's name resolves to."""
    jaxlib.make_gloo_tcp_collectives = functools.partial(jaxlib.make_gloo_tcp_collectives, hostname="127.0.0.1")


def _simulate_slices(_elastic: Any) -> None:
    from reslice_sandbox.pods.slices import simulate

    simulate(
        os.environ["RESLICE_SANDBOX_PATHWAYS"],
        int(os.environ.get("RESLICE_SANDBOX_SLICE_SHIFT", "1")),
    )


def install() -> None:
    # Pods here share a few cores. gloo's I/O thread would preempt the holder of a lock and then spin on it,
    # which makes a collective four times slower.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    patches: dict[str, Patch] = {"jaxlib._jax": _keep_gloo_on_loopback}
    if "RESLICE_SANDBOX_PATHWAYS" in os.environ:
        patches["pathwaysutils.elastic.elastic"] = _simulate_slices
    sys.meta_path.insert(0, _AfterImport(patches))
