"""Starts and stops a sandbox."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Self, TypeVar

from reslice_operator.api import HEAD_TAINT, POOL_LABEL
from reslice_operator.api.accelerators import SHAPES, Shape
from reslice_operator.api.model import Json
from reslice_operator.backends.kubernetes.client import NODES, PODS
from reslice_operator.backends.kubernetes.views import holds
from reslice_sandbox import SandboxError, bundled, credentials, nodes, processes, tools
from reslice_sandbox.client import Client
from reslice_sandbox.config import FILE_NAME, LOOPBACK_SERVICE, Config
from reslice_sandbox.jobset.admission import definitions

T = TypeVar("T")
OPERATOR_NAMESPACE = "reslice-system"
_CHART = bundled("charts/reslice")
_OWN_FILES = ("pki", "etcd", "pods", "pathways", "logs", "cache", "bin", "installed", "kubeconfig", FILE_NAME)


def wait_for(condition: Callable[[], T | None], what: str, timeout: float = 120) -> T:
    """Polls the condition, and returns its first result that is true."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() >= deadline:
            raise SandboxError(f"timed out after {timeout:g} s waiting for {what}")
        time.sleep(0.15)
    return result


class Sandbox(Client):
    service_address = LOOPBACK_SERVICE

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._supervisor: subprocess.Popen[bytes] | None = None

    @classmethod
    def open(cls, directory: Path) -> Self:
        if not (directory / FILE_NAME).exists():
            raise SandboxError(f"there is no sandbox in {directory}")
        return cls(Config.load(directory))

    @classmethod
    def up(
        cls,
        directory: Path,
        slices: int,
        shape: Shape = SHAPES["cpu"],
        *,
        detach: bool = False,
        install_jobset: Callable[["Sandbox"], None] | None = None,
    ) -> Self:
        """Returns when the operator is ready. Unless detached, the sandbox ends with the calling thread."""
        sandbox = cls(_prepare(directory.resolve(), cls.service_address, jobset_stand_in=install_jobset is None))
        try:
            sandbox._start(detach)
            if install_jobset:
                install_jobset(sandbox)
            else:
                sandbox.apply(*definitions(sandbox.config))
            sandbox.await_definitions()
            sandbox._install(slices, shape)
        except BaseException as error:
            sandbox._end()
            if isinstance(error, SandboxError):
                raise SandboxError(f"{error}\nThe logs are in {directory / 'logs'}.") from None
            raise
        return sandbox

    def down(self) -> None:
        """Ends every process and removes the sandbox's own files. Anything else in its directory stays."""
        self._end()
        _remove_own_files(self.config.directory)

    def _end(self) -> None:
        processes.end_all(self.config.id)
        if self._supervisor:
            self._supervisor.wait()

    def _start(self, detach: bool) -> None:
        command = [sys.executable, "-m", "reslice_sandbox.supervisor", str(self.config.directory)]
        with self.config.log("supervisor").open("ab") as log:
            self._supervisor = subprocess.Popen(
                command if detach else processes.tied_to_parent(command, signal.SIGTERM),
                env=os.environ | {processes.MARKER: self.config.id},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_for(self.is_serving, "the API server", timeout=60)

    def _install(self, slices: int, shape: Shape) -> None:
        for node in nodes.system_nodes():
            self.request("POST", NODES.path(), node)
        for index in range(slices):
            self.add_slice(f"slice-{index}", shape)
        restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.request("POST", "/api/v1/namespaces", {"metadata": {"name": OPERATOR_NAMESPACE, "labels": restricted}})
        self.install_chart()
        self.await_definitions()
        (self.config.directory / "installed").touch()
        self.await_operators()

    def await_definitions(self) -> None:
        """Waits until every CRD is served. `kubectl wait` would fail on a CRD that has no conditions yet."""
        path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
        wait_for(lambda: all(holds(crd, "Established") for crd in self.request("GET", path)["items"]), "the CRDs")

    def install_chart(self, values: Mapping[str, object] | None = None, chart: Path = _CHART) -> None:
        """Installs or upgrades the operator."""
        ours = {
            "channel": {"url": f"https://127.0.0.1:{self.config.channel_port}", "extraIPs": ["127.0.0.1"]},
            "bindAddress": "$(POD_IP)",
            "nodeSelector": {POOL_LABEL: nodes.SYSTEM_POOL},
            "tolerations": [{"key": HEAD_TAINT, "operator": "Exists"}],
            "progressSeconds": 1,
        }
        text = json.dumps(ours | dict(values or {}))
        self.helm("upgrade", "--install", "reslice", str(chart), "-n", OPERATOR_NAMESPACE, "-f", "-", stdin=text)

    def add_slice(self, pool: str, shape: Shape) -> None:
        for node in nodes.slice_nodes(pool, shape):
            self.request("POST", NODES.path(), node)

    def ready_operators(self) -> list[Json]:
        return [
            pod
            for pod in self.request("GET", PODS.path(OPERATOR_NAMESPACE))["items"]
            if "deletionTimestamp" not in pod["metadata"]
            and any(container["ready"] for container in pod["status"].get("containerStatuses", ()))
        ]

    def await_operators(self, count: int = 1, *, other_than: Iterable[Json] = (), timeout: float = 120) -> list[Json]:
        """Waits until `count` operators are ready, and none still runs a container of the pods in `other_than`."""

        def containers(pods: Iterable[Json]) -> set[str]:
            return {pod["status"]["containerStatuses"][0]["containerID"] for pod in pods}

        def ready() -> list[Json] | None:
            pods = self.ready_operators()
            return pods if len(pods) == count and not gone & containers(pods) else None

        gone = containers(other_than)
        return wait_for(ready, "the operator", timeout)


def _prepare(directory: Path, service_address: str, *, jobset_stand_in: bool) -> Config:
    programs = tools.install()
    if (directory / FILE_NAME).exists():
        if processes.members(Config.load(directory).id):
            raise SandboxError(f"a sandbox is running in {directory}; end it with `reslice sandbox down`")
        _remove_own_files(directory)
    if taken := [name for name in _OWN_FILES if (directory / name).exists()]:
        raise SandboxError(f"{directory / taken[0]} is in the way; give the sandbox a directory of its own")
    directory.mkdir(parents=True, exist_ok=True)
    config = Config(
        id=secrets.token_hex(16),
        directory=directory,
        tools=programs,
        working_directory=Path.cwd(),
        token=secrets.token_urlsafe(32),
        jobset_stand_in=jobset_stand_in,
        service_address=service_address,
    )
    (directory / FILE_NAME).touch(mode=0o600)
    (directory / FILE_NAME).write_text(config.model_dump_json())
    for name in ("logs", "pods", "bin"):
        (directory / name).mkdir(mode=0o700)
    for name in ("kubectl", "helm"):
        (directory / "bin" / name).symlink_to(programs / name)
    credentials.create(config)
    return config


def _remove_own_files(directory: Path) -> None:
    for name in _OWN_FILES:
        if (directory / name).is_dir():
            shutil.rmtree(directory / name)
        else:
            (directory / name).unlink(missing_ok=True)
