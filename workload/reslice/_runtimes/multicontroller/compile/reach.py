"""What a function can read without being passed it: its code, its closure, the globals that it names, and so on.

A digest of that is a cheap guess at what tracing the function would give. It is only a guess, since a function can
also read files, the environment or a library's own state.
"""

import enum
import io
import pickle
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jax.sharding import Mesh, Sharding

from reslice._run import Run

_MAX_OBJECTS = 200_000
_MAX_ELEMENTS = 1 << 18
"""Of a longer array or text, only the first are looked at."""
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, enum.Enum, PurePath, np.generic, np.dtype, jax.P)
_OPAQUE_PACKAGES = {"jax", "jaxlib", "reslice", *sys.stdlib_module_names} - {"argparse", "types"}
"""Their objects are caches, locks and files, which say nothing about the program."""
_INCIDENTAL = {"__doc__", "__slotnames__", "_abc_impl"}
"""These attributes of a class are caches, or may name an address."""
_LIBRARY_PLACES = (sysconfig.get_path("stdlib") + "/", "<frozen ")


class Reach:
    def __init__(self, *roots: Any) -> None:
        self._hash, self._names, self._runs = xxhash.xxh3_128(), set[str](), list[Run]()
        self._objects: list[Any] = []
        """In the order in which they were found, which is the same in every process that has the same digest."""
        self._numbers: dict[int, int] = {}
        self.digest: str | None = None
        """None if there is too much to look at, or an object does not let itself be looked at."""
        with suppress(Exception):
            self.digest = self._walk(roots)

    def _walk(self, roots: Iterable[Any]) -> str | None:
        pending, budget = deque(roots), _MAX_OBJECTS
        while pending and len(pending) < budget:
            pending.extend(self._visit(pending.popleft()))
            budget -= 1
        for run in self._runs:
            size = run.slice_count if self._names & {"slice_count", "mesh"} else None
            self._note(size, run.step if "step" in self._names else None)
        return None if pending else self._hash.hexdigest()

    def dumps(self, value: Any) -> bytes:
        """Pickles a value, with references in place of the objects in reach. They need not be picklable."""
        file = io.BytesIO()
        _Pickler(file, self._numbers).dump(value)
        return file.getvalue()

    def loads(self, data: bytes) -> Any:
        return _Unpickler(io.BytesIO(data), self._objects).load()

    def _note(self, *facts: object) -> None:
        self._hash.update(repr(facts).encode(errors="backslashreplace"))

    def _visit(self, value: Any) -> Iterable[Any]:
        """Adds the value to the digest, and returns what it refers to."""
        kind = type(value)
        if issubclass(kind, _PLAIN):
            self._note((len(value), value[:_MAX_ELEMENTS]) if kind in (str, bytes) else value)
            return ()
        if kind is tuple:  # Whether two equal tuples are one object is chance.
            self._note(kind.__qualname__, len(value))
            return value  # type: ignore[no-any-return]
        if (number := self._numbers.get(id(value))) is not None:
            self._note("again", number)
            return ()
        self._numbers[id(value)] = len(self._objects)
        self._objects.append(value)
        self._note(kind.__qualname__)
        return self._contents(value)

    def _contents(self, value: Any) -> Iterable[Any]:
        match value:
            case dict():
                self._note(len(value))
                return [*value.keys(), *value.values()]
            case list() | tuple() | deque():
                self._note(len(value))
                return value
            case set() | frozenset():
                return sorted(repr(item) for item in value if isinstance(item, _PLAIN))
            case np.ndarray() | jax.Array():
                self._note_array(value)
            case Mesh() | Sharding():
                self._note(value)
            case Run():
                self._runs.append(value)
            case FunctionType():
                return self._function_contents(value)
            case MethodType():
                return value.__func__, value.__self__
            case partial():
                return value.func, value.args, value.keywords
            case ModuleType():
                self._note(value.__name__)
            case type():
                self._note(value.__qualname__)
                own = [vars(base) for base in value.__mro__ if _is_users_module(base.__module__)]
                return [item for attributes in own for name, item in attributes.items() if name not in _INCIDENTAL]
            case staticmethod() | classmethod() | property():
                return [value.fget if isinstance(value, property) else value.__func__]
            case _:
                attributes = _attributes(value)
                if type(value).__module__.partition(".")[0] in _OPAQUE_PACKAGES:
                    return [attributes.get("__wrapped__")]
                return type(value), *attributes.keys(), *attributes.values()
        return ()

    def _function_contents(self, function: FunctionType) -> Iterator[Any]:
        """A library's code and globals are the same throughout a job. Its closures hold what the script gave it."""
        self._note(function.__qualname__)
        yield function.__defaults__, function.__kwdefaults__
        cells = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # It is not assigned yet.
                cells.append(cell.cell_contents)
        yield tuple(cells)
        if not _is_users_file(function.__code__.co_filename):
            return
        names: dict[str, None] = {}
        for code in _with_nested(function.__code__):
            self._note(code.co_code, code.co_names, [c for c in code.co_consts if not isinstance(c, CodeType)])
            names |= dict.fromkeys(code.co_names)
        self._names.update(names)
        scopes, found = [function.__globals__], list(cells)
        for scope in scopes:  # It grows by the script's own modules, as in `config.RATE`.
            found += [scope[name] for name in names if name in scope]
            modules = [vars(m) for m in found if type(m) is ModuleType and _is_users_module(m.__name__)]
            scopes += [module for module in modules if all(module is not known for known in scopes)]
        yield tuple(found[len(cells) :])

    def _note_array(self, array: np.ndarray | jax.Array) -> None:
        self._note(array.shape, array.dtype)
        if isinstance(array, jax.Array):
            is_cheap = not isinstance(array, jax.core.Tracer) and not array.is_deleted() and array.size <= _MAX_ELEMENTS
            if not (is_cheap and array.is_fully_replicated) or jnp.issubdtype(array.dtype, jax.dtypes.extended):
                return
        if not array.dtype.hasobject:
            self._hash.update(np.asarray(array).flat[:_MAX_ELEMENTS].tobytes())


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, numbers: dict[int, int]) -> None:
        super().__init__(file)
        self._numbers = numbers

    def persistent_id(self, value: Any) -> int | None:
        return None if type(value) in (dict, list, set) else self._numbers.get(id(value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, objects: list[Any]) -> None:
        super().__init__(file)
        self._objects = objects

    def persistent_load(self, number: int) -> Any:
        return self._objects[number]


def _attributes(value: object) -> dict[str, Any]:
    """As pickle would see them, but without asking the object, whose own methods may do anything."""
    state: Any = None
    with suppress(AttributeError, TypeError):
        state = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return {**(in_dict or {}), **(in_slots or {})}


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


@cache
def _is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return isinstance(file, str) and name.partition(".")[0] != "reslice" and _is_users_file(file)


@cache
def _is_users_file(file: str) -> bool:
    return not file.startswith(_LIBRARY_PLACES) and "-packages/" not in file and "/reslice/_" not in file
