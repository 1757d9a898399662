"""The self-test's own trainers. Each is a process, as under an agent, and reports each check as a line of JSON."""

import hashlib
import os
import secrets
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, TextIO

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import serialize_executable
from jax.sharding import Mesh, PartitionSpec

import reslice
from reslice._host.errors import ResliceError
from reslice._host.peers.slots import SnapshotSlot
from reslice._jax.multicontroller.joining import require_accelerators
from reslice._jax.multicontroller.shards import Shards
from reslice._trainer.checkpoints.files import path_of
from reslice._trainer.state.layout import Layout
from reslice.selftest._results import Findings, Result, failure

_WIDTH, _STEPS = 1024, 3
State = list[jax.Array]


def _step(state: State) -> State:
    """It has what is apt to vary between runs: a product, a sum over all devices, and a scatter with collisions."""
    weights, half, count = state
    square, rows = weights[:_WIDTH], jnp.arange(_WIDTH) % 7
    mixed = jnp.tanh(square[:64] @ square).sum(0) + jnp.zeros((7, _WIDTH)).at[rows].add(square).mean(0)
    return [0.9 * weights + 0.1 * jnp.sin(mixed + weights.mean()), half + 1, count + 1]


def _digest(state: State) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(np.asarray(leaf).tobytes()).digest() for leaf in state)).hexdigest()


def _advance(step: Callable[[State], State], state: State) -> str:
    for _ in range(_STEPS):
        state = jax.block_until_ready(step(state))
    return _digest(state)


@jax.jit
def _spin(weights: jax.Array, turns: jax.Array) -> jax.Array:
    """Stands in for a step that waits for a dead peer. It does end, in case a device cannot be stopped."""
    start = weights[:, :1] + jnp.zeros(8)
    result: jax.Array = jax.lax.fori_loop(0, turns, lambda _, x: jnp.sin(x) + 1, start)
    return result


@reslice.elastic
def _take_a_step(run: reslice.Run) -> float:
    state = run.restore(lambda: jnp.zeros(1 << 20))
    run.commit(state := state + 1)
    return float(state.mean())


