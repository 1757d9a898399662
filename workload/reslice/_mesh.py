"""Builds an epoch's mesh, and puts host data on it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding

from reslice._errors import ResliceError

SLICE_AXIS = "slice"
state_is_sharded = ContextVar("state_is_sharded", default=False)
"""Whether this epoch's state is sharded across slices. A function that is being traced cannot see that."""


def group_by_slice(devices: Sequence[jax.Device]) -> list[list[jax.Device]]:
    groups = defaultdict(list)
    for device in devices:
        groups[getattr(device, "slice_index", 0)].append(device)
    return [groups[index] for index in sorted(groups)]


def build_mesh(slices: Sequence[Sequence[jax.Device]], axes: Mapping[str, int]) -> Mesh:
    count = len(slices[0])
    if SLICE_AXIS in axes:
        raise ResliceError(f"mesh={dict(axes)}: leave out {SLICE_AXIS!r}, which Reslice puts in front")
    known = math.prod(size for size in axes.values() if size != -1)
    shape = [count // max(known, 1) if size == -1 else size for size in axes.values()]
    if list(axes.values()).count(-1) > 1 or min(shape) < 1 or math.prod(shape) != count:
        raise ResliceError(
            f"mesh={dict(axes)} does not fit the {count} devices of a slice: the sizes must multiply to"
            f" {count}, and at most one may be -1"
        )
    devices = np.stack([_arrange(shape, devices) for devices in slices])
    return Mesh(devices, (SLICE_AXIS, *axes), axis_types=(AxisType.Auto,) * devices.ndim)


def _arrange(shape: Sequence[int], devices: Sequence[jax.Device]) -> np.ndarray:
    """Gives each mesh axis whole axes of a TPU's torus if the sizes allow it, because that is faster."""
    with suppress(NotImplementedError):
        return mesh_utils.create_device_mesh(shape, devices)
    with suppress(TypeError):  # JAX misses a factor of some sizes, such as 28, and then finds no way to split.
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return np.array(devices).reshape(shape)  # Devices come host by host, so the last axis still joins neighbours.


def place(value: np.ndarray, sharding: NamedSharding) -> jax.Array:
    """`device_put` for a value that every host has, without the collective that checks that they agree."""
    return jax.make_array_from_callback(value.shape, sharding, lambda index: value[index])
