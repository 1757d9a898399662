"""`run.jit`: load the executable if an agent has it, and compile the next smaller size before it is needed."""

import logging
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.sharding import Mesh, NamedSharding
from jax.stages import Compiled, Lowered
from jax.tree_util import PyTreeDef

from reslice._errors import is_out_of_memory
from reslice._log import log
from reslice._mesh import slice_axis
from reslice._runtimes.base import JitContext
from reslice._runtimes.multicontroller.compile.ahead import Arguments, next_smaller
from reslice._runtimes.multicontroller.compile.background import Background
from reslice._runtimes.multicontroller.compile.executables import Executables, Program, executable_key, platform_of
from reslice._runtimes.multicontroller.compile.reach import Reach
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
    run: Callable[[Callable[[], Any]], Any] = operator.call
    """Makes each call of an executable."""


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
        # A script jits a function again when it has changed what the trace reads. The check may have read it since.
        if compiler.background.unconfirmed and not context.is_internal:
            digest = Reach(function).digest
            if any(Reach(other).digest == digest for other in compiler.background.unconfirmed):
                compiler.background.distrust(f"{self._name} was given to run.jit again before it had been checked")

    @property
    def _name(self) -> str:
        return getattr(self.__wrapped__, "__name__", "a function of run.jit")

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
        return self._compiler.run(lambda: compiled(*args, **kwargs))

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
        compiler, mesh, is_internal = self._compiler, self._context.mesh, self._context.is_internal
        in_tree = jax.tree.structure(abstract)
        trace = Trace(self._executables, self.__wrapped__, self._options, tuple(_nodes(in_tree)))
        may_recall = is_internal or (is_resuming and compiler.recalls)
        recalled: Program | None = trace.recall(self._conditions(mesh, abstract)) if may_recall else None
        lower = cache(lambda: self._jitted.lower(*abstract[0], **abstract[1]))
        program = recalled or self._identify(lower(), mesh)
        loaded = self._executables.load(program, in_tree, mesh)
        self._log(logging.DEBUG, f"{'loaded' if loaded else 'compiling'} the executable for {_slices(mesh)}")
        if recalled and not loaded:
            recalled, program = None, self._identify(lower(), mesh)
        compiled: Compiled = loaded[0] if loaded else lower().compile()
        if loaded:
            self._untried.add(compiled)

        def is_unchanged() -> bool:
            return is_internal or self._identify(self._retrace(mesh, abstract), mesh) == program

        if recalled:
            compiler.background.check(self._name, is_unchanged)
            if not is_internal:
                compiler.background.unconfirmed.append(self.__wrapped__)
        if compiler.is_leader and (key := program.key):
            is_skippable = compiler.recalls and (recalled is not None or trace.is_skippable())

            def store() -> None:
                # A loaded executable is stored as it came, because on CPU a second serialization drops its kernels.
                self._executables.store(key, loaded[1] if loaded else serialize_executable.serialize(compiled)[0])

            def prepare_next_epoch() -> None:
                self._attempt("store the executable", store)
                conditions = self._conditions(mesh, abstract)
                kept = is_skippable and trace.keep(conditions, program, lambda: bool(recalled) or is_unchanged())
                ahead = partial(self._compile_ahead, abstract, trace if kept else None)
                self._attempt("compile for fewer slices", ahead, logging.INFO)

            compiler.background.defer(prepare_next_epoch)
        return compiled

    def _identify(self, lowered: Lowered, mesh: Mesh) -> Program:
        key = executable_key(lowered, mesh, self._options.get("compiler_options"), self._executables.topology)
        return Program(key, lowered.out_tree)

    def _conditions(self, mesh: Mesh, abstract: Arguments) -> object:
        leaves = [(leaf.shape, leaf.dtype, leaf.weak_type, leaf.sharding) for leaf in jax.tree.leaves(abstract)]
        return leaves, platform_of(mesh, self._executables.topology)

    def _retrace(self, mesh: Mesh, abstract: Arguments) -> Lowered:
        """JAX would answer from its cache, and hide that this thread lacks a context that the loop's thread has."""
        with jax.set_mesh(mesh):
            return jax.jit(partial(self.__wrapped__), **self._options).lower(*abstract[0], **abstract[1])

    def _attempt(self, what: str, work: Callable[[], None], level: int = logging.DEBUG) -> None:
        """Whatever fails here costs only tracing or a compilation at the next resize."""
        try:
            work()
        except Exception as error:
            self._log(level, f"cannot {what}, so the next resize will take longer: {error}")

    def _compile_ahead(self, current: Arguments, trace: Trace | None) -> None:
        if (smaller := next_smaller(self._context, self._compiler.sizes, current)) is None:
            return
        mesh, abstract = smaller
        with jax.set_mesh(mesh):
            lowered = self._jitted.lower(*abstract[0], **abstract[1])
            program = self._identify(lowered, mesh)
            if program.key:
                held = self._executables.stored(program.key)
                self._executables.store(program.key, held or serialize_executable.serialize(lowered.compile())[0])
                if trace:
                    trace.keep(self._conditions(mesh, abstract), program)
                self._log(logging.INFO, f"the executable for {_slices(mesh)} is ready")

    def _log(self, level: int, message: str) -> None:
        if not self._context.is_internal:
            log.log(level, "%s", message)


def _slices(mesh: Mesh) -> str:
    count = slice_axis.get().count(mesh)
    return f"{count} slice{'s' * (count > 1)}"


def _nodes(treedef: PyTreeDef) -> Iterator[Any]:
    """The types and the static data of a tree's containers, such as the optimizer in a Flax TrainState."""
    children = treedef.children()
    yield treedef.node_data(), len(children)
    for child in children:
        yield from _nodes(child)
