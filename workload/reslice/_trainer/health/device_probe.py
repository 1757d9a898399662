"""Times a small program on this host's devices. It has no collective, so no other host can slow it."""

import math
import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from reslice._host.errors import is_out_of_memory
from reslice.protocol import TIMING_PROBES

_MIN_SECONDS = 0.04
"""A probe is one call that takes this long or up to twice that, so that waiting for the GIL or a core adds little."""
_SECONDS_APART = 16.0
_CPU_ELEMENTS, _ACCELERATOR_ELEMENTS = 1 << 12, 1 << 22


def _work(values: jax.Array, rounds: jax.Array) -> jax.Array:
    """It has no matrix product, because GPUs tune those together with the other hosts."""

    def one_round(_: jax.Array, x: jax.Array) -> jax.Array:
        for _turn in range(16):
            x = jnp.sin(x) + 1
        return x

    result: jax.Array = jax.lax.fori_loop(0, rounds, one_round, values)
    return result


class DeviceProbe:
    def __init__(self, devices: Sequence[jax.Device], clock: Callable[[], float] = time.monotonic) -> None:
        self._devices, self._clock = devices, clock
        self.seconds: tuple[float, ...] = ()
        """What one round took in each of the last few probes."""
        self._chances, self._last_chance_at, self._rounds = 0, clock(), 1
        self._has_room = True

    @cached_property
    def _program(self) -> Callable[[np.int32], jax.Array]:
        elements = _CPU_ELEMENTS if self._devices[0].platform == "cpu" else _ACCELERATOR_ELEMENTS
        with jax.set_mesh(mesh := Mesh(np.array(self._devices), "local")):
            values = jax.device_put(np.ones(elements, np.float32), NamedSharding(mesh, PartitionSpec()))
            program = partial(jax.jit(_work).lower(values, np.int32(1)).compile(), values)
        program(np.int32(1)).block_until_ready()
        return program

    def run_if_due(self) -> None:
        """Called by all hosts at the same steps, with idle devices. A power of two keeps their probes together."""
        interval, self._chances = max(self._clock() - self._last_chance_at, 1e-3), self._chances + 1
        if self._has_room and self._chances % 2 ** max(0, math.ceil(math.log2(_SECONDS_APART / interval))) == 0:
            try:
                while (seconds := self._time_once()) < _MIN_SECONDS:
                    self._rounds *= 2
                self.seconds = (*self.seconds, round(seconds / self._rounds, 8))[-TIMING_PROBES:]
            except (RuntimeError, ValueError) as error:
                if not is_out_of_memory(error):
                    raise
                self._has_room = False
        self._last_chance_at = self._clock()

    def _time_once(self) -> float:
        program, began = self._program, time.monotonic()
        program(np.int32(self._rounds)).block_until_ready()
        return time.monotonic() - began
