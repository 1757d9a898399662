"""Checks, before step 0, that the state can make the round trip through a snapshot or a checkpoint.

The check uses a miniature: the state's own structure, names, types and shardings, with at most two elements along
each side of a shard. So it costs the same for a megabyte as for a terabyte.
"""

from collections.abc import Callable, Collection, Sequence

import jax
import numpy as np

from reslice._host.errors import ResliceError
from reslice._trainer.checkpoints.problems import first_problem
from reslice._trainer.mesh import place
from reslice._trainer.state.layout import ArrayLeaf, Layout
from reslice._trainer.world import World

RoundTrip = Callable[[Layout, Sequence[jax.Array]], Sequence[jax.Array] | str]
"""Returns the arrays as they came back, or the problem."""


def check_round_trip(world: World, layout: Layout, through: str, round_trip: RoundTrip, remedy: str) -> None:
    """All ranks must call this together. `remedy` is for a failure that no leaf in particular causes."""

    def problem_with(indexes: Collection[int]) -> str | None:
        return _problem(world, layout, set(indexes), round_trip)

    suspects = [index for index, leaf in enumerate(layout.arrays) if leaf.raw.size]
    # A store may fail for a moment, so only a second failure counts.
    if not (problem := problem_with(suspects) and problem_with(suspects)):
        return
    of_each_type = {layout.arrays[index].raw.dtype: index for index in suspects}.values()
    while len(suspects) > 1:
        half = suspects[: len(suspects) // 2]
        suspects = half if problem_with(half) else suspects[len(half) :]
    named = "".join(f"{layout.arrays[index].path} ({layout.arrays[index].description}) in " for index in suspects)
    some_survive = any(not problem_with([index]) for index in of_each_type)
    advice = "" if some_survive else f". {remedy}"
    raise ResliceError(f"{named}the state does not survive {through}: {problem.rstrip('.')}{advice}")


def _problem(world: World, layout: Layout, indexes: set[int], round_trip: RoundTrip) -> str | None:
    """The arrays that are not in `indexes` are made empty, and so are not stored."""
    values = [_sample(index, leaf, empty=index not in indexes) for index, leaf in enumerate(layout.arrays)]
    miniature = layout.with_shapes([value.shape for value in values])
    sent = [place(value, leaf.raw.sharding) for value, leaf in zip(values, layout.arrays, strict=True)]
    returned = round_trip(miniature, sent)
    if isinstance(returned, str):
        return returned
    changed = (
        f"{leaf.path} comes back changed"
        for leaf, value, array in zip(layout.arrays, values, returned, strict=True)
        if value.size and not _is_same(leaf, value, array)
    )
    return world.agree("round trip", next(changed, None), first_problem)


def _sample(seed: int, leaf: ArrayLeaf, *, empty: bool) -> np.ndarray:
    shape, shard = leaf.raw.shape, leaf.raw.sharding.shard_shape(leaf.raw.shape)
    small = [size and size // part * min(part, 2) for size, part in zip(shape, shard, strict=True)]
    if empty:
        return np.zeros([0, *small[1:]], leaf.raw.dtype)
    return np.asarray(np.random.default_rng(seed).integers(-7, 100, small)).astype(leaf.raw.dtype)


def _is_same(leaf: ArrayLeaf, value: np.ndarray, array: jax.Array) -> bool:
    same_memory = array.sharding.memory_kind == leaf.raw.sharding.memory_kind
    if not same_memory or (array.dtype, array.shape) != (value.dtype, value.shape):
        return False
    # One slice has every shard, and on Pathways each read is a request.
    shards = {repr(shard.index): shard for shard in array.addressable_shards}.values()
    return all(np.asarray(shard.data).tobytes() == value[shard.index].tobytes() for shard in shards)
