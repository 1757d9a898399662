"""`run.jit`: load the executable if an agent has it, and compile the next smaller size before it is needed."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.sharding import Mesh, NamedSharding
from jax.stages import Compiled, Lowered
from jax.tree_util import PyTreeDef

from reslice._errors import is_out_of_memory
from reslice._log import log
from reslice._runtimes.base import JitContext
from reslice._runtimes.multicontroller.compile.ahead import Arguments, next_smaller
from reslice._runtimes.multicontroller.compile.background import Background
from reslice._runtimes.multicontroller.compile.executables import Executables, Program, executable_key, platform_of
from reslice._runtimes.multicontroller.compile.traces import Trace
from reslice._runtimes.multicontroller.failures import ExecutableFailure, is_device_failure, is_link_failure

_MISMATCH = re.compile(r"(?i)computation was compiled|compiled object called with")
"""How JAX refuses, before anything runs, arguments that an executable was not compiled for."""


@dataclass(frozen=True)
class Compiler:
    """What all `run.jit` functions of an epoch share."""

    executables: Executables
    background: Background
    sizes: Sequence[int]
    is_leader: bool = True
    """Only the leader stores executables and compiles ahead."""
    recalls: bool = True
    """Whether the first step may run before its function has been traced."""
    running: Callable[[], AbstractContextManager[None]] = nullcontext
    """Wraps each call of an executable."""


class ElasticJit:
    def __init__(
        self, function: Callable[..., Any], options: dict[str, Any], context: JitContext, compiler: Compiler
    ) -> None:
        # Unused arguments are kept, or two functions that use different ones could lower to the same program.
        self.__wrapped__, self._options = function, {**options, "keep_unused": True}
        self._jitted = jax.jit(function, **self._options)
        self._context, self._compiler, self._executables = context, compiler, compiler.executables
        self._compiled: dict[Any, Compiled] = {}
        self._untried: set[Compiled] = set()
        """Those that were loaded, and have not run yet."""
        self._last: Compiled | None = None
        self._use_plain_jit = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._use_plain_jit:
            return self._jitted(*args, **kwargs)
        tried = self._last
        if tried is not None:
            try:
                return self._call(tried, args, kwargs)
            except (TypeError, ValueError) as error:  # Raised before anything runs, if the arguments do not fit.
                if self._compiled.get(self._signature((args, kwargs))) is tried and not _MISMATCH.search(str(error)):
                    raise
        if (compiled := self.compiled_for((args, kwargs))) is None:
            return self._jitted(*args, **kwargs)
        self._last, loaded = compiled, compiled in self._untried
        self._untried.discard(compiled)
        try:
            result = self._call(compiled, args, kwargs)
            return jax.block_until_ready(result) if loaded else result
        except (TypeError, ValueError, RuntimeError) as error:
            if not _MISMATCH.search(str(error)):
                if loaded and not (is_link_failure(error) or is_device_failure(error) or is_out_of_memory(error)):
                    raise ExecutableFailure(f"a stored executable failed when it first ran: {error}") from error
                raise
            # An executable is stricter than jax.jit, such as about the layout of int4 arrays that came from the host.
            log.debug("using jax.jit, because the executable refuses these arguments: %s", error)
        self._use_plain_jit = True
        with self._context.compiling():
            return self._jitted(*args, **kwargs)

    def compiled_for(self, arguments: Arguments) -> Compiled | None:
        """None for a call inside another trace, or one that is local to a rank: those go to jax.jit."""
        if (signature := self._signature(arguments)) is None:
            return None
        if signature not in self._compiled:
            is_resuming = self._context.is_resuming()
            with self._context.compiling():
                self._compiled[signature] = self._prepare(signature[0].unflatten(signature[1]), is_resuming=is_resuming)
        return self._compiled[signature]

    def _call(self, compiled: Compiled, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._compiler.running():
            return compiled(*args, **kwargs)

    def _on_mesh(self, leaf: Any) -> bool:
        sharding = getattr(leaf, "sharding", None)
        return isinstance(sharding, NamedSharding) and sharding.mesh == self._context.mesh

    def _abstract(self, leaf: Any) -> jax.ShapeDtypeStruct:
        kind = jax.typeof(leaf)
        # A Python counter is an array after its first step, and after a restore. One executable serves both.
        is_counter = kind.weak_type and not kind.shape
        sharding = leaf.sharding if self._on_mesh(leaf) and not is_counter else None
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)

    def _signature(self, arguments: Arguments) -> Any:
        leaves, treedef = jax.tree.flatten(arguments)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves) or not any(map(self._on_mesh, leaves)):
            return None
        return treedef, tuple(map(self._abstract, leaves))

    def _prepare(self, abstract: Arguments, *, is_resuming: bool) -> Compiled:
        """A rank that recalls its program votes on the executable together with any that have had to trace."""
        compiler, mesh, in_tree = self._compiler, self._context.mesh, jax.tree.structure(abstract)
        trace = Trace(self._executables, self.__wrapped__, self._options, tuple(_nodes(in_tree)))
        recalled: Program | None = None
        if is_resuming and compiler.recalls:
            recalled = trace.recall(self._conditions(mesh, abstract))
        lowered = None if recalled else self._jitted.lower(*abstract[0], **abstract[1])
        program = self._identify(lowered, mesh) if lowered else recalled
        assert program is not None
        loaded = self._executables.load(program, in_tree, mesh)
        log.debug("%s the executable for %d slices", "loaded" if loaded else "compiling", len(mesh.devices))
        if loaded:
            compiled = loaded[0]
            self._untried.add(compiled)
        elif recalled:
            lowered = self._jitted.lower(*abstract[0], **abstract[1])
            program, compiled = self._identify(lowered, mesh), lowered.compile()
        else:
            assert lowered is not None
            compiled = lowered.compile()
        if lowered is None:
            name = getattr(self.__wrapped__, "__name__", "a function of run.jit")
            compiler.background.check(name, lambda: self._identify(self._retrace(mesh, abstract), mesh) == program)
        if compiler.is_leader and program.key:
            # A loaded executable is stored as it came, because on CPU a second serialization drops its kernels.
            executable = loaded[1] if loaded else compiled
            is_checked = lowered is None
            kept = trace if is_checked or (compiler.recalls and trace.is_skippable()) else None
            compiler.background.defer(partial(self._store, program, executable, abstract, kept, is_checked=is_checked))
        return compiled

    def _identify(self, lowered: Lowered, mesh: Mesh) -> Program:
        key = executable_key(lowered, mesh, self._options.get("compiler_options"), self._executables.topology)
        return Program(key, lowered.out_tree)

    def _conditions(self, mesh: Mesh, abstract: Arguments) -> object:
        leaves = [(leaf.shape, leaf.dtype, leaf.weak_type, leaf.sharding) for leaf in jax.tree.leaves(abstract)]
        return leaves, platform_of(mesh, self._executables.topology)

    def _retrace(self, mesh: Mesh, abstract: Arguments) -> Lowered:
        """JAX would answer from its cache, and hide that this thread lacks a context that the loop's thread has."""
        function = wraps(self.__wrapped__)(lambda *args, **kwargs: self.__wrapped__(*args, **kwargs))
        with jax.set_mesh(mesh):
            return jax.jit(function, **self._options).lower(*abstract[0], **abstract[1])

    def _store(
        self,
        program: Program,
        executable: Compiled | bytes,
        abstract: Arguments,
        trace: Trace | None,
        *,
        is_checked: bool,
    ) -> None:
        """Whatever fails here costs only tracing or a compilation at the next resize."""
        mesh = self._context.mesh
        try:
            assert program.key is not None
            data = executable if isinstance(executable, bytes) else serialize_executable.serialize(executable)[0]
            self._executables.store(program.key, data)
            # A program that a background thread cannot trace alike would fail its check after every resize.
            if trace and (is_checked or self._identify(self._retrace(mesh, abstract), mesh) == program):
                trace.keep(self._conditions(mesh, abstract), program)
            else:
                trace = None
        except Exception as error:
            log.debug("cannot store the executable: %s", error)
            trace = None
        try:
            if smaller := next_smaller(self._context, self._compiler.sizes, abstract):
                self._compile_ahead(*smaller, trace)
        except Exception as error:
            log.info("cannot compile ahead for fewer slices, so that resize will compile: %s", error)

    def _compile_ahead(self, mesh: Mesh, abstract: Arguments, trace: Trace | None) -> None:
        with jax.set_mesh(mesh):
            lowered = self._jitted.lower(*abstract[0], **abstract[1])
            program = self._identify(lowered, mesh)
            if program.key:
                held = self._executables.stored(program.key)
                self._executables.store(program.key, held or serialize_executable.serialize(lowered.compile())[0])
                if trace:
                    trace.keep(self._conditions(mesh, abstract), program)
                size = len(mesh.devices)
                log.info("the executable for %d slice%s is ready", size, "s" * (size > 1))


def _nodes(treedef: PyTreeDef) -> Iterator[Any]:
    """The types and the static data of a tree's containers, such as the optimizer in a Flax TrainState."""
    children = treedef.children()
    yield treedef.node_data(), len(children)
    for child in children:
        yield from _nodes(child)
