"""Checks the state on the devices: which arrays are not finite, and whether their replicas agree.

Every device reads its own copy, so all hosts must call these together, and all get the same answer.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from reslice._state.flat import NonFinite
from reslice._state.layout import ArrayLeaf

_ARRAYS_PER_PROGRAM = 64
"""The most arrays in one program. Compile time grows faster than linearly with their number."""
_KINDS: dict[int, NonFinite] = {1: "infinity", 2: "NaN"}
_Measure = Callable[..., jax.Array]
"""Takes a group of arrays, and has an entry for each."""
_Started = list[tuple[list[int], jax.Array]]
"""Groups of arrays by their indexes, each with a result that the devices may still be computing."""


def non_finite(leaves: Sequence[ArrayLeaf], arrays: Sequence[jax.Array]) -> dict[str, NonFinite]:
    """Maps the path of each non-finite array to its kind. An array with both kinds counts as NaN."""
    return Searcher(leaves).search(arrays)


class Findings(NamedTuple):
    non_finite: dict[str, NonFinite]
    unexplained: set[str]
    """The leaves whose sum is not finite, and which had no second pass."""


class Searcher:
    def __init__(self, leaves: Sequence[ArrayLeaf], jit: Callable[..., Callable[..., Any]] | None = None) -> None:
        """A runtime's own `jit` keeps the programs across a resize."""
        self._leaves, self._jit = leaves, jit
        self._programs: dict[Any, Callable[..., Any]] = {}

    def search(self, arrays: Sequence[jax.Array]) -> dict[str, NonFinite]:
        leaves = self._leaves
        suspects = _suspects(_start(_non_finite_sums, leaves, arrays, _inexact(leaves), self._run))
        return _kinds(leaves, _read(_start(_worst_values, leaves, arrays, suspects, self._run)))

    def start(self, arrays: Sequence[jax.Array], known: Collection[str]) -> Callable[[], Findings]:
        """Does not wait for the devices. The arrays may be donated at once, and any thread may wait for the result.

        Telling NaN from infinity and from a sum that overflows takes a second pass, which only `known` leaves get.
        """
        leaves = self._leaves
        sums = _start(_non_finite_sums, leaves, arrays, _inexact(leaves), self._run)
        worst = _start(
            _worst_values, leaves, arrays, [i for i in _inexact(leaves) if leaves[i].path in known], self._run
        )

        def findings() -> Findings:
            levels = _read(worst)
            return Findings(_kinds(leaves, levels), {leaves[i].path for i in _suspects(sums) if i not in levels})

        return findings

    def _run(
        self, measure: _Measure, mesh: Mesh, specs: tuple[PartitionSpec, ...], arrays: tuple[jax.Array, ...]
    ) -> Any:
        if self._jit is None:
            return _on_each_device(measure, mesh, specs, arrays)
        key = measure, specs, tuple((array.shape, array.dtype) for array in arrays)
        if key not in self._programs:  # It takes the current mesh, so that it can be compiled ahead for another.
            self._programs[key] = self._jit(
                lambda *group: _each(measure, jax.sharding.get_abstract_mesh(), specs, group)
            )
        return self._programs[key](*arrays)


def _inexact(leaves: Sequence[ArrayLeaf]) -> list[int]:
    return [index for index, leaf in enumerate(leaves) if jnp.issubdtype(leaf.raw.dtype, jnp.inexact)]


def _suspects(sums: _Started) -> list[int]:
    return [index for index, found in _read(sums).items() if found]


def _kinds(leaves: Sequence[ArrayLeaf], levels: dict[int, np.ndarray]) -> dict[str, NonFinite]:
    return {leaves[index].path: _KINDS[int(level)] for index, level in sorted(levels.items()) if level}


@dataclass(frozen=True)
class Unified:
    arrays: list[jax.Array]
    checksums: list[int]
    differing: list[str]
    """The leaves whose replicas did not agree."""


