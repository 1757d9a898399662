"""Keeps compiled executables in the agents, where they outlive trainers.

An executable is found by a digest of the program that it was compiled from, so a stale one is simply never
found. All ranks load the very same one or all compile: a mix deadlocks.
"""

import hashlib
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.sharding import Mesh
from jax.stages import Compiled, Lowered
from jaxlib import version, xla_client

from reslice._control import events
from reslice._log import log
from reslice._runtimes.multicontroller.assignment import Assignment
from reslice._runtimes.multicontroller.peers.connection import Connection, PeerError, redialling
from reslice._runtimes.multicontroller.peers.rendezvous import RendezvousClient
from reslice.protocol import Address

_COMPILER_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
_COMPILER_SETTINGS = (
    "jax_compiler_enable_remat_pass",
    "jax_disable_most_optimizations",
    "jax_exec_time_optimization_effort",
    "jax_memory_fitting_effort",
    "jax_memory_fitting_level",
    "jax_optimization_level",
    "jax_use_shardy_partitioner",
    "jax_xla_profile_version",
)
_DEVICE_TRAITS = ("id", "process_index", "device_kind", "slice_index", "coords", "core_on_chip", "compute_capability")
_MOST_HOLDERS = 8


def topology_fingerprint(devices: Sequence[jax.Device]) -> str:
    """What JAX's own cache knows of the hardware and its links. Empty if the backend does not describe them."""
    with suppress(jax.errors.JaxRuntimeError, AttributeError):  # It is no stable interface.
        return str(xla_client.get_topology_for_devices(list(devices)).fingerprint())
    return ""


def key_of(lowered: Lowered, mesh: Mesh, options: Any, topology: str = "") -> str | None:
    """None for a program that cannot be told from every other, or that points into this process."""
    text = lowered.as_text()
    if "_callback" in text or "is_host_transfer" in text:
        return None
    # JAX 0.12 keeps closed-over constants out of the text, yet stores them in the executable. It has no public
    # way to list them, so where this one is gone, nothing is kept.
    constants = getattr(getattr(lowered, "_lowering", None), "const_args", None)
    if constants is None or not all(isinstance(constant, np.ndarray) for constant in constants):
        return None
    text += "".join(hashlib.sha256(constant.tobytes()).hexdigest() for constant in constants)
    signature = [
        (leaf.shape, leaf.dtype, getattr(leaf, "weak_type", None)) for leaf in jax.tree.leaves(lowered.out_info)
    ]
    devices = [[getattr(device, trait, None) for trait in _DEVICE_TRAITS] for device in mesh.devices.flat]
    compiler = (
        jax.__version__,
        version.__version__,
        mesh.devices.flat[0].client.platform_version,
        *map(os.getenv, _COMPILER_VARIABLES),
        *map(jax.config.values.get, _COMPILER_SETTINGS),
        *(argument for argument in sys.argv if argument.startswith("--xla")),
    )
    return hashlib.sha256(
        repr((signature, devices, topology, mesh.axis_names, compiler, options)).encode() + text.encode()
    ).hexdigest()


class Executables:
    def __init__(
        self,
        release: Assignment,
        board: RendezvousClient,
        stores: Sequence[Address],
        topology: str = "",
        tell: Callable[[events.Event], None] = lambda _: None,
    ) -> None:
        """`stores` are agents in different slices, so that no one loss takes every copy."""
        self._agent, self._directive = release.agent, release.directive
        self._board, self._stores, self._tell = board, stores, tell
        self.topology = topology

    def _dial(self, address: Address) -> Connection:
        return Connection.dial(address, self._directive.secret, self._directive.deadlines.heartbeat)

    def _ask_agent(self, op: str, key: str | None) -> dict[str, Any]:
        def exchange() -> dict[str, Any]:
            with self._dial(self._agent) as wire:
                return wire.call(op, key=key)

        return redialling(exchange)

    def _fetch(self, holder: Address, key: str, digest: str) -> bytes:
        with self._dial(holder) as wire:
            executable = bytearray(wire.call("get_executable", key=key)["size"])
            wire.receive_into(memoryview(executable))
        if hashlib.sha256(executable).hexdigest() != digest:
            raise PeerError("the executable was altered on its way")
        return bytes(executable)

    def load(self, key: str | None, lowered: Lowered, mesh: Mesh | None = None) -> tuple[Compiled, bytes] | None:
        """For all ranks to call together. They all get an executable, or all get None."""

        def pick(votes: list[dict[str, Any]]) -> list[dict[str, Any]]:
            usable = key is not None and all(vote["key"] == key and not vote["failed"] for vote in votes)
            holders = [vote for vote in votes if vote["digest"] and usable]
            return [vote for vote in holders if vote["digest"] == holders[0]["digest"]][:_MOST_HOLDERS]

        held = self._ask_agent("has_executable", key)
        own = held["digest"]
        holders = self._board.agree("executable", {"key": key, **held, "agent": self._agent.model_dump()}, pick)
        if key is None or not holders:
            if own or held["failed"]:
                self._ask_agent("drop_executable", key)  # The one that is compiled now takes its place.
            return None
        picked = holders[(self._directive.rank or 0) % len(holders)]  # The ranks spread over the holders.
        digest, loaded = picked["digest"], None
        try:
            executable = self._fetch(self._agent if own == digest else Address(**picked["agent"]), key, digest)
            devices = jax.devices() if mesh is None else list(mesh.devices.flat)  # On TPUs, the orders differ.
            compiled = serialize_executable.deserialize_and_load(
                executable, lowered.in_tree, lowered.out_tree, execution_devices=devices
            )
            loaded = compiled, executable
        except Exception as error:
            log.warning("compiling, because a kept executable does not load: %s", error)
        if not self._board.agree("loaded", loaded is not None, all):
            return None
        self._tell(events.TryingExecutable(key=key))
        return loaded

    def holds(self, key: str) -> bytes | None:
        digest = self._ask_agent("has_executable", key)["digest"]
        return self._fetch(self._agent, key, digest) if digest else None

    def keep(self, key: str, executable: bytes) -> None:
        digest = hashlib.sha256(executable).hexdigest()
        for store in self._stores:
            with suppress(PeerError), self._dial(store) as wire:
                if wire.call("has_executable", key=key)["digest"] != digest:
                    wire.send(op="put_executable", key=key, digest=digest, size=len(executable))
                    wire.send_bytes(executable)
                    wire.receive()
