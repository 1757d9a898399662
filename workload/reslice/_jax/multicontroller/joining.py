"""Forms a new `jax.distributed` world, with the hosts renumbered for this epoch."""

import os
import socket
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import jax

from reslice._host.assignment import Assignment
from reslice._host.errors import ResliceError
from reslice._host.peers.connection import Connection
from reslice._host.peers.listening import listen
from reslice._host.peers.messages import OpenRelay
from reslice._host.peers.rendezvous import RendezvousClient
from reslice._host.settings import Settings
from reslice._jax import compat
from reslice._jax.multicontroller.compile import compilation_cache
from reslice._jax.multicontroller.failures import DevicesMissing, StartFailure, is_missing_backend
from reslice._trainer.mesh import group_by_slice
from reslice.protocol import Address, Directive

_REMEDIES = {
    "tpu": "Install jax[tpu] in the image",
    "gpu": "Install jax[cuda12] in the image, and on GKE put /usr/local/nvidia/lib64 on LD_LIBRARY_PATH",
}
_LOOPBACK = "127.0.0.1"
_EXECUTABLE_COPIES = 3
_MAX_PROBES_PER_SECOND = 10_000
"""How often all ranks together check whether the coordinator is listening yet."""
_NO_TIMEOUT = 10**6
"""The agent enforces the deadlines. JAX's own would end the process with a less useful message."""


@dataclass(frozen=True)
class _StartPlan:
    coordinator: OpenRelay
    stores: list[Address]
    cache_probe: str


@dataclass(frozen=True)
class _Backend:
    topology: str
    cache_identity: str | None
    device_count: int


@dataclass(frozen=True)
class _Backends:
    leader_topology: str
    share_cache: bool
    device_counts: Sequence[int]
    """That of most hosts, and then those of the others."""


@dataclass(frozen=True)
class Joined:
    slices: list[list[jax.Device]]
    stores: list[Address]
    """The agents that store executables: one in each of the first few slices."""
    topology: str
    """As the leader sees it, so that all ranks use the same keys for executables."""