def unify_replicas(leaves: Sequence[ArrayLeaf], arrays: Sequence[jax.Array]) -> Unified:
    """Where replicas differ, takes the most common one. Otherwise a checkpoint would mix parts of several."""
    arrays, sums = list(arrays), _checksums_by_replica(leaves, arrays, range(len(leaves)))
    differing = [index for index, replicas in sorted(sums.items()) if (replicas != replicas[0]).any()]
    for index in differing:
        replicas, sharding = [replica.tobytes() for replica in sums[index]], leaves[index].raw.sharding
        ((common, _),) = Counter(replicas).most_common(1)
        broadcast = jax.jit(_broadcast, static_argnums=(0, 1), out_shardings=sharding)
        arrays[index] = broadcast(sharding, replicas.index(common), arrays[index])
    sums |= _checksums_by_replica(leaves, arrays, differing)
    checksums = [int(sums[index][0].sum(dtype=np.uint32)) if index in sums else 0 for index in range(len(leaves))]
    return Unified(arrays, checksums, [leaves[index].path for index in differing])


def host_checksum(array: np.ndarray) -> int:
    """The same as `_checksum`, on the host. The checksums of an array's parts add up to its own, modulo 2**32."""
    array = np.ascontiguousarray(array).reshape(-1)
    if jnp.issubdtype(array.dtype, jnp.inexact) or array.dtype.itemsize >= 4:
        return int(array.view(f"u{min(4, array.dtype.itemsize)}").sum(dtype=np.uint32))
    return int(array.astype(np.int32).view(np.uint32).sum(dtype=np.uint32))


def _measure(
    measure: _Measure, leaves: Sequence[ArrayLeaf], arrays: Sequence[jax.Array], indexes: Sequence[int]
) -> dict[int, np.ndarray]:
    return _read(_start(measure, leaves, arrays, indexes, _on_each_device))


def _start(
    measure: _Measure,
    leaves: Sequence[ArrayLeaf],
    arrays: Sequence[jax.Array],
    indexes: Sequence[int],
    run: Callable[..., jax.Array],
) -> _Started:
    """Empty arrays are left out."""
    results = []
    for group in _groups(leaves, [index for index in indexes if leaves[index].raw.size]):
        shardings = [leaves[index].raw.sharding for index in group]
        specs = tuple(sharding.spec for sharding in shardings)
        results.append((group, run(measure, shardings[0].mesh, specs, tuple(arrays[i] for i in group))))
    return results


def _read(results: _Started) -> dict[int, np.ndarray]:
    return {index: entry for group, result in results for index, entry in zip(group, np.asarray(result), strict=True)}


def _groups(leaves: Sequence[ArrayLeaf], indexes: list[int]) -> Iterator[list[int]]:
    """Groups arrays by shape, so that groups share programs. An offloaded array goes alone, to save memory."""
    offloaded = {index for index in indexes if leaves[index].raw.sharding.memory_kind == "pinned_host"}
    yield from ([index] for index in sorted(offloaded))
    others = sorted((index for index in indexes if index not in offloaded), key=lambda index: leaves[index].shape)
    yield from (others[start : start + _ARRAYS_PER_PROGRAM] for start in range(0, len(others), _ARRAYS_PER_PROGRAM))


def _each(
    measure: _Measure, mesh: Mesh | AbstractMesh, specs: tuple[PartitionSpec, ...], arrays: tuple[jax.Array, ...]
) -> jax.Array:
    each = jax.shard_map(
        partial(measure, mesh.axis_names), mesh=mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False
    )
    result: jax.Array = each(*map(_on_device, arrays))
    return result


_on_each_device = jax.jit(_each, static_argnums=(0, 1, 2))


def _on_device(array: jax.Array) -> jax.Array:
    offloaded = jax.typeof(array).memory_space == jax.memory.Space.Host
    moved: jax.Array = jax.device_put(array, jax.memory.Space.Device) if offloaded else array
    return moved


