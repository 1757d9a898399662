"""Notices an `init` that reads the size of the job, and can show it another size."""

import linecache
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any, TypeVar

import jax
from jax.sharding import Mesh

from reslice._trainer.mesh import slice_axis

T = TypeVar("T")
_JAX_COUNTS = r"jax\.(device|process)_count\(\)|len\(jax\.devices\(\)\)"
_OWN_COUNTS = r"\w+\.slice_count|\w+\.mesh\.size"


@dataclass
class Probe:
    scale: Fraction
    was_read: bool = False


_probe = ContextVar[Probe | None]("probe", default=None)


def seen_by_init(size: T) -> T:
    """A count, a list of devices or a mesh, as it would be at the size that is being shown."""
    if (probe := _probe.get()) is None:
        return size
    probe.was_read = True
    return size if probe.scale == 1 else _scaled(size, probe.scale)


def _scaled(size: Any, scale: Fraction) -> Any:
    if isinstance(size, Mesh):
        axis = size.axis_names.index(slice_axis.get().name)
        devices = size.devices.take(range(int(size.axis_sizes[axis] * scale)), axis, mode="wrap")
        return Mesh(devices, size.axis_names, size.axis_types)
    if isinstance(size, list):
        return [size[index % len(size)] for index in range(int(len(size) * scale))]
    return int(size * scale)


@contextmanager
def showing(init: Callable[[], Any], scale: Fraction, *, in_jax: bool = True) -> Iterator[Probe]:
    """Shows this thread `scale` times as many slices. Without `in_jax`, JAX's own counts stay as they are."""

    def replace(holder: Any, name: str, change: Callable[[Any], Any]) -> None:
        stack.callback(setattr, holder, name, real := getattr(holder, name))
        setattr(holder, name, change(real))

    with ExitStack() as stack:
        stack.callback(_probe.reset, _probe.set(probe := Probe(scale)))
        for name in ("device_count", "process_count", "devices") * in_jax:
            replace(jax, name, lambda real: partial(_call_and_show, real))
        for cell in _counts_read_before(init, f"{_JAX_COUNTS}|{_OWN_COUNTS}" if in_jax else _OWN_COUNTS):
            replace(cell, "cell_contents", seen_by_init)
        yield probe


def _call_and_show(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    return seen_by_init(function(*args, **kwargs))


def _counts_read_before(init: Any, counts: str) -> Iterator[Any]:
    """The variables of `init`'s closure that are only ever assigned a count. Their values alone would prove nothing."""
    cells = getattr(init, "__closure__", None)
    for name, cell in zip(init.__code__.co_freevars, cells, strict=True) if cells else ():
        source = "".join(linecache.getlines(init.__code__.co_filename))
        assigned = re.findall(rf"^\s*{name} = (.*?)\s*(?:#.*)?$", source, re.MULTILINE)
        if assigned and all(re.fullmatch(counts, value) for value in assigned):
            with suppress(ValueError):  # The variable has no value yet.
                yield from [cell] * (type(cell.cell_contents) is int)
