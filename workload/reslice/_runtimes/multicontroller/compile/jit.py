"""`run.jit`: load the executable if an agent has it, and compile the next smaller size before it is needed."""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from contextvars import copy_context
from functools import partial
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.sharding import Mesh, NamedSharding
from jax.stages import Compiled

from reslice._log import log
from reslice._runtimes.base import JitContext
from reslice._runtimes.multicontroller.compile.executables import Executables, executable_key
from reslice._runtimes.multicontroller.failures import ExecutableFailure, is_device_failure, is_link_failure

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_MISMATCH = re.compile(r"(?i)computation was compiled|compiled object called with")
"""How JAX refuses, before anything runs, arguments that an executable was not compiled for."""


def can_compile_while_training(device: jax.Device) -> bool:
    """XLA's GPU autotuner locks the device and allocates on it, which can stall a step or run it out of memory."""
    return bool(device.platform != "gpu")


class ElasticJit:
    def __init__(
        self,
        function: Callable[..., Any],
        options: dict[str, Any],
        context: JitContext,
        executables: Executables,
        sizes: Sequence[int],
        background: Executor | None,
        running: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """Only the leader has a `background` executor. `running` wraps each call of an executable."""
        # Unused arguments are kept, or two functions that use different ones could lower to the same program.
        options = {**options, "keep_unused": True}
        self._jitted = jax.jit(function, **options)
        self._compiler_options = options.get("compiler_options")
        self._context, self._executables, self._sizes, self._background = context, executables, sizes, background
        self._compiled: dict[Any, Compiled] = {}
        self._last: Compiled | None = None
        self._running, self._use_plain_jit = running, False
        self._to_store: list[tuple[str, Compiled | bytes, Arguments]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        while self._to_store and self._background:  # At the second call, so that the first step is not slowed.
            self._background.submit(copy_context().run, partial(self._store_and_compile_ahead, *self._to_store.pop()))
        if self._use_plain_jit:
            return self._jitted(*args, **kwargs)
        tried = self._last
        if tried is not None:
            try:
                return self._call(tried, args, kwargs)
            except (TypeError, ValueError) as error:  # Raised before anything runs, if the arguments do not fit.
                if self._compiled.get(self._signature((args, kwargs))) is tried and not _MISMATCH.search(str(error)):
                    raise
        signature = self._signature((args, kwargs))
        if signature is None:
            return self._jitted(*args, **kwargs)
        loaded = False
        if signature not in self._compiled:
            with self._context.compiling():
                self._compiled[signature], loaded = self._prepare(jax.tree.map(self._abstract, (args, kwargs)))
        self._last = self._compiled[signature]
        try:
            result = self._call(self._last, args, kwargs)
            return jax.block_until_ready(result) if loaded else result
        except (TypeError, ValueError, RuntimeError) as error:
            if not _MISMATCH.search(str(error)):
                if loaded and not (is_link_failure(error) or is_device_failure(error)):
                    raise ExecutableFailure(f"a stored executable failed when it first ran: {error}") from error
                raise
            # An executable is stricter than jax.jit, such as about the layout of int4 arrays that came from the host.
            log.debug("using jax.jit, because the executable refuses these arguments: %s", error)
        self._use_plain_jit = True
        with self._context.compiling():
            return self._jitted(*args, **kwargs)

    def _call(self, compiled: Compiled, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._running():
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
        """None for a call inside another trace, or one that is local to a rank: those go to jax.jit."""
        leaves, treedef = jax.tree.flatten(arguments)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves) or not any(map(self._on_mesh, leaves)):
            return None
        return treedef, tuple(map(self._abstract, leaves))

    def _prepare(self, abstract: Arguments) -> tuple[Compiled, bool]:
        """Returns the executable, and whether it was loaded."""
        lowered = self._jitted.lower(*abstract[0], **abstract[1])
        key = executable_key(lowered, self._context.mesh, self._compiler_options, self._executables.topology)
        loaded = self._executables.load(key, lowered, self._context.mesh)
        size = len(self._context.mesh.devices)
        log.debug("%s the executable for %d slices", "loaded" if loaded else "compiling", size)
        compiled = loaded[0] if loaded else lowered.compile()
        if self._background and key:
            # A loaded executable is stored as it came, because on CPU a second serialization drops its kernels.
            self._to_store.append((key, loaded[1] if loaded else compiled, abstract))
        return compiled, loaded is not None

    def _store_and_compile_ahead(self, key: str, current: Compiled | bytes, abstract: Arguments) -> None:
        """Whatever fails here costs only a compilation at the next resize."""
        try:
            executable = current if isinstance(current, bytes) else serialize_executable.serialize(current)[0]
            self._executables.store(key, executable)
        except Exception as error:
            log.debug("cannot store the executable: %s", error)
        mesh, shapes = self._context.mesh, self._context.batch_shapes
        if not can_compile_while_training(mesh.devices.flat[0]):
            return
        smaller = [n for n in self._sizes if n < len(mesh.devices) and all(shape.fits(n) for shape in shapes)]
        if layout := self._context.layout():
            smaller = [n for n in smaller if all(n in limit.sizes for limit in layout.size_limits)]
        try:
            if smaller:
                self._compile_for(Mesh(mesh.devices[: max(smaller)], mesh.axis_names, mesh.axis_types), abstract)
        except Exception as error:
            log.info("cannot compile ahead for %d slices, so that resize will compile: %s", max(smaller), error)

    def _compile_for(self, mesh: Mesh, abstract: Arguments) -> None:
        """Ranks are renumbered for each epoch, so the first slices stand for whichever ones survive."""
        size, layout = len(self._context.mesh.devices), self._context.layout()

        def shrink(leaf: jax.ShapeDtypeStruct) -> Any:
            if leaf.sharding is None:
                return leaf
            shape = leaf.shape
            for batch in self._context.batch_shapes:  # A padded batch has another length at another size.
                if shape[:1] == (batch.rows(size),) and leaf.sharding.spec == batch.sharding(mesh).spec:
                    shape = (batch.rows(len(mesh.devices)), *shape[1:])
                    break
            of_state = layout.sharding_on(mesh, leaf) if layout and layout.sharded_leaf else None
            return leaf.update(shape=shape, sharding=of_state or leaf.sharding.update(mesh=mesh))

        args, kwargs = jax.tree.map(shrink, abstract)
        with jax.set_mesh(mesh):
            lowered = self._jitted.lower(*args, **kwargs)
            if key := executable_key(lowered, mesh, self._compiler_options, self._executables.topology):
                held = self._executables.stored(key)
                self._executables.store(key, held or serialize_executable.serialize(lowered.compile())[0])
                log.info("the executable for %d slices is ready", len(mesh.devices))
