"""Stores compiled executables in the agents, and loads them in a later epoch.

The key of an executable is a digest of the program that it was compiled from, so a stale one is never found.
Either all ranks load the same executable or all compile, because a mix of the two deadlocks.
"""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.sharding import Mesh
from jax.stages import Compiled, Lowered
from jaxlib import version

from reslice._host.assignment import Assignment
from reslice._host.control import events
from reslice._host.errors import is_library
from reslice._host.log import log
from reslice._host.peers import messages
from reslice._host.peers.connection import Client, Connection, PeerError
from reslice._host.peers.executable_store import digest_of, receive_executable
from reslice._host.peers.rendezvous import RendezvousClient
from reslice._jax import compat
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
_MAX_HOLDERS = 8
_PARTITIONER = re.compile(r'(@CustomSPMDPartitioning\(.*?backend_config = ")(\d+)')
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_UNIDENTIFIED = "an unidentified partitioner"


@dataclass(frozen=True)
class _Vote:
    """The executable that a rank needs, and what its agent has under that key."""

    key: str | None
    agent: Address
    status: messages.ExecutableStatus


@dataclass(frozen=True)
class _Choice:
    digest: str = ""
    holders: Sequence[Address] = ()
    """Empty if the ranks must compile."""


def _choose(votes: list[_Vote]) -> _Choice:
    digest = next((vote.status.digest for vote in votes if vote.status.digest), None)
    if digest is None or any(vote.key != votes[0].key or vote.status.rejected for vote in votes):
        return _Choice()
    return _Choice(digest=digest, holders=[vote.agent for vote in votes if vote.status.digest == digest][:_MAX_HOLDERS])


def platform_of(mesh: Mesh, topology: str) -> object:
    """The devices and the compiler, as far as they decide an executable."""
    devices = [[getattr(device, trait, None) for trait in _DEVICE_TRAITS] for device in mesh.devices.flat]
    compiler = (
        jax.__version__,
        version.__version__,
        mesh.devices.flat[0].client.platform_version,
        *map(os.getenv, _COMPILER_VARIABLES),
        *map(jax.config.values.get, _COMPILER_SETTINGS),
        *(argument for argument in sys.argv if argument.startswith("--xla")),
    )
    return devices, topology, mesh.axis_names, compiler


def program_text(lowered: Lowered) -> str:
    """The same in every process that has traced the same program."""
    return _PARTITIONER.sub(lambda call: call[1] + _describe_partitioner(call[2]), lowered.as_text())


def _describe_partitioner(key: str) -> str:
    """For `custom_partitioning`, as in cuDNN's attention, a program has only the `id()` of a record in JAX.

    Dropping it would give attention with another scale or mask the same key, so what it stands for takes its place.
    """
    with suppress(KeyError, AttributeError):
        function, static = compat.partitioner(key)
        arguments = repr(static)
        # Only an installed library's code is sure to be the same in the next trainer.
        is_identified = is_library(function.__code__.co_filename) and not function.__closure__
        if is_identified and not _ADDRESS.search(arguments) and "..." not in arguments:
            return hashlib.sha256(f"{function.__module__}.{function.__qualname__}{arguments}".encode()).hexdigest()
    return _UNIDENTIFIED


def executable_key(lowered: Lowered, mesh: Mesh, options: Any, topology: str = "") -> str | None:
    """None for a program that cannot be identified safely, or whose callbacks point into this process."""
    text = program_text(lowered)
    if "_callback" in text or "is_host_transfer" in text or _UNIDENTIFIED in text:
        return None
    if (constants := compat.hidden_constants(lowered)) is None:
        return None
    text += "".join(hashlib.sha256(constant.tobytes()).hexdigest() for constant in constants)
    signature = [
        (leaf.shape, leaf.dtype, getattr(leaf, "weak_type", None)) for leaf in jax.tree.leaves(lowered.out_info)
    ]
    return hashlib.sha256(repr((signature, platform_of(mesh, topology), options)).encode() + text.encode()).hexdigest()


class Executables:
    def __init__(
        self,
        assignment: Assignment,
        rendezvous: RendezvousClient,
        stores: Sequence[Address],
        topology: str = "",
        emit: Callable[[events.Event], None] = lambda _: None,
    ) -> None:
        """`stores` are agents in different slices, so that the failure of one slice leaves a copy."""
        self._agent, self._directive = assignment.agent, assignment.directive
        self._rendezvous, self._stores, self._emit = rendezvous, stores, emit
        self._own = Client(self._agent, self._directive.secret, self._directive.deadlines.heartbeat)
        self.topology = topology

    def _connect(self, address: Address) -> Connection:
        return Connection.open(address, self._directive.secret, self._directive.deadlines.heartbeat)

    def _fetch(self, holder: Address, key: str, digest: str) -> bytes:
        with self._connect(holder) as connection:
            return receive_executable(connection, connection.call(messages.GetExecutable(key=key)), digest)

    def load(self, key: str | None, lowered: Lowered, mesh: Mesh | None = None) -> tuple[Compiled, bytes] | None:
        """All ranks must call this together. They all get an executable, or all get None."""
        own = messages.ExecutableStatus(digest=None, rejected=False)
        if key is not None:
            own = self._own.call(messages.FindExecutable(key=key))
        choice = self._rendezvous.agree("executable", _Vote(key, self._agent, own), _choose)
        if key is None:
            return None
        if not choice.holders:
            if own.digest or own.rejected:
                self._own.call(messages.DropExecutable(key=key))  # The one that is compiled now takes its place.
            return None
        holder = choice.holders[(self._directive.rank or 0) % len(choice.holders)]  # This spreads the load.
        loaded = None
        try:
            executable = self._fetch(self._agent if own.digest == choice.digest else holder, key, choice.digest)
            devices = jax.devices() if mesh is None else list(mesh.devices.flat)  # On TPUs, the orders differ.
            compiled = serialize_executable.deserialize_and_load(
                executable, lowered.in_tree, lowered.out_tree, execution_devices=devices
            )
            loaded = compiled, executable
        except Exception as error:
            log.warning("compiling, because a stored executable does not load: %s", error)
        if not self._rendezvous.agree("loaded", loaded is not None, all):
            return None
        self._emit(events.TryingExecutable(key=key))
        return loaded

    def stored(self, key: str) -> bytes | None:
        """The executable that this host's agent holds, if any."""
        digest = self._own.call(messages.FindExecutable(key=key)).digest
        return self._fetch(self._agent, key, digest) if digest else None

    def store(self, key: str, executable: bytes) -> None:
        digest = digest_of(executable)
        for store in self._stores:
            with suppress(PeerError), self._connect(store) as connection:
                if connection.call(messages.FindExecutable(key=key)).digest != digest:
                    connection.call(messages.PutExecutable(key=key, digest=digest, size=len(executable)), executable)
