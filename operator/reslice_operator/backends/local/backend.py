"""A job in a directory, as the control loop sees it."""

import json
import shutil
import socket
import subprocess
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import assert_never, final

from reslice_operator.api.spec import Spec
from reslice_operator.backends.local.command import Command
from reslice_operator.backends.local.credentials import Credentials
from reslice_operator.backends.local.devices import device_variables, usable_gpus
from reslice_operator.backends.local.directory import JobDirectory, write_json
from reslice_operator.backends.local.hosts import LocalHost
from reslice_operator.backends.local.stored import DirectoryBackend
from reslice_operator.control.backend import Job, Refused
from reslice_operator.control.environment import Endpoint
from reslice_operator.plan.actions import Action, Create, Delete, DeleteJob, ReplaceWorker, StopHost
from reslice_operator.plan.observed import Group, Heard, Host, Node

_MACHINE = Node(socket.gethostname(), uid="local")


@dataclass(frozen=True)
class _Slice:
    """What is stored of a slice, before its hosts are started."""

    name: str
    uid: str
    created: float
    size: int
    gpus: Sequence[str]
    deadline: float | None = None
    """The end of its grace period, once it is being deleted."""


@final
class LocalBackend(DirectoryBackend):
    def __init__(
        self, directory: JobDirectory, endpoint: Endpoint, lifeline: int, lock: int, on_exit: Callable[[], None]
    ) -> None:
        """Every host inherits `lifeline` and `lock`. `on_exit` is called from another thread when a host has ended."""
        super().__init__(directory)
        self._endpoint, self._credentials = endpoint, Credentials(directory.private)
        self._lifeline, self._lock, self._on_exit = lifeline, lock, on_exit
        stored = (_Slice(**json.loads(path.read_bytes())) for path in sorted(directory.slices.glob("*/slice.json")))
        self._slices = {record.name: record for record in stored}
        for record in self._slices.values():
            for host in self._hosts(record):
                self._watch(host, None)

    def _hosts(self, record: _Slice) -> list[LocalHost]:
        return [LocalHost(self._directory, record.name, index) for index in range(record.size)]

    def observe(self, job: Job, heard: Mapping[str, Heard], now: float) -> tuple[Mapping[str, Group], tuple[Host, ...]]:
        groups = {name: self._group(record, heard) for name, record in self._slices.items()}
        for name in [name for name, group in groups.items() if group.deleting and group.finished]:
            shutil.rmtree(self._directory.slices / name, ignore_errors=True)  # Its hosts' logs are kept elsewhere.
            del self._slices[name], groups[name]
        return groups, tuple(host for group in groups.values() for host in group.hosts)

    def _group(self, record: _Slice, heard: Mapping[str, Heard]) -> Group:
        def observe(host: LocalHost) -> Host:
            uid, running = f"{record.uid}-{host.index}", host.running
            return Host(
                host.name,
                uid,
                created=record.created,
                node=_MACHINE,
                scheduled_at=record.created,
                running=running,
                exit=None if running else host.exit(),
                warning=None if record.deadline is None else f"host {host.name} is being stopped",
                deadline=record.deadline,
                heard=heard.get(uid),
            )

        hosts = tuple(map(observe, self._hosts(record)))
        finished = not any(host.running for host in hosts)
        return Group(record.name, record.uid, hosts, deleting=record.deadline is not None, finished=finished)

    async def perform(self, job: Job, action: Action) -> None:
        match action:
            case Create(name):
                if name not in self._slices:
                    self._create(job, name)
            case Delete(name):
                if name in self._slices:
                    self._delete(self._slices[name], Command.of(job.spec).grace_seconds)
            case StopHost(name):
                for host in (host for record in self._slices.values() for host in self._hosts(record)):
                    if host.name == name:
                        host.stop(at_once=True)
            case ReplaceWorker() | DeleteJob():
                pass  # There is no Pathways here, and the directory is the user's to delete.
            case _:
                assert_never(action)

    def _keep(self, record: _Slice) -> None:
        (self._directory.slices / record.name).mkdir(exist_ok=True)
        write_json(self._directory.slices / record.name / "slice.json", asdict(record))
        self._slices[record.name] = record

    def _create(self, job: Job, name: str) -> None:
        spec = job.spec
        record = _Slice(name, str(uuid.uuid4()), time.time(), spec.shape.hosts, self._free_gpus(spec))
        try:
            self._keep(record)
            for host in self._hosts(record):
                token = self._credentials.token(f"{record.uid}-{host.index}")
                env = {"RESLICE_POD_IP": "127.0.0.1", **device_variables(spec, record.gpus, host.index)}
                self._watch(host, host.start(job, self._endpoint, token, env, self._lifeline, [self._lock]))
        except (OSError, ValueError) as error:
            raise Refused("CannotStart", f"a host cannot be started: {error}") from error

    def _free_gpus(self, spec: Spec) -> list[str]:
        gpus, taken = usable_gpus(spec), {gpu for record in self._slices.values() for gpu in record.gpus}
        free = [gpu for gpu in gpus if gpu not in taken]
        if gpus and len(free) < spec.shape.chips:
            raise Refused("NoFreeGPUs", f"a slice needs {spec.shape.chips} of this machine's {len(gpus)} GPUs")
        return free[: spec.shape.chips]

    def _watch(self, host: LocalHost, process: subprocess.Popen[bytes] | None) -> None:
        def wait() -> None:
            host.wait()
            self._on_exit()
            if process:
                process.wait()

        threading.Thread(target=wait, daemon=True).start()

    def _delete(self, record: _Slice, grace: int) -> None:
        for host in self._hosts(record):
            host.stop(at_once=False)
        record = self._slices[record.name] = replace(record, deadline=time.time() + grace)
        with suppress(OSError):  # The next controller would only delete it again.
            self._keep(record)
        self._on_exit()  # Its hosts may have ended already.
