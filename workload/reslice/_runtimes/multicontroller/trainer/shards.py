"""Copies this host's shards of the state between its devices and one flat buffer."""

import hashlib
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jax
import numpy as np

from reslice._state.layout import Layout

_ALIGNMENT = 64
_PARALLEL_FROM = 8 << 20
_THREADS = 4


@dataclass(frozen=True)
class _Shard:
    leaf: int
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    devices: list[jax.Device]
    """The local devices that hold it. It is stored once."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, buffer: memoryview | np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, buffer, self.offset)


class Shards:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._shards: list[_Shard] = []
        self.size = 0
        digest = hashlib.sha256()
        for number, leaf in enumerate(layout.arrays):
            raw, holders = leaf.raw, dict[tuple[int, ...], list[jax.Device]]()
            for device, index in raw.sharding.addressable_devices_indices_map(raw.shape).items():
                holders.setdefault(tuple(part.start or 0 for part in index), []).append(device)
            shape = raw.sharding.shard_shape(raw.shape)
            for corner in sorted(holders):
                self._shards.append(_Shard(number, self.size, shape, raw.dtype, holders[corner]))
                self.size += -(-self._shards[-1].nbytes // _ALIGNMENT) * _ALIGNMENT
            digest.update(repr((leaf.path, leaf.description, shape, sorted(holders))).encode())
        self.digest = digest.hexdigest()[:16]

    def store(self, arrays: Sequence[jax.Array], buffer: memoryview) -> None:
        local = [{shard.device: shard.data for shard in array.addressable_shards} for array in arrays]
        sources = [local[shard.leaf][shard.devices[0]] for shard in self._shards]
        for source in sources:
            source.copy_to_host_async()
        _copy([(shard.view(buffer), np.asarray(source)) for shard, source in zip(self._shards, sources, strict=True)])

    def load(self, buffer: memoryview) -> list[jax.Array]:
        pieces: list[list[jax.Array]] = [[] for _ in self._layout.arrays]
        with jax.set_mesh(None):
            for shard in self._shards:
                kind = self._layout.arrays[shard.leaf].raw.sharding.memory_kind
                pieces[shard.leaf] += [_put(shard.view(buffer), device, kind) for device in shard.devices]
        arrays = [
            jax.make_array_from_single_device_arrays(leaf.raw.shape, leaf.raw.sharding, parts)
            for leaf, parts in zip(self._layout.arrays, pieces, strict=True)
        ]
        return list(jax.block_until_ready(arrays))


def _put(source: np.ndarray, device: jax.Device, memory_kind: str | None) -> jax.Array:
    """On CPU, the first put aliases the slot: the next snapshot would overwrite it, and no step could be donated it."""
    array: jax.Array = jax.device_put(source, jax.sharding.SingleDeviceSharding(device, memory_kind=memory_kind))
    return jax.device_put(array, array.sharding, may_alias=False) if device.platform == "cpu" else array


def _copy(pairs: list[tuple[np.ndarray, np.ndarray]]) -> None:
    """One thread does not fill the memory bus."""
    large: list[tuple[np.ndarray, np.ndarray]] = []
    for target, source in pairs:
        if target.nbytes < _PARALLEL_FROM // 8 or not source.flags.c_contiguous:
            np.copyto(target, source)
        else:
            parts = -(-target.nbytes // _PARALLEL_FROM)
            large += zip(
                np.array_split(target.reshape(-1), parts),
                np.array_split(source.reshape(-1), parts),
                strict=True,
            )
    if large:
        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(lambda pair: np.copyto(*pair), large))
