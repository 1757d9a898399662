"""Carries a checkpoint into a changed state. A leaf matches if its path, shape and dtype do."""

from typing import Any

import jax

from reslice._host.errors import ResliceError
from reslice._host.log import log
from reslice._trainer.checkpoints.manifest import Manifest
from reslice._trainer.state.flat import FlatState
from reslice._trainer.state.layout import Layout
from reslice._trainer.state.monitor import format_paths
from reslice._trainer.world import World

_PATHS_SHOWN = 20


def matching(layout: Layout, manifest: Manifest, path: Any) -> Layout:
    """The layout of the arrays that the checkpoint has."""
    found = layout.only([leaf for leaf in layout.arrays if manifest.leaves.get(leaf.path) == leaf.description])
    if not found.arrays:
        raise ResliceError(
            f"resumeFrom: no array of {path} has the path, shape and dtype of one here. It holds"
            f" {format_paths(manifest.leaves)}, and init makes {format_paths(layout.paths)}"
        )
    return found


def completed(world: World, layout: Layout, found: Layout, flat: FlatState, stored: dict[str, str]) -> FlatState:
    """`flat` has the arrays of `found`, and `init` makes the others. `stored` describes the checkpoint's leaves."""
    ours = layout.describe()
    kept = {path for path, description in ours.items() if stored.get(path) == description}
    _list_changes(world, flat.step, [p for p in ours if p not in kept], [p for p in stored if p not in kept])
    arrays = {leaf.path: array for leaf, array in zip(found.arrays, flat.arrays, strict=True)}
    weak = {found.arrays[index].path for index in flat.metadata.weak}
    missing = [index for index, leaf in enumerate(layout.arrays) if leaf.path not in arrays]
    for index, array in zip(missing, layout.initial_arrays(missing), strict=True):
        leaf = layout.arrays[index]
        arrays[leaf.path] = jax.random.key_data(array) if leaf.is_key else array
        weak |= {leaf.path} if arrays[leaf.path].weak_type else set()
    saved = flat.metadata.about(kept)
    metadata = saved.updated(
        values=layout.initial_metadata.values | saved.values,
        weak=[index for index, leaf in enumerate(layout.arrays) if leaf.path in weak],
        ties=layout.ties,
        health=None,  # The monitor then asks `init` which leaves are meant not to be finite.
    )
    return FlatState(flat.step, [arrays[leaf.path] for leaf in layout.arrays], metadata)


def _list_changes(world: World, step: int, new: list[str], dropped: list[str]) -> None:
    if new or dropped:
        message = f"step {step} is resumed in part. From init: {format_paths(new, _PATHS_SHOWN) or 'nothing'}."
        world.warn("ResumedInPart", f"{message} Left behind: {format_paths(dropped, _PATHS_SHOWN) or 'nothing'}")
    if world.is_leader and max(len(new), len(dropped)) > _PATHS_SHOWN:
        log.warning("from init: %s\nleft behind: %s", ", ".join(new), ", ".join(dropped))