def megascale_environment(directive: Directive) -> dict[str, str]:
    """Describes the slices to libtpu. The variables that describe the inside of a slice stay as GKE set them."""
    assert directive.leader is not None and directive.rank is not None
    return {
        "MEGASCALE_NUM_SLICES": str(len(directive.slices)),
        "MEGASCALE_SLICE_ID": str(directive.rank // directive.hosts_per_slice),
        "MEGASCALE_COORDINATOR_ADDRESS": directive.leader.host,
    }


def nccl_environment(xla_flags: str) -> dict[str, str]:
    """Has XLA end the process where it would abort a NCCL communicator.

    An aborted kernel returns as if it had finished, so its step's garbage would be rescued, saved or logged.
    """
    if xla_flags and not xla_flags.startswith("-"):  # XLA takes that for the name of a file of flags.
        xla_flags = Path(xla_flags).read_text().strip()
    return {
        "XLA_FLAGS": f"{xla_flags} --xla_gpu_nccl_terminate_on_error=true".strip(),
        "XLA_PYTHON_CLIENT_ABORT_COLLECTIVES_ON_FAILURE": "0",
    }


def join(assignment: Assignment, rendezvous: RendezvousClient, settings: Settings) -> Joined:
    """Returns only when every rank has its devices, so that a failed start can be tried again by all of them."""
    directive = assignment.directive
    assert directive.leader is not None
    leader, hosts, is_leader = directive.leader, directive.hosts_per_slice, directive.rank == 0
    kind, sockets = settings.accelerator_kind, settings.socket_directory

    with compilation_cache.probe_file(write=is_leader) as probe:

        def make_plan(agents: list[Address]) -> _StartPlan:
            stores = agents[::hosts][:_EXECUTABLE_COPIES]
            return _StartPlan(coordinator=_place_coordinator(leader, sockets), stores=stores, cache_probe=probe)

        plan = rendezvous.agree("join", assignment.agent, make_plan)
        if assignment.agent.host == _LOOPBACK or (sockets and kind == "cpu"):
            compat.bind_gloo_to(assignment.agent.host)
        devices = _start_backend(assignment, plan.coordinator, kind)
        topology = compat.topology_fingerprint(devices)
        identity = compilation_cache.cache_identity(plan.cache_probe, topology)
        own = _Backend(topology=topology, cache_identity=identity, device_count=jax.local_device_count())
        backends = rendezvous.agree("joined", own, _compare)
    _require_equal_hosts(own.device_count, backends.device_counts)
    if not backends.share_cache:
        compilation_cache.turn_off(explain=is_leader)

    per_slice = len(devices) // len(directive.slices)
    in_order = [devices[first : first + per_slice] for first in range(0, len(devices), per_slice)]
    return Joined(group_by_slice(devices) if kind == "tpu" else in_order, plan.stores, backends.leader_topology)


def _compare(backends: list[_Backend]) -> _Backends:
    share_cache = compilation_cache.is_shared([backend.cache_identity for backend in backends])
    hosts = Counter(backend.device_count for backend in backends)
    counts = sorted(hosts, key=lambda count: (hosts[count], count), reverse=True)
    return _Backends(leader_topology=backends[0].topology, share_cache=share_cache, device_counts=counts)


def _require_equal_hosts(own: int, counts: Sequence[int]) -> None:
    """XLA starts with whatever devices each host shows, so a GPU that has fallen off the bus raises no error."""
    usual, *odd = counts
    if odd:
        shows = f"it shows {own}" if own in odd else f"another host shows {odd[0]}"
        raise DevicesMissing(f"{shows} devices, where the others show {usual}", is_own=own in odd)


def _place_coordinator(leader: Address, sockets: Path | None) -> OpenRelay:
    if sockets:
        return OpenRelay(target=leader, socket=str(sockets / f"coordinator-{os.getpid()}"))
    listener, free = listen(leader.host)
    listener.close()
    return OpenRelay(target=free)


def _start_backend(assignment: Assignment, coordinator: OpenRelay, kind: str) -> list[jax.Device]:
    directive = assignment.directive
    if kind == "tpu":
        os.environ.update(megascale_environment(directive))
    elif kind == "gpu":
        os.environ.update(nccl_environment(os.environ.get("XLA_FLAGS", "").strip()))
    try:
        if (ranks := len(directive.slices) * directive.hosts_per_slice) > 1:
            _initialize(assignment, coordinator, ranks)
        devices = jax.devices()
    except (RuntimeError, OSError) as error:
        raise _diagnose(error, kind) from error
    require_accelerators(kind)
    return sorted(devices, key=lambda device: (device.process_index, device.id))


def require_accelerators(kind: str) -> None:
    """JAX falls back to the CPU with only a line in the log. If JAX_PLATFORMS is set, the user chose the CPU."""
    if kind != "cpu" and jax.default_backend() == "cpu" and not jax.config.values["jax_platforms"]:
        try:
            jax.devices("cuda" if kind == "gpu" else kind)
        except RuntimeError as error:  # It tells why the backend did not start.
            raise _diagnose(error, kind) from error
        raise ResliceError(f"the job asks for {kind.upper()}s, but JAX's default platform is set to the CPU")


def _diagnose(error: Exception, kind: str) -> Exception:
    if not is_missing_backend(error):
        return StartFailure(str(error))
    remedy = _REMEDIES.get(kind, "Check JAX_PLATFORMS")
    return ResliceError(f"the job asks for {kind.upper()}s, but JAX finds none. {remedy}. JAX says: {error}")


def _initialize(assignment: Assignment, coordinator: OpenRelay, ranks: int) -> None:
    host, port = coordinator.target.host, coordinator.target.port
    if rank := assignment.directive.rank or 0:
        address = _open_relay(assignment, coordinator)
        while not (coordinator.socket or _is_listening(host, port)):  # gRPC would back off for a second.
            time.sleep(max(0.002, ranks / _MAX_PROBES_PER_SECOND))
    elif coordinator.socket:
        address = f"unix:{coordinator.socket}"
    else:
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.distributed.initialize(
        address,
        ranks,
        rank,
        cluster_detection_method="deactivate",  # Detection may ask a metadata server.
        coordinator_bind_address=address,
        initialization_timeout=_NO_TIMEOUT,
        heartbeat_timeout_seconds=_NO_TIMEOUT,
        shutdown_timeout_seconds=_NO_TIMEOUT,
    )


def _open_relay(assignment: Assignment, coordinator: OpenRelay) -> str:
    connection = Connection.open(assignment.agent, assignment.directive.secret, None)
    address = connection.call(coordinator)
    connection.socket.detach()  # It stays open until this process ends.
    return address


def _is_listening(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), 1):
        return True
    return False
