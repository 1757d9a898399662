"""`Run`: what the training loop holds. It is the same class on every runtime."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from reslice._control import events
from reslice._data.batches import BatchShape, Rows, stream
from reslice._data.shapes import TrainingShapes
from reslice._errors import ResliceError
from reslice._mesh import build_mesh, place
from reslice._runtimes.base import JitContext, World
from reslice._script import Script
from reslice._session import Session

T = TypeVar("T")


class Run:
    """One epoch of a job. `@reslice.elastic` makes it; keep nothing of it, or of its mesh, outside `main`."""

    def __init__(self, script: Script, world: World) -> None:
        self._script, self._world = script, world
        self._mesh = build_mesh(world.slices, script.axes)
        self._replicated = NamedSharding(self._mesh, PartitionSpec())
        self._session, self._shapes = Session(script, world, self._mesh), TrainingShapes(world, self._mesh)

    @property
    def mesh(self) -> Mesh:
        """This epoch's mesh, with `slice` as its first axis. It is also the current mesh."""
        return self._mesh

    @property
    def slice_count(self) -> int:
        return len(self._world.slices)

    @property
    def step(self) -> int:
        """How many steps have been committed."""
        return self._session.step

    @property
    def is_leader(self) -> bool:
        """True in the one process that should log."""
        return self._world.is_leader

    @property
    def replayed(self) -> bool:
        """Whether the step just committed had been committed before a crash. Skip your own metrics if so."""
        return self.step <= self._session.reached

    def restore(self, init: Callable[[], T], specs: Any = None) -> T:
        """The state to go on from: a snapshot, else a checkpoint, else, on a first start only, `init()`.

        `specs` is a pytree prefix of `PartitionSpec`s, or a function from the state's shapes to one. State is
        replicated by default. `init` is traced at every entry, so it must work under `jax.jit`.

            params, opt_state = run.restore(init_state, P("fsdp"))
        """
        if not callable(init) or not jax.tree_util.all_leaves([init]):
            raise ResliceError("run.restore takes the function that makes the state, not the state")
        state: T = self._session.restore(init, specs)
        return state

    def jit(self, function: Callable[..., T], **options: Any) -> Callable[..., T]:
        """`jax.jit`. On MultiController it also keeps executables across resizes, and compiles ahead for one."""
        return self._world.jit(function, options, JitContext(self._mesh, self._shapes.known, self._session.compiling))

    def batches(
        self,
        dataset: Any,
        *,
        global_batch: int,
        steps: int,
        pad: bool = False,
        axes: Sequence[str] | None = None,
    ) -> Iterator[Any]:
        """The batches of the steps from `run.step` up to `steps`, sharded over the mesh.

        Step k gets rows k × `global_batch` onward, wrapping around, however many slices there are. With `pad`
        the batch need not divide evenly, and each item is `(batch, weights)`, with weight 0 for padding. Rows
        are split over `slice` and `axes`, which by default are all the others. `steps` is the step to stop at, so
        each loop of a script needs a higher one than the loop before.
        """
        self._session.restored("run.batches")
        if self._world.in_batch:
            raise ResliceError("run.batches follows the training step, so it cannot nest; evaluate with run.shard")
        rows, shape = Rows(dataset), self._shapes.add(BatchShape.on(self._mesh, global_batch, axes, pad))
        self._session.experiment.see_loop(self.step, rows, shape.global_batch, int(steps))
        return self._each_batch(rows, shape, steps)

    def shard(self, batch: T, *, axes: Sequence[str] | None = None) -> T:
        """Puts a global batch that every host has read, from a tracked iterator or for an evaluation, on the mesh.

        Only the training batch decides which sizes the job can have. Any other that does not divide is replicated.
        Before `run.batches` is called, the first that is sharded outside `run.phase` counts as the training batch.
        """
        is_first = not self._shapes.known
        sharded: T = self._shapes.shard(batch, axes, may_be_training=self._session.phase != "user")
        if is_first and self._shapes.known:
            self._session.experiment.see_stream(self._shapes.known[0].global_batch)
        return sharded

    def key(self) -> jax.Array:
        """A PRNG key that depends on the seed and the step alone."""
        # Derived on the host: JAX's own fold_in would cost a compilation in every epoch.
        digest = hashlib.shake_256(f"reslice key 1/{self._script.seed}/{self.step}".encode())
        data = np.frombuffer(digest.digest(4 * self._key_words), "<u4")
        key: jax.Array = jax.random.wrap_key_data(place(data, self._replicated))
        if isinstance(key, jax.core.Tracer) and self._session.phase != "restore":
            raise ResliceError("run.key() under jit would be compiled in as a constant; pass the key as an argument")
        return key

    def track(self, name: str, obj: T) -> T:
        """Saves `obj.get_state()` with each step, and calls `obj.set_state` to restore it. Returns `obj`."""
        self._session.tracker.add(name, obj)
        return obj

    @contextmanager
    def phase(self, name: str, *, timeout: float | None = None) -> Iterator[None]:
        """Slow work that is no hang until `timeout` seconds have passed, such as an evaluation."""
        with self._session.in_phase(events.Entered(phase="user", name=name[:100], timeout=timeout)):
            yield

    def commit(self, state: Any, *, loss: Any = None) -> None:
        """Ends a step. This is where Reslice snapshots and checkpoints the state and all that is tracked.

        For a resize, `main` is left when `run.batches` is next asked for a batch, or, in any other loop, here.
        """
        self._session.commit(state, loss)

    @cached_property
    def _key_words(self) -> int:
        return int(jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0))).size)

    def _each_batch(self, rows: Rows, shape: BatchShape, steps: int) -> Iterator[Any]:
        todo = range(self.step, steps)
        self._session.begin_loop(steps)
        for step, batch in zip(todo, stream(rows, shape, self._mesh, todo), strict=True):
            self._world.in_batch = True
            try:
                yield (batch, shape.weights(self._mesh)) if shape.pad else batch
            finally:
                self._world.in_batch = False
            self._session.end_batch()
            if self.step != step + 1:
                raise ResliceError(f"run.commit must be called once for each batch, not {self.step - step} times")
        self._session.end_loop(steps, trained=bool(todo))


def enter(script: Script, world: World) -> Any:
    """Runs `main` for one epoch. If it returns, the final checkpoint is committed."""
    world.emit(events.Entered(phase="start"))
    run = Run(script, world)
    session = run._session
    with jax.set_mesh(run.mesh):
        try:
            try:
                result = script.main(run)
            except SystemExit as stop:
                if stop.code or session.paused:
                    raise
                result = None  # sys.exit(0) is a return, and owes the same checkpoint.
            session.finish()
        except BaseException as error:
            session.abandon(error)
            raise
    world.emit(events.Entered(phase="returned"))
    return result
