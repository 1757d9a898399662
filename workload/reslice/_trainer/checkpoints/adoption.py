"""Goes on from a checkpoint that Orbax has written without Reslice, at whatever sharding. It is only read.

Such a checkpoint knows its leaves by Orbax's names alone, has no checksums, and does not say where the data was.
"""

import re
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from reslice._host.errors import ResliceError
from reslice._trainer.checkpoints import arrays, files
from reslice._trainer.checkpoints.loading import Loader
from reslice._trainer.checkpoints.orbax_tree import names, orbax_name, position_tree
from reslice._trainer.checkpoints.partial import completed
from reslice._trainer.checkpoints.plain_orbax import PlainStep
from reslice._trainer.mesh import place
from reslice._trainer.state.encoding import encode_exactly
from reslice._trainer.state.flat import FlatState, StateMetadata
from reslice._trainer.state.layout import Layout
from reslice._trainer.state.monitor import format_paths
from reslice._trainer.state.tracing import narrowed
from reslice._trainer.world import World

_SHOWN = 5


@dataclass(frozen=True)
class _Stored:
    item: str
    name: str
    shape: tuple[int, ...]
    dtype: Any
    """None for text."""

    @property
    def description(self) -> str:
        return "text" if self.dtype is None else f"{self.dtype}{list(self.shape)}"


def adopt(world: World, loader: Loader, source: PlainStep, layout: Layout, *, in_part: bool) -> FlatState:
    """All ranks must call this together."""
    path = files.path_of(source.path)
    trees = loader.on_all(f"read {path}", lambda: {item: arrays.stored_tree(path / item) for item in source.trees})
    ours = {_key(name): position for position, name in names(position_tree(layout)).items()}
    stored = _as_state(trees, set(ours), path)
    named = {ours[key]: leaf for key, leaf in stored.items() if key in ours}
    matched = _fitting(layout, named)
    optional = _not_stored(layout) - set(named)
    described, left = layout.describe(), {key: leaf for key, leaf in stored.items() if ours.get(key) not in matched}
    missing = {key: position for key, position in ours.items() if position not in matched.keys() | optional}
    found = layout.only([leaf for leaf in layout.arrays if leaf.position in matched])
    if not found.arrays or ((missing or left) and not in_part):
        here = {key: described[layout.paths[position]] for key, position in missing.items()}
        raise ResliceError(_mismatch(path, here, left, some_match=bool(found.arrays)))

    read = loader.on_all(f"read {path}", lambda: _read(path, trees, matched, found))
    values = {layout.paths[i]: _as_value(read[i]) for i in matched if i in layout.initial_values}
    loaded = [_as_array(leaf.path, read[leaf.position], leaf.raw) for leaf in found.arrays]
    flat = FlatState(source.step, loaded, StateMetadata(values=values))
    leaves = {layout.paths[i]: described[layout.paths[i]] for i in matched.keys() | optional}
    leaves |= {key: leaf.description for key, leaf in left.items()}
    unread = f". Not read: {format_paths(source.others)}" * bool(source.others)
    world.warn(
        "RunAdopted",
        f"the run goes on from step {source.step} of {path}, which Orbax wrote without Reslice. No data position is"
        f" taken from it: run.batches starts at row {source.step} × its global batch, and whatever is given to"
        f" run.track starts where the script has put it{unread}",
    )
    return completed(world, layout, found, flat, leaves)


def _key(name: str) -> str:
    """An NNX variable is stored with or without its last key, according to how the script took the state apart."""
    return re.sub(r"\.(raw_)?value$", "", name)


