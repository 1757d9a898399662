"""Writes and reads the arrays with Orbax, in the shape of the user's own state.

Orbax's handler is used without its Checkpointer, whose barriers would hang every rank when one fails to write.
"""

import asyncio
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from reslice._trainer.checkpoints import files, s3
from reslice._trainer.checkpoints.orbax_tree import names, orbax_name, position_tree
from reslice._trainer.mesh import place
from reslice._trainer.state.flat import FlatState, StateMetadata
from reslice._trainer.state.layout import Layout

METADATA = "_METADATA"
"""The file in which Orbax describes the tree."""
_CHUNK_BYTES = 16 << 20
"""A chunk can only be read whole. By default it is a whole shard, so every host would read all of it for its part."""


def workers_write() -> bool:
    """Whether Pathways' workers write the arrays. They support neither OCDBT nor Zarr 3."""
    return os.environ.get("ENABLE_PATHWAYS_PERSISTENCE") == "1"


def _handler(directory: Any) -> Any:
    options = {}
    if jax.process_count() > 1 or (s3.holds(directory) and not workers_write()):
        # By default each host waits for the first to make a directory: for ten minutes, if that one has failed.
        # On S3, making it takes rights to the bucket itself.
        kinds = ocp.type_handlers
        others = [(kind, kinds.get_type_handler(kind)) for kind in (int, float, str, np.number, np.ndarray)]
        registry = kinds.create_type_handler_registry(*others, (jax.Array, kinds.ArrayHandler()))
        options["type_handler_registry"] = registry
    return ocp.PyTreeCheckpointHandler(use_ocdbt=not workers_write(), use_zarr3=False, **options)


def _tree(layout: Layout, arrays: Sequence[Any], metadata: StateMetadata) -> Any:
    """Leaves out the values that Orbax cannot store. The manifest holds them."""

    def storable(value: Any) -> bool:
        if isinstance(value, str):
            return value.encode(errors="replace").decode() == value
        if isinstance(value, np.generic):
            return isinstance(value, np.number) and value.dtype.char not in "gGm"  # Long doubles, and durations.
        return isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63)

    leaves = {position: value for position, value in layout.values(metadata).items() if storable(value)}
    leaves |= {leaf.position: array for leaf, array in zip(layout.arrays, arrays, strict=True) if array.size}
    return jax.tree.map(leaves.get, position_tree(layout))


def is_empty(layout: Layout) -> bool:
    return not any(leaf.raw.size for leaf in layout.arrays)


def _chunked(leaf: Any) -> Any:
    """Chunks must divide the array, so those of a long side with a prime length would have one element each."""
    divides = isinstance(leaf, jax.Array) and leaf.size % 4096 == 0
    return ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES if divides and not workers_write() else None)


def start_writing(directory: Any, layout: Layout, flat: FlatState) -> Sequence[Any]:
    """Returns futures once the arrays have left the devices."""
    if is_empty(layout):
        return []
    file_size = s3.DATA_FILE_BYTES if s3.holds(directory) else None
    tree = _tree(layout, flat.arrays, flat.metadata)
    args = ocp.args.PyTreeSave(tree, jax.tree.map(_chunked, tree), ocdbt_target_data_file_size=file_size)
    saving = _handler(directory).async_save(directory / "state", args=args)
    with ThreadPoolExecutor(1) as thread:  # The user's thread may have an event loop running.
        return thread.submit(asyncio.run, saving).result() or []


def finish_writing(directory: Any, layout: Layout) -> None:
    """One rank calls this when all have written."""
    if not is_empty(layout):
        _handler(directory).finalize(directory / "state")
        (directory / "state" / "commit_success.txt").write_text("")  # On GCS, plain Orbax requires this file.


def read(directory: Any, layout: Layout, metadata: StateMetadata) -> list[jax.Array]:
    target = _tree(layout, [leaf.raw for leaf in layout.arrays], metadata)
    # Orbax writes a NumPy scalar, but refuses one as a target.
    target = jax.tree.map(lambda leaf: np.asarray(leaf) if isinstance(leaf, np.number) else leaf, target)
    return _in_order(layout, {} if is_empty(layout) else _restore(directory / "state", target))


def read_some(directory: Any, layout: Layout) -> list[jax.Array]:
    """The arrays of `layout`, from a checkpoint that has a different structure."""
    item, name_of = directory / "state", names(position_tree(layout))
    wanted = {name_of[leaf.position]: leaf.raw for leaf in layout.arrays if leaf.raw.size}
    return _in_order(layout, read_named(item, stored_tree(item), wanted))


def stored_tree(item: Any) -> Any:
    """Orbax's description of each leaf in a tree that it has written."""
    files.refresh(item)
    return _handler(item).metadata(item).tree


def read_named(item: Any, stored: Any, targets: dict[str, Any]) -> dict[str, Any]:
    """Reads only the leaves of a `stored_tree` that have a target. Both dicts go by Orbax's names."""
    target = jax.tree.map_with_path(lambda path, _: targets.get(orbax_name(path), ocp.PLACEHOLDER), stored)
    return _restore(item, target)


def _restore(item: Any, target: Any) -> dict[str, Any]:
    args = ocp.args.PyTreeRestore(target, ocp.checkpoint_utils.construct_restore_args(target))
    restored = _handler(item).restore(item, args=args)
    return {orbax_name(path): leaf for path, leaf in jax.tree.leaves_with_path(restored)}


def _in_order(layout: Layout, found: dict[str, Any]) -> list[jax.Array]:
    """Empty arrays are not stored, so they are made here."""
    name_of = names(position_tree(layout))
    raws = ((name_of[leaf.position], leaf.raw) for leaf in layout.arrays)
    return [found[name] if raw.size else place(np.zeros(raw.shape, raw.dtype), raw.sharding) for name, raw in raws]