class Trainer:
    def __init__(self, results: TextIO, slot: SnapshotSlot, files: tuple[Path, Path], megabytes: int) -> None:
        self._results, self._slot, self._megabytes = results, slot, megabytes
        self._executable, self._findings = files
        self._state: State = []

    def check(self, name: str, work: Callable[[], tuple[float, str]]) -> bool:
        try:
            seconds, detail = work()
            result = Result(check=name, verdict="pass", detail=detail, seconds=round(seconds, 3))
        except Exception as error:
            detail = str(error) if isinstance(error, ResliceError) else f"{type(error).__name__}: {error}"
            result = failure(name, detail)
        print(result.model_dump_json(), file=self._results, flush=True)
        return result.verdict == "pass"

    @cached_property
    def _layout(self) -> Layout:
        devices = jax.local_devices()
        rows = max(_WIDTH, self._megabytes * 10**6 // (4 * _WIDTH)) * len(devices)

        def init() -> State:
            return [jax.random.normal(jax.random.key(0), (rows, _WIDTH)), jnp.ones(9, jnp.bfloat16), jnp.int32(0)]

        specs = [PartitionSpec("data"), PartitionSpec(), PartitionSpec()]
        return Layout(init, specs, Mesh(np.array([devices]), ("slice", "data")))

    @cached_property
    def _shards(self) -> Shards:
        return Shards(self._layout)

    def _compile(self) -> Any:
        shapes = [leaf.raw for leaf in self._layout.arrays]
        return jax.jit(_step, out_shardings=[shape.sharding for shape in shapes]).lower(shapes).compile()

    def _rate(self, seconds: float) -> str:
        return f"{self._layout.nbytes / 1e9:.3g} GB at {self._layout.nbytes / 1e9 / seconds:.3g} GB/s"

    def devices(self, kind: str) -> tuple[float, str]:
        began = time.perf_counter()
        require_accelerators(kind)
        if kind != "cpu" and jax.default_backend() != kind:
            raise ResliceError(f"expected a {kind.upper()}, but JAX runs on the {jax.default_backend().upper()}")
        devices, seconds = jax.local_devices(), time.perf_counter() - began
        self._state = jax.block_until_ready(self._layout.initial())
        return seconds, f"{len(devices)} × {devices[0].device_kind}, with JAX {jax.__version__}"

    def snapshot(self) -> tuple[float, str]:
        step, buffer = self._compile(), self._slot.data(self._shards.share.size)
        self._state = jax.block_until_ready(step(self._state))
        began = time.perf_counter()
        self._shards.store(self._state, buffer)
        seconds = time.perf_counter() - began
        findings = Findings(state_digest=_digest(self._state), next_digest=_advance(step, self._state))
        self._findings.write_text(findings.model_dump_json())
        self._executable.write_bytes(serialize_executable.serialize(step)[0])
        return seconds, f"{self._rate(seconds)}, into memory that outlives the trainer"

    def rescue(self) -> tuple[float, str]:
        """Leaves the devices busy, as they are when a trainer is killed."""
        state = jax.block_until_ready(self._shards.load(self._slot.data(self._shards.share.size)))
        allowed, turns, took = 5 + 5 * self._layout.nbytes / 1e9, 1, 0.0
        jax.block_until_ready(_spin(state[0], turns))
        while took < 0.2:
            turns, began = 2 * turns, time.perf_counter()
            jax.block_until_ready(_spin(state[0], turns))
            took = time.perf_counter() - began
        threads, buffer = ThreadPoolExecutor(2), self._shards.new_buffer()
        turns = min(int(turns * 4 * allowed / took), 2**31 - 1)
        stuck = threads.submit(lambda: jax.block_until_ready(_spin(state[0], turns)))
        time.sleep(0.3)
        began = time.perf_counter()
        try:
            threads.submit(self._shards.store, state, buffer).result(allowed)
        except TimeoutError:
            raise ResliceError(f"the last state cannot be read within {allowed:.3g} s while a step is stuck") from None
        seconds = time.perf_counter() - began
        if stuck.done():
            raise ResliceError(
                f"the stand-in for a stuck step has ended too soon to tell: {stuck.exception() or 'no error'}"
            )
        if self._shards.checksum(buffer) != self._shards.checksum(self._slot.data(len(buffer))):
            raise ResliceError("the state that was read while a step was stuck differs from the snapshot")
        return seconds, f"{self._rate(seconds)}, while a step was stuck"

    def handover(self, kind: str, killed_at: float, ended_at: float) -> tuple[float, str]:
        require_accelerators(kind)
        jax.block_until_ready([jax.device_put(np.float32(1), device) for device in jax.local_devices()])
        detail = f"from SIGKILL until a new trainer has the devices; the old one ended in {ended_at - killed_at:.2f} s"
        return time.monotonic() - killed_at, detail

    @cached_property
    def _expected(self) -> Findings:
        return Findings.model_validate_json(self._findings.read_bytes())

    def restore(self) -> tuple[float, str]:
        buffer, began = self._slot.view(self._shards.share.size), time.perf_counter()
        self._state = self._shards.load(buffer)
        seconds = time.perf_counter() - began
        if _digest(self._state) != self._expected.state_digest:
            raise ResliceError("the restored state differs from the one that was saved")
        return seconds, f"{self._rate(seconds)}, bit for bit"

    def executable(self) -> tuple[float, str]:
        given, returned = jax.tree.structure(((self._state,), {})), jax.tree.structure(self._state)
        devices, began = list(self._layout.mesh.devices.flat), time.perf_counter()
        step = serialize_executable.deserialize_and_load(
            self._executable.read_bytes(), given, returned, execution_devices=devices
        )
        seconds = time.perf_counter() - began
        if not np.allclose(step(self._state)[0], self._compile()(self._state)[0], atol=1e-2):
            raise ResliceError("the loaded executable gives other results than a new one")
        return seconds, "the killed trainer's executable loads, and agrees with a new one"

    def determinism(self) -> tuple[float, str]:
        step, began = self._compile(), time.perf_counter()
        digests = {_advance(step, self._state) for _ in range(3)}
        if digests != {self._expected.next_digest}:
            raise ResliceError(
                f"the same steps give other bits {'each time' if len(digests) > 1 else 'in another process'}"
            )
        return time.perf_counter() - began, f"{_STEPS} steps give the same bits each time, and in another process"

    def checkpoint(self, parent: str) -> tuple[float, str]:
        """Saves one as a job would, resumes from it, and removes it."""
        directory, began = path_of(parent) / f"selftest-{secrets.token_hex(4)}", time.perf_counter()
        os.environ |= {"RESLICE_CHECKPOINT_DIRECTORY": str(directory), "RESLICE_LOG_LEVEL": "WARNING"}
        try:
            values = _take_a_step(), _take_a_step()
        finally:
            if directory.exists():
                directory.rmtree()
        if values != (1, 2):
            raise ResliceError("the second run has not resumed from the first one's checkpoint")
        return time.perf_counter() - began, f"saved, resumed and removed in {parent}"


def main() -> None:
    role, kind, directory, *numbers = sys.argv[1:]
    megabytes, results, slot, *files = map(int, numbers)
    executable, findings = (Path(f"/proc/self/fd/{number}") for number in files)
    output = os.fdopen(results, "w")
    trainer = Trainer(output, SnapshotSlot(slot), (executable, findings), megabytes)
    if role == "first":
        if trainer.check("devices", lambda: trainer.devices(kind)) and trainer.check("snapshot", trainer.snapshot):
            trainer.check("rescue", trainer.rescue)
            sys.stdin.read()  # Until it is killed.
    elif role == "checkpoint":
        trainer.check("checkpoint", lambda: trainer.checkpoint(directory))
    else:
        print("ready", file=output, flush=True)
        killed_at, ended_at = map(float, input().split())
        if trainer.check("handover", lambda: trainer.handover(kind, killed_at, ended_at)) and trainer.check(
            "restore", trainer.restore
        ):
            trainer.check("executable", trainer.executable)
            trainer.check("determinism", trainer.determinism)
    os._exit(0)


if __name__ == "__main__":
    main()