def _as_state(trees: dict[str, Any], wanted: set[str], path: Any) -> dict[str, _Stored]:
    """The state is one of the items, or else has them under their names: whichever gives it more of its leaves."""
    leaves = [
        _Stored(item, orbax_name(keys), tuple(getattr(leaf, "shape", ())), getattr(leaf, "dtype", None))
        for item, tree in trees.items()
        for keys, leaf in jax.tree.leaves_with_path(tree)
        if getattr(leaf, "dtype", None) is not None or isinstance(leaf, ocp.metadata.StringMetadata)
    ]

    def with_root(root: str | None) -> dict[str, _Stored]:
        return {_key(leaf.name if leaf.item in (root, "") else f"{leaf.item}.{leaf.name}"): leaf for leaf in leaves}

    counts = {root: len(wanted & with_root(root).keys()) for root in (*trees, None)}
    best = [root for root, count in counts.items() if count == max(counts.values())]
    if None not in best and len(best) > 1:
        raise ResliceError(
            f"resumeFrom: the items {format_paths(map(str, best))} of {path} match the state equally well. Have init"
            " return a dict, with an item's name as the key"
        )
    return with_root(best[0] if len(trees) == 1 or None not in best else None)


def _fitting(layout: Layout, named: dict[int, _Stored]) -> dict[int, _Stored]:
    raws = {leaf.position: leaf.raw for leaf in layout.arrays}

    def fits(position: int, leaf: _Stored) -> bool:
        if position not in raws:  # A Python number is stored as an array once it has been through jit.
            return not leaf.shape and (leaf.dtype is None) == isinstance(layout.initial_values[position], str)
        dtype = leaf.dtype is not None and jax.dtypes.canonicalize_dtype(leaf.dtype)
        return bool((leaf.shape, str(dtype)) == (raws[position].shape, str(raws[position].dtype)))

    return {position: leaf for position, leaf in named.items() if fits(position, leaf)}


def _not_stored(layout: Layout) -> set[int]:
    """Orbax stores no function and no empty array, and NNX gives it a tied weight only once."""
    tied = tuple(f"{path}{following}" for path in layout.ties for following in ".[")
    found = {position for position, path in enumerate(layout.paths) if f"{path}.".startswith(tied)}
    found |= {position for position, value in layout.initial_values.items() if callable(value)}
    return found | {leaf.position for leaf in layout.arrays if not leaf.raw.size}


def _mismatch(path: Any, here: dict[str, str], there: dict[str, _Stored], *, some_match: bool) -> str:
    both = [f"{key} is {there[key].description} there, and {here[key]} here" for key in here if key in there]
    lists = {
        "Different": both,
        "Only here": [k for k in here if k not in there],
        "Only there": [k for k in there if k not in here],
    }
    found = " ".join(f"{title}: {format_paths(keys, _SHOWN)}." for title, keys in lists.items() if keys)
    advice = ", or set resumeFrom.partial to take the leaves that match" * some_match
    return f"resumeFrom: {path} does not hold the state that init makes. {found} Give init that structure{advice}"


def _read(path: Any, trees: dict[str, Any], matched: dict[int, _Stored], found: Layout) -> dict[int, Any]:
    """Each host reads only its own shards. Python values and 64-bit NumPy arrays are read whole."""
    raws, read = {leaf.position: leaf.raw for leaf in found.arrays}, dict[int, Any]()

    def target_of(position: int) -> Any:
        leaf, raw = matched[position], raws.get(position)
        if leaf.dtype is None:
            return ""
        return raw if raw is not None and raw.dtype == leaf.dtype else np.empty(leaf.shape, leaf.dtype)

    for item, tree in trees.items():
        if wanted := {leaf.name: position for position, leaf in matched.items() if leaf.item == item}:
            restored = arrays.read_named(path / item, tree, {name: target_of(at) for name, at in wanted.items()})
            read |= {position: restored[name] for name, position in wanted.items()}
    return read


def _as_value(value: Any) -> Any:
    return encode_exactly(value if isinstance(value, str) else np.asarray(value).item())


def _as_array(path: str, value: Any, raw: jax.ShapeDtypeStruct) -> jax.Array:
    if not isinstance(value, jax.Array):
        return place(narrowed(path, np.asarray(value)), raw.sharding)
    return jax.random.key_data(value) if jnp.issubdtype(value.dtype, jax.dtypes.prng_key) else value
