"""Warns, once for each case, of non-finite leaves, untied weights and static data that a resume would reset."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from reslice._state import inspection
from reslice._state.flat import FlatState, Health, NonFinite, StateMetadata
from reslice._state.layout import Layout, Leaves

_MAX_PATHS_SHOWN = 3


def format_paths(paths: Iterable[str]) -> str:
    names = list(paths)
    more = len(names) - _MAX_PATHS_SHOWN
    return ", ".join(names[:_MAX_PATHS_SHOWN]) + f" and {more} more" * (more > 0)


class StateMonitor:
    def __init__(self, layout: Layout, warn: Callable[[str, str], None], searcher: inspection.Searcher) -> None:
        self._layout, self._warn, self._searcher = layout, warn, searcher
        self._health: Health | None = None
        self._unexplained: set[str] = set()
        """The leaves whose sums have not been finite, in a search that could not tell why."""
        self._static: Any = None

    @property
    def health(self) -> Health | None:
        """As of the last state that was examined."""
        return self._health

    def resume(self, flat: FlatState) -> Health:
        self._health = flat.metadata.health or self._health_of_format_1(flat)
        return self._health

    def _health_of_format_1(self, flat: FlatState) -> Health:
        """Format 1 does not record which leaves `init` made non-finite, so `init` is run for those in question."""
        layout, found = self._layout, self._non_finite(flat)
        indexes = [index for index, leaf in enumerate(layout.arrays) if leaf.path in found]
        arrays = layout.initial_arrays(indexes) if indexes else []
        from_init = inspection.non_finite([layout.arrays[index] for index in indexes], arrays)
        return Health(from_init=from_init | self._non_finite_values(layout.initial_metadata))

    def examine(self, flat: FlatState) -> FlatState:
        """All hosts must call this together. Unless the run has resumed, the first state must be `init`'s."""
        return self._with_health(flat, self._non_finite(flat))

    def start_examining(self, flat: FlatState) -> Callable[[], FlatState]:
        """Like `examine`, but only the function that it returns waits for the devices. Call that before the next.

        A leaf that has newly become non-finite makes this state suspect, and is reported with the next one.
        """
        known = {*self._unexplained, *(self._health.from_init | self._health.since if self._health else ())}
        search = self._searcher.start(flat.arrays, known)

        def examined() -> FlatState:
            found, unexplained = search()
            self._unexplained |= unexplained
            found |= self._non_finite_values(flat.metadata)
            return replace(self._with_health(flat, found), examined=not unexplained)

        return examined

    def _with_health(self, flat: FlatState, found: dict[str, NonFinite]) -> FlatState:
        before = self._health or Health(from_init=found)
        self._health = before.after(flat.step, found)
        reported = set(before.reported)
        if new := [path for path in self._health.since if path not in reported]:
            kinds = " or ".join(sorted({found[path] for path in new}))
            self._warn(
                "NonFiniteState",
                f"by step {flat.step}, {format_paths(new)} in the state had turned to {kinds}. Training continues,"
                " and if there is a checkpoint from before that, the last one is never pruned",
            )
        return replace(flat, metadata=flat.metadata.updated(health=self._health))

    def _non_finite(self, flat: FlatState) -> dict[str, NonFinite]:
        return self._searcher.search(flat.arrays) | self._non_finite_values(flat.metadata)

    def _non_finite_values(self, metadata: StateMetadata) -> dict[str, NonFinite]:
        found: dict[str, NonFinite] = {}
        for position, value in self._layout.values(metadata).items():
            inexact = isinstance(value, np.generic | np.ndarray) and jnp.issubdtype(value.dtype, jnp.inexact)
            if (inexact or isinstance(value, float | complex)) and not np.isfinite(value).all():
                found[self._layout.paths[position]] = "NaN" if np.isnan(value).any() else "infinity"
        return found

    def on_first_commit(self, leaves: Leaves) -> None:
        self._static = self._static_part(leaves)
        if untied := [path for path in self._layout.ties if path not in leaves.ties]:
            self._warn(
                "WeightsUntied",
                f"init ties {untied[0]} to {self._layout.ties[untied[0]]}, but the committed state has two objects"
                " there, which train separately. jax.jit and run.jit untie them; use nnx.jit, or keep"
                " nnx.split's state",
            )

    def check_static_data(self, leaves: Leaves) -> None:
        if self._static is not None and self._static_part(leaves) != self._static:
            self._static = None
            self._warn(
                "StaticDataChanged",
                "a function or a static field of the state, such as a plain attribute of an NNX module, changes during"
                " training. It is not saved, so a resize resets it; make it a leaf, such as an nnx.Variable",
            )

    def _static_part(self, leaves: Leaves) -> Any:
        """What a restore takes from `init`: the structure, and each leaf that is callable with its attributes."""
        functions = [leaves.values[i] for i in self._layout.initial_values if callable(leaves.values[i])]
        attributes = [getattr(function, "__dict__", {}).values() for function in functions]
        plain = [repr(value) for values in attributes for value in values if isinstance(value, int | float | str)]
        return leaves.treedef, functions, plain
