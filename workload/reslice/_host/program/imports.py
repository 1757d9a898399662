"""Finds, without running it, which libraries a script imports before it does anything that could affect them."""

import ast
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name
from pathlib import Path

from reslice._host.threads import parse

_INSTALLED = re.compile(r"/(site|dist)-packages/|/lib/python3")


class _Barrier(Exception):
    """A statement may set a variable, a path or an option that a later import reads."""


def leading_imports(target: Sequence[str], path: Sequence[str]) -> list[str]:
    """Import statements, in order. `target` is a script's path, or `-m` and a module. `path` is its `sys.path`.

    The user's own modules are read in the same way and never imported early, since they may be edited or do anything.
    """
    found: list[str] = []
    seen: set[str] = set()

    def read(file: str, package: str) -> None:
        if file in seen:
            return
        seen.add(file)
        for statement in parse(Path(file).read_bytes()).body:
            if isinstance(statement, ast.Import):
                for alias in statement.names:
                    follow(alias.name, [], f"import {alias.name}")
            elif isinstance(statement, ast.ImportFrom):
                name = resolve_name("." * statement.level + (statement.module or ""), package)
                follow(name, [alias.name for alias in statement.names], ast.unparse(statement))
            elif _has_effects(statement) and not _is_main_guard(statement):
                raise _Barrier

    def follow(name: str, members: Sequence[str], statement: str) -> None:
        top = next(_specs(name, path), None)
        if top is None or _INSTALLED.search(top.origin or "".join(top.submodule_search_locations or ())):
            found.append(statement)
        else:
            for each in (name, *(f"{name}.{member}" for member in members)):
                read_module(each)

    def read_module(name: str) -> None:
        for spec in _specs(name, path):
            if spec.origin:
                read(spec.origin, spec.parent or "")

    with suppress(_Barrier, OSError, SyntaxError, ValueError, ImportError, RecursionError):
        if target[0] == "-m":
            read_module(f"{target[1]}.__main__")
        else:
            read(target[0], "")
    return list(dict.fromkeys(found))


def _specs(name: str, path: Sequence[str]) -> Iterator[ModuleSpec]:
    """The packages on the way to a module, and the module, as far as they are files."""
    parts = name.split(".")
    for count, part in enumerate(parts, 1):
        if (spec := PathFinder.find_spec(part, path)) is None:
            return
        spec.name, path = ".".join(parts[:count]), list(spec.submodule_search_locations or ())
        yield spec


def _has_effects(node: ast.AST) -> bool:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return False
    is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    is_change = isinstance(node, ast.Subscript | ast.Attribute) and not isinstance(node.ctx, ast.Load)
    return is_call or is_change or any(map(_has_effects, ast.iter_child_nodes(node)))


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"
