"""Converts the user's state to a `FlatState`, and back to exactly what it was."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from numbers import Number
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from reslice._host.errors import ResliceError, UnfitState
from reslice._trainer.mesh import place, slice_axis
from reslice._trainer.state import sharing
from reslice._trainer.state.encoding import decode, encode_exactly
from reslice._trainer.state.flat import FlatState, StateMetadata
from reslice._trainer.state.sizes import SizedLeaf, divisibility_limits
from reslice._trainer.state.specs import LeafSpec, specs_per_leaf
from reslice._trainer.state.tracing import call_init, is_array, name_of, narrowed, trace

PYTHON_VALUE = "a Python value"


@dataclass(frozen=True)
class ArrayLeaf:
    position: int
    path: str
    shape: tuple[int, ...]
    dtype: Any
    """As the user sees it. For a typed key, `raw` describes its data."""
    raw: jax.ShapeDtypeStruct
    spans_slices: bool
    """If so, no other slice holds a slice's part of it."""

    @property
    def is_key(self) -> bool:
        return jnp.issubdtype(self.dtype, jax.dtypes.prng_key)

    @property
    def description(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class Leaves:
    """A state's leaves as the script has them. Changing the state's containers afterwards does not change these."""

    values: list[Any]
    ties: dict[str, str]


class Commit:
    """A state as it was committed, whatever the script then does to its containers. Cheap enough for each step."""

    def __init__(self, state: Any) -> None:
        self.state = state
        self.treedef: Any
        self.values, self.treedef = jax.tree.flatten(state)

    def with_values(self, values: list[Any]) -> Self:
        other = copy.copy(self)
        other.values = values
        return other


class Layout:
    _stays_on_host = False

    def __init__(self, init: Callable[[], Any], specs: Any, mesh: Mesh) -> None:
        """`init` is traced here, and runs for real only in `initial`."""
        self.mesh, self.slice_axis, self._init = mesh, slice_axis.get(), init
        traced = self._traced = trace(init)
        self.treedef, self.ties, self.paths, offloaded = traced.treedef, traced.ties, traced.paths, traced.offloaded
        self.initial_values = traced.values
        """The leaves that are not arrays, by position."""
        leaves = traced.values | {i: jax.ShapeDtypeStruct(s, d, weak_type=w) for i, (s, d, w) in traced.arrays.items()}
        shapes = self.shapes = [leaves[position] for position in range(len(self.paths))]
        if specs is None:
            leaf_specs = [LeafSpec(traced.specs.get(i, PartitionSpec()), True, True) for i in range(len(shapes))]
        else:
            leaf_specs = specs_per_leaf(specs, self.treedef.unflatten(shapes))
        positions = [position for position in range(len(shapes)) if position not in self.initial_values]
        self.sized_leaves = [
            SizedLeaf(self.paths[i], shapes[i].shape, shapes[i].dtype.itemsize, leaf_specs[i], i in offloaded)
            for i in positions
        ]
        self.sharded_leaf = next((leaf.path for leaf in self.sized_leaves if leaf.may_span_slices), None)
        """A leaf that `specs` shards across slices, if there is one. At some sizes it may be replicated instead."""
        self.size_limits = divisibility_limits(self.sized_leaves, mesh)
        UnfitState.check(self.slice_count, self.size_limits)
        self.arrays = [self._array_leaf(i, shapes[i], leaf_specs[i], i in offloaded) for i in positions]
        self.initial_metadata = StateMetadata(values=self._encode(self.initial_values))
        self.nbytes = sum(math.prod(leaf.raw.shape) * leaf.raw.dtype.itemsize for leaf in self.arrays)
        """Counted from the logical shapes, so it is the same on every runtime and at every size."""

    @property
    def slice_count(self) -> int:
        return self.slice_axis.count(self.mesh)

    def _array_leaf(self, position: int, shaped: Any, spec: LeafSpec, offloaded: bool) -> ArrayLeaf:
        path, is_key = self.paths[position], jnp.issubdtype(shaped.dtype, jax.dtypes.prng_key)
        raw = jax.eval_shape(jax.random.key_data, shaped) if is_key else shaped
        sharding = spec.sharding(path, shaped.shape, self.mesh)
        sharding = sharding.with_memory_kind("pinned_host") if offloaded else sharding
        raw = jax.ShapeDtypeStruct(raw.shape, raw.dtype, sharding=sharding)
        spans_slices = raw.size > 0 and self.slice_axis.name in jax.tree.leaves(tuple(sharding.spec))
        return ArrayLeaf(position, path, shaped.shape, shaped.dtype, raw, spans_slices)

    def sharding_on(self, mesh: Mesh, like: jax.ShapeDtypeStruct) -> NamedSharding | None:
        """The sharding that a leaf with this shape and sharding would get on a mesh of another size."""
        for sized, leaf in zip(self.sized_leaves, self.arrays, strict=True):
            if leaf.shape == like.shape and leaf.raw.sharding.is_equivalent_to(like.sharding, len(like.shape)):
                return sized.spec.sharding(leaf.path, leaf.shape, mesh).with_memory_kind(like.sharding.memory_kind)
        return None

    def describe(self) -> dict[str, str]:
        described = {self.paths[position]: PYTHON_VALUE for position in self.initial_values}
        return described | {leaf.path: leaf.description for leaf in self.arrays}

    def first_of_other_shape(self, shapes: Sequence[Sequence[int]]) -> str | None:
        """The first array that does not have its shape among these. If their number differs, it may be the last."""
        others = (leaf for leaf, shape in zip(self.arrays, shapes, strict=False) if leaf.raw.shape != tuple(shape))
        last = self.paths[-1] if len(shapes) != len(self.arrays) else None
        return next((leaf.path for leaf in others), last)

    def leaf_that_follows_size(self, slices: int, *, in_jax: bool) -> str | None:
        """A leaf that `init` would shape differently on this many slices. It is only traced again if it read a size."""
        if not self._traced.reads_size:
            return None
        try:
            other = trace(self._init, Fraction(slices, self.slice_count), in_jax=in_jax)
        except Exception:  # It may have tried to use devices that are not there, which proves nothing.
            return None
        ours, theirs = (
            {path: each.arrays.get(position) for position, path in enumerate(each.paths)}
            for each in (self._traced, other)
        )
        return next((path for path in ours | theirs if ours.get(path, ()) != theirs.get(path, ())), None)

    def with_shapes(self, shapes: Sequence[tuple[int, ...]]) -> Self:
        """The layout of a state that differs only in the sizes of its arrays. `from_flat` does not work on it."""
        pairs = zip(self.arrays, shapes, strict=True)
        return self.only([replace(leaf, raw=leaf.raw.update(shape=shape)) for leaf, shape in pairs])

    def only(self, arrays: list[ArrayLeaf]) -> Self:
        """The layout of some of the arrays. `from_flat` does not work on it."""
        other = copy.copy(self)
        other.arrays = arrays
        return other

    def on_mesh(self, mesh: Mesh) -> Self:
        """The layout of a replicated state on some of the slices, from which it is rescued.

        Its `to_flat` leaves a host's own values as NumPy arrays, since a transfer could wait behind a stuck collective.
        """
        other = copy.copy(self)
        other.mesh, other._stays_on_host = mesh, True
        other.arrays = [
            replace(leaf, raw=leaf.raw.update(sharding=leaf.raw.sharding.update(mesh=mesh))) for leaf in self.arrays
        ]
        return other

    def drifted(self, leaves: Leaves) -> Iterator[tuple[ArrayLeaf, jax.Array]]:
        """The leaves that are not sharded as their specs say, so that `to_flat` has to move them between devices."""
        for leaf in self.arrays:
            value, wanted = leaves.values[leaf.position], leaf.raw.sharding
            if isinstance(value, jax.Array):
                own = value.sharding.with_memory_kind(wanted.memory_kind)
                if not own.is_equivalent_to(wanted, value.ndim):
                    yield leaf, value

    def drifted_leaf(self, leaves: Leaves) -> str | None:
        """One that no host could move by itself."""
        return next((leaf.path for leaf, value in self.drifted(leaves) if not value.is_fully_addressable), None)

    def initial(self) -> Any:
        return self.assemble(self.initial_arrays(range(len(self.arrays))), self.initial_values, self.ties)

    def initial_arrays(self, indexes: Sequence[int]) -> list[jax.Array]:
        """Some of `init`'s arrays. The compiler leaves out the work and the memory of the others."""

        def some() -> list[Any]:
            made = [leaf for leaf in jax.tree.leaves(call_init(self._init)) if is_array(leaf)]
            return [made[index] for index in indexes]

        arrays: list[jax.Array] = jax.jit(some, out_shardings=[self.arrays[i].raw.sharding for i in indexes])()
        return arrays

    def assemble(self, arrays: Sequence[Any], values: dict[int, Any], ties: dict[str, str]) -> Any:
        leaves = {leaf.position: array for leaf, array in zip(self.arrays, arrays, strict=True)} | values
        return sharing.tie(self.treedef.unflatten([leaves[position] for position in range(len(self.paths))]), ties)

    def flatten(self, state: Any) -> Leaves:
        """Refuses a state that does not have the structure, shapes and types that `init` made."""
        pairs, treedef, ties = sharing.flatten(state)
        if treedef != self.treedef and (paths := [name_of(path) for path, _ in pairs]) != self.paths:
            odd = sorted(set(paths) ^ set(self.paths)) or ["the order of its leaves"]
            raise ResliceError(f"run.commit: the state differs from what run.restore returned, in {odd[0]}")
        values = [value for _, value in pairs]
        for leaf in self.arrays:
            value = values[leaf.position]
            kind = jax.typeof(value) if is_array(value) or isinstance(value, np.generic | Number) else None
            if kind is None or (kind.shape, kind.dtype) != (leaf.shape, leaf.dtype):
                found = f"a {type(value).__name__}" if kind is None else f"{kind.dtype}{list(kind.shape)}"
                raise ResliceError(f"run.commit: {leaf.path} is {found}, but init made it {leaf.description}")
        return Leaves(values, ties)

    def flatten_commit(self, commit: Commit) -> Leaves:
        *_, ties = sharing.flatten(commit.state)  # A state that is rebuilt from its leaves has none.
        return replace(self.flatten(commit.treedef.unflatten(commit.values)), ties=ties)

    def to_flat(self, step: int, leaves: Leaves) -> FlatState:
        values = {position: leaves.values[position] for position in self.initial_values}
        on_device = [self.paths[position] for position, value in values.items() if isinstance(value, jax.Array)]
        arrays, weak, as_numpy, memory_kinds = list[Any](), [], {}, {}
        for index, leaf in enumerate(self.arrays):
            value, sharding = leaves.values[leaf.position], leaf.raw.sharding
            if not isinstance(value, jax.Array):
                narrow = narrowed(leaf.path, np.asarray(value))
                if isinstance(value, np.ndarray) and (narrow is value or np.array_equal(narrow, value, True)):
                    as_numpy[leaf.path] = value.dtype.name
                else:  # JAX would round it or change its type, so it is kept as a value too.
                    values[leaf.position] = value
                arrays.append(narrow if self._stays_on_host else place(narrow, sharding))
                continue
            if leaf.is_key:
                value = jax.random.key_data(value)
            elif value.weak_type:
                weak.append(index)
            if value.sharding.memory_kind != sharding.memory_kind:
                memory_kinds[leaf.path] = str(value.sharding.memory_kind)
            is_local = value.is_fully_addressable and not sharding.is_fully_addressable
            arrays.append(jax.device_get(value) if self._stays_on_host and is_local else _placed(value, sharding))
        metadata = StateMetadata(
            values=self._encode(values),
            weak=weak,
            ties=leaves.ties,
            on_device=on_device,
            as_numpy=as_numpy,
            memory_kinds=memory_kinds,
        )
        return FlatState(step, arrays, metadata)

    def _encode(self, values: dict[int, Any]) -> dict[str, Any]:
        encoded = {}
        for position, value in values.items():
            try:
                if isinstance(value, jax.Array):
                    read = np.asarray(jax.device_get(value))
                    value = read.item() if value.weak_type and not value.ndim else read[()]
                if not callable(value):  # A function is part of the model's definition, so init makes it.
                    encoded[self.paths[position]] = encode_exactly(value)
            except TypeError as error:
                remedy = "use arrays and plain values, or run.track"
                raise ResliceError(f"{self.paths[position]} in the state: {error}; {remedy}") from None
        return encoded

    def values(self, metadata: StateMetadata) -> dict[int, Any]:
        """The leaves that are not restored from arrays, by position."""
        saved = metadata.values
        return self.initial_values | {i: decode(saved[path]) for i, path in enumerate(self.paths) if path in saved}

    def from_flat(self, flat: FlatState) -> Any:
        metadata, weak, arrays = flat.metadata, set(flat.metadata.weak), list[Any]()
        for index, (leaf, array) in enumerate(zip(self.arrays, flat.arrays, strict=True)):
            sharding = leaf.raw.sharding
            if leaf.path in metadata.as_numpy:
                whole = jax.device_get(_placed(array, self._replicated))
                arrays.append(np.array(whole, jnp.dtype(metadata.as_numpy[leaf.path])))
                continue
            array = _weakly_typed(array) if index in weak else array
            array = jax.random.wrap_key_data(array, dtype=leaf.dtype) if leaf.is_key else array
            kind = metadata.memory_kinds.get(leaf.path, sharding.memory_kind)
            moved = array.sharding.memory_kind != kind
            arrays.append(jax.device_put(array, sharding.with_memory_kind(kind)) if moved else array)
        values, on_device = self.values(metadata), set(metadata.on_device)
        for position, value in values.items():
            if self.paths[position] in on_device:
                array = place(np.asarray(value, jax.typeof(value).dtype), self._replicated)
                values[position] = _weakly_typed(array) if jax.typeof(value).weak_type else array
        # Format 1 records no ties. Its tied weights were trained separately, so they stay separate.
        return self.assemble(arrays, values, metadata.ties)

    @property
    def _replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())


def _placed(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    """The compiler may have chosen another sharding for a step's output."""
    if isinstance(array.sharding, NamedSharding) and array.sharding.is_equivalent_to(sharding, array.ndim):
        return array
    if array.is_fully_addressable and not sharding.is_fully_addressable:  # Each host made its own, and they may differ.
        return place(jax.device_get(array), sharding)
    moved: jax.Array = jax.device_put(array, sharding)
    return moved


def _weakly_typed(array: jax.Array) -> jax.Array:
    weak: jax.Array = jax.jit(_weaken, out_shardings=array.sharding)(array)
    return weak


def _weaken(array: jax.Array) -> jax.Array:
    array, zero = jax.device_put(array, jax.memory.Space.Device), np.zeros((), array.dtype).item()
    return jax.vmap(lambda element: jnp.full_like(zero, element))(array.ravel()).reshape(array.shape)