def _non_finite_sums(axes: tuple[str, ...], *arrays: jax.Array) -> jax.Array:
    """A finite sum proves every element finite. It is one pass, where `_worst_values` needs a copy on CPU."""
    finite = jnp.stack([_has_finite_sum(array) for array in arrays])
    found: jax.Array = jax.lax.pmax(jnp.where(finite, 0, 1), axes)
    return found


@jax.jit
def _has_finite_sum(array: jax.Array) -> jax.Array:
    return jnp.isfinite(jnp.sum(array if array.dtype.itemsize > 4 else array.astype(jnp.float32)))


def _worst_values(axes: tuple[str, ...], *arrays: jax.Array) -> jax.Array:
    totals = jnp.stack([_scaled_sum(array) for array in arrays])
    worst: jax.Array = jax.lax.pmax(jnp.where(jnp.isnan(totals), 2, jnp.where(jnp.isinf(totals), 1, 0)), axes)
    return worst


@jax.jit
def _scaled_sum(array: jax.Array) -> jax.Array:
    """NaN or infinite exactly when an element is. On CPU, `isfinite(array).all()` is several times slower."""
    if jnp.iscomplexobj(array):
        return jnp.add(_scaled_sum(array.real), _scaled_sum(array.imag))
    wide = array if array.dtype.itemsize > 4 else array.astype(jnp.float32)
    total = jnp.sum(jnp.abs(wide) * 2.0**-64)  # The scale keeps a sum of finite numbers finite.
    return jnp.where(jnp.isfinite(total), 0, total).astype(jnp.float32)


def _checksums_by_replica(
    leaves: Sequence[ArrayLeaf], arrays: Sequence[jax.Array], indexes: Sequence[int]
) -> dict[int, np.ndarray]:
    """For each array, a table with a row for each replica and a column for each shard."""
    tables = {}
    for index, by_device in _measure(_all_checksums, leaves, arrays, indexes).items():
        sharding = leaves[index].raw.sharding
        mesh, copies = sharding.mesh, _replica_axes(sharding)
        sides = [mesh.axis_names.index(name) for name in copies]
        grid = np.moveaxis(by_device.reshape(mesh.axis_sizes), sides, range(len(sides)))
        tables[index] = grid.reshape(math.prod(mesh.shape[name] for name in copies), -1)
    return tables


def _replica_axes(sharding: NamedSharding) -> tuple[str, ...]:
    return tuple(name for name in sharding.mesh.axis_names if name not in jax.tree.leaves(tuple(sharding.spec)))


def _all_checksums(axes: tuple[str, ...], *arrays: jax.Array) -> jax.Array:
    gathered: jax.Array = jax.lax.all_gather(jnp.stack([_checksum(array) for array in arrays]), axes, axis=1)
    return gathered


@jax.jit
def _checksum(array: jax.Array) -> jax.Array:
    """The sum of an array's bits, which is the same however it is sharded. Orbax misses a flipped bit."""
    if jnp.iscomplexobj(array):
        return jnp.add(_checksum(array.real), _checksum(array.imag))
    if jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.itemsize > 4:
        array = jax.lax.bitcast_convert_type(array, f"uint{min(32, jax.dtypes.itemsize_bits(array.dtype))}")
    return jnp.sum(array.astype(jnp.uint32), dtype=jnp.uint32)


def _broadcast(sharding: NamedSharding, replica: int, array: jax.Array) -> jax.Array:
    axes = _replica_axes(sharding)

    def from_replica(own: jax.Array) -> jax.Array:
        narrow_as = jnp.float32 if jnp.issubdtype(own.dtype, jnp.floating) else jnp.int32
        wide = own.astype(narrow_as) if own.dtype.itemsize < 4 else own
        total: jax.Array = jax.lax.psum(jnp.where(jax.lax.axis_index(axes) == replica, wide, 0), axes)
        return total.astype(own.dtype)

    each = jax.shard_map(
        from_replica, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec, check_vma=False
    )
    result: jax.Array = each(_on_device(array))
    return result
