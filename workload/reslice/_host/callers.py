"""Looks at the place from which the script has called Reslice."""

import ast
import linecache
import sys
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from types import FrameType
from typing import TypeVar

from reslice._host.errors import is_library
from reslice._host.threads import parse

N = TypeVar("N", bound=ast.stmt | ast.expr)
Stack = list[tuple[str, int]]
_POSITION_SOURCES = {"step", "restore", "track"}
_ENTRY = str(Path(__file__).parents[1] / "_trainer" / "entry.py")


def frames() -> Iterator[FrameType]:
    """The callers inside `main`, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename != _ENTRY:
        yield frame
        frame = frame.f_back


def script_frames() -> Iterator[FrameType]:
    return (frame for frame in frames() if not is_library(frame.f_code.co_filename))


def script_stack() -> Stack:
    return [(frame.f_code.co_filename, frame.f_lineno) for frame in script_frames()]


def script_line() -> str:
    frame = next(script_frames(), None)
    return f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}" if frame else ""


def is_loop_header(frame: FrameType) -> bool:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith(("for ", "while "))


@cache
def _nodes(file: str) -> list[ast.AST]:
    try:
        return list(ast.walk(parse("".join(linecache.getlines(file)))))
    except SyntaxError:  # It has been edited since it was imported.
        return []


def is_in_loop() -> bool:
    return any(_spanning(script_stack(), kind) for kind in (ast.For, ast.While))


def is_in_loop_body() -> bool:
    return any(
        isinstance(node, ast.For | ast.While) and node.body[0].lineno <= line <= (node.end_lineno or 0)
        for file, line in script_stack()
        for node in _nodes(file)
    )


def restored_variable() -> str | None:
    """The variable to which the script is assigning the result of `run.restore`, such as `state` or `self.state`."""
    for statement in _spanning(script_stack()[:1], ast.Assign):
        match statement.value:
            case ast.Call(func=ast.Attribute(attr="restore")):
                return ast.unparse(statement.targets[0])
    return None


def _bindings(target: ast.AST, value: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    """In `for step, batch in enumerate(loader, run.step)`, the batch does not come from the step."""
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Call) and isinstance(value.func, ast.Name):
        start = ast.Tuple([*value.args[1:], *(keyword.value for keyword in value.keywords)])
        parts = {"zip": value.args, "enumerate": [start, *value.args[:1]]}.get(value.func.id, [])
        if len(parts) == len(target.elts):
            yield from zip(target.elts, parts, strict=True)
            return
    yield target, value


def _spanning(stack: Stack, kind: type[N]) -> list[N]:
    return [
        node
        for file, line in stack
        for node in _nodes(file)
        if isinstance(node, kind) and node.lineno <= line <= (node.end_lineno or 0)
    ]


def calls_under_way() -> set[tuple[int | None, ...]]:
    """The lines and columns of the call that each of the script's frames is in."""
    return {next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)) for frame in script_frames()}


def follows_position(
    stack: Stack, argument: int, step_readers: set[tuple[int | None, ...]], *, or_batches: bool = False
) -> bool:
    """Whether that argument of the innermost call is computed from `run.step`, the state or a tracked object.

    It follows names through the functions on the stack, and takes any that are spelled alike for one.
    `step_readers` are the calls during which the script has read `run.step`.
    """
    sources = _POSITION_SOURCES | ({"batches"} if or_batches else set())
    bindings, names = list[tuple[ast.AST, ast.AST]](), set[str]()
    for node in (node for function in _spanning(stack, ast.FunctionDef) for node in ast.walk(function)):
        match node:
            case ast.Assign(targets=targets, value=value):
                bindings += [pair for target in targets for pair in _bindings(target, value)]
            case ast.For(target=target, iter=value) | ast.comprehension(target=target, iter=value):
                bindings += _bindings(target, value)
            case ast.AnnAssign(target=target, value=ast.expr() as value) | ast.NamedExpr(target=target, value=value):
                bindings.append((target, value))
            case ast.Call(func=ast.Attribute(attr="track"), args=[_, ast.Name() as tracked, *_]):
                bindings.append((tracked, node))

    def follows(expression: ast.AST) -> bool:
        return any(
            getattr(node, "attr", None) in sources
            or getattr(node, "id", None) in names
            or (
                isinstance(node, ast.Call)
                and (node.lineno, node.end_lineno, node.col_offset, node.end_col_offset) in step_readers
            )
            for node in ast.walk(expression)
        )

    def assigned() -> set[str]:
        targets = (target for target, value in bindings if follows(value))
        return {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}

    while (found := assigned()) != names:
        names = found
    calls = _spanning(stack[:1], ast.Call)
    sharding = [call for call in calls if getattr(call.func, "attr", None) == "shard"]
    return any(follows(given) for call in sharding or calls for given in call.args[argument:][:1])
