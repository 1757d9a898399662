"""Describes what a function of `run.jit` has traced to, so that a change can be told from one of the job's size."""

import itertools
import math
import operator
import re
from collections.abc import Iterator
from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jax.sharding import Mesh

from reslice._trainer.data import digests
from reslice._trainer.mesh import slice_axis
from reslice._trainer.state.flat import Program

_ADDRESS = re.compile(r"0x[0-9a-f]+")
_MAX_NUMBERS = 256
_MAX_DEVICE_BYTES = 1 << 20


def _digest(facts: object) -> str:
    return xxhash.xxh3_64_hexdigest(_ADDRESS.sub("", ascii(facts)).encode())


def _nested(jaxpr: Any, seen: set[int]) -> Iterator[Any]:
    if hasattr(jaxpr, "eqns") and id(jaxpr) not in seen:
        seen.add(id(jaxpr))
        yield jaxpr
        for parameter in (value for equation in jaxpr.eqns for value in equation.params.values()):
            for inner in parameter if isinstance(parameter, tuple) else (parameter,):
                yield from _nested(inner, seen)


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float | np.dtype)


def _readable(constant: Any) -> bool:
    if not isinstance(constant, jax.Array):
        return True
    is_here = constant.is_fully_replicated and not jnp.issubdtype(constant.dtype, jax.dtypes.extended)
    return is_here and constant.nbytes <= _MAX_DEVICE_BYTES


@jax.transfer_guard("allow")
def describe(traced: Any, mesh: Mesh) -> Program:
    """The order of the operations is left out, since it may follow that of a set."""
    slices, hosts = slice_axis.get().count(mesh), len({device.process_index for device in mesh.devices.flat})
    operations, constants, shapes = set[object](), list[Any](), {(slices,), (hosts,), (mesh.size,), mesh.axis_sizes}
    for jaxpr in _nested(traced.jaxpr, set()):
        constants += getattr(jaxpr, "consts", ())
        for equation in jaxpr.eqns:
            literals = [variable.val for variable in equation.invars if hasattr(variable, "val")]
            sides = tuple(getattr(variable.aval, "shape", ()) for variable in (*equation.invars, *equation.outvars))
            plain = tuple(value for value in equation.params.values() if _is_plain(value))
            scalars = (np.asarray(x).tobytes() for x in literals if not np.ndim(x) and _readable(x))
            operations.add((equation.primitive.name, sides, plain, *scalars))
            constants += literals
            shapes.update(sides)
    values = [np.asarray(constant) for constant in constants if _readable(constant)]
    arrays: dict[str, set[str]] = {}
    for value in (value for value in values if value.ndim):
        arrays.setdefault(f"{value.dtype}{list(value.shape)}", set()).add(digests.of_field(value))
    floats = {float(value) for value in values if not value.ndim and jnp.issubdtype(value.dtype, np.floating)}
    numbers = sorted(number for number in floats if math.isfinite(number))[:_MAX_NUMBERS]
    counts = {n for shape in shapes for n in itertools.accumulate(shape, operator.mul) if isinstance(n, int)} | {0, 1}
    tables = {kind: _digest(sorted(found)) for kind, found in arrays.items()}
    signature = [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(traced.args_info)]
    return Program(
        by_size={f"{slices}/{_digest(signature)}": _digest((sorted(map(ascii, operations)), sorted(tables.items())))},
        numbers=[number for number in numbers if not _is_count(number, counts)],
        counts=[number for number in numbers if _is_count(number, counts)],
        arrays=tables,
    )


def _is_count(number: float, counts: set[int]) -> bool:
    """A mean divides by a number of rows or devices, which rightly changes with the size."""
    candidates = (abs(number), 1 / abs(number)) if abs(number) > 1e-12 else (0,)
    return any(round(each) in counts and math.isclose(each, round(each), rel_tol=1e-6) for each in candidates)


def name_of(function: Any) -> str:
    return str(getattr(getattr(function, "func", function), "__name__", "a function of run.jit"))


def kind_of_call(arguments: Any, *, by_value: bool) -> str:
    """Calls of one kind trace to the same program, but for the number of rows. A static argument counts `by_value`."""

    def kind(leaf: Any) -> object:
        if not (isinstance(leaf, jax.Array | np.ndarray) or (isinstance(leaf, Number) and not by_value)):
            return leaf
        shaped = jax.typeof(leaf)
        return shaped.shape[1:], shaped.dtype, shaped.weak_type

    leaves, structure = jax.tree.flatten(arguments)
    return _digest((structure, [kind(leaf) for leaf in leaves]))


def difference(old: Program, new: Program) -> str | None:
    """How the new one differs, in words that follow "which"."""
    gone = [f"{number:.6g}" for number in old.numbers if number not in new.numbers + new.counts]
    come = [f"{number:.6g}" for number in new.numbers if number not in old.numbers + old.counts]
    if gone or come:
        had = f"lacks the number {', '.join(gone[:3])}" * bool(gone)
        return " and ".join(filter(None, [had, f"has the number {', '.join(come[:3])}" * bool(come)]))
    if changed := [kind for kind, digest in old.arrays.items() if new.arrays.get(kind, digest) != digest]:
        return f"has other values in a constant {changed[0]}"
    if any(new.by_size.get(size, digest) != digest for size, digest in old.by_size.items()):
        return "has other operations"
    return None
