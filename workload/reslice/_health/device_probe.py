"""Times a small program on this host's devices. It has no collective, so no other host can slow it."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from reslice._errors import is_out_of_memory
from reslice.protocol import TIMING_PROBES

_SHARE_OF_TIME = 0.005
_MAX_SECONDS = 0.1
_CPU_SIZE, _ACCELERATOR_SIZE = (1 << 12, 8), (1 << 19, 64)
"""Elements and rounds, for well under a millisecond of work."""


def _work(rounds: int, values: jax.Array) -> jax.Array:
    """It has no matrix product, because GPUs tune those together with the other hosts."""
    result: jax.Array = jax.lax.fori_loop(0, rounds, lambda _, x: jnp.sin(x) + 1, values)
    return result


class DeviceProbe:
    def __init__(self, devices: Sequence[jax.Device]) -> None:
        self._devices = devices
        self._results: deque[float] = deque(maxlen=TIMING_PROBES)
        self._ran_at = time.monotonic()
        self._has_room = True

    @property
    def seconds(self) -> tuple[float, ...]:
        """What one run took in each of the last few probes."""
        return tuple(self._results)

    @cached_property
    def _program(self) -> Callable[[], jax.Array]:
        elements, rounds = _CPU_SIZE if self._devices[0].platform == "cpu" else _ACCELERATOR_SIZE
        with jax.set_mesh(mesh := Mesh(np.array(self._devices), "local")):
            values = jax.device_put(np.ones(elements, np.float32), NamedSharding(mesh, PartitionSpec()))
            program = partial(jax.jit(partial(_work, rounds)).lower(values).compile(), values)
        program().block_until_ready()
        return program

    def run(self) -> None:
        """The devices must be idle. Longer steps get a longer probe, so that it also meets a stall that recurs."""
        budget = min(_MAX_SECONDS, _SHARE_OF_TIME * (time.monotonic() - self._ran_at))
        if not self._has_room or budget < min(_MAX_SECONDS, min(self._results, default=0)):
            return
        try:
            program, began, runs = self._program, time.monotonic(), 0
            while not runs or time.monotonic() - began < budget:
                program().block_until_ready()
                runs += 1
        except (RuntimeError, ValueError) as error:
            if not is_out_of_memory(error):
                raise
            self._has_room = False
            return
        self._ran_at = time.monotonic()
        self._results.append(round((self._ran_at - began) / runs, 7))
