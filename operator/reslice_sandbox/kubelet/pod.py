"""Runs one pod: prepares its volumes, runs its containers, reports its status and completes its deletion."""

import asyncio
import ipaddress
import logging
import signal
from pathlib import Path

import tenacity

from reslice_operator.api.model import Json
from reslice_operator.backends.kubernetes.client import PODS, ApiError, Kube
from reslice_sandbox.config import Config
from reslice_sandbox.kubelet import volumes
from reslice_sandbox.kubelet.container import Container, timestamp
from reslice_sandbox.kubelet.environment import Host

_log = logging.getLogger(__name__)
_MAX_BACKOFF_SECONDS = 10
_POD_IS_GONE = (404, 409, 422)
"""How the API server answers for a pod that has been deleted or replaced."""
_until_accepted = tenacity.retry(
    retry=tenacity.retry_if_exception_type(ApiError),
    wait=tenacity.wait_fixed(0.5),
    before_sleep=tenacity.before_sleep_log(_log, logging.INFO),
)


class PodRunner:
    def __init__(self, config: Config, kube: Kube, pod: Json, node: Json, tasks: asyncio.TaskGroup) -> None:
        metadata, spec = pod["metadata"], pod["spec"]
        self.names = metadata["namespace"], metadata["name"]
        self.finished = False
        self._config, self._kube, self._pod, self._node = config, kube, pod, node
        self._directory = config.directory / "pods" / f"{metadata['name']}-{metadata['uid'][:8]}"
        # All of 127/8 is loopback, so each pod can have an address, and with it ports, of its own.
        self._ip = str(ipaddress.IPv4Address("127.1.0.0") + int(metadata["uid"][:8], 16) % (250 << 16))
        self._init = [Container(c, self.log(c["name"])) for c in spec.get("initContainers", ())]
        self._main = [Container(c, self.log(c["name"])) for c in spec["containers"]]
        self._started = timestamp()
        self._deleted, self._changed = asyncio.Event(), asyncio.Event()
        self._task = tasks.create_task(self._run_lifecycle())
        self.update(pod)

    def log(self, container: str) -> Path:
        return self._directory / f"{Path(container).name}.log"

    def endpoint(self, port_name: str) -> tuple[str, int] | None:
        ports = [c.port(port_name) for c in self._main if c.ready and not self._deleted.is_set()]
        return next(((self._ip, port) for port in ports if port), None)

    def update(self, pod: Json) -> None:
        self._pod = pod
        if "deletionTimestamp" in pod["metadata"]:
            self._deleted.set()

    def abandon(self) -> None:
        """Kills the pod and reports nothing more, as when its node dies or it is deleted by force."""
        self.finished = True
        self._task.cancel()
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        for container in (*self._init, *self._main):
            container.signal(number)

    @property
    def _init_failed(self) -> bool:
        """After an init container fails, the later containers never start, and stay in the waiting state."""
        return any(c.exit_code and not c.is_sidecar for c in self._init)

    async def _run_lifecycle(self) -> None:
        self._directory.mkdir(exist_ok=True)
        phase = self._pod["status"].get("phase")
        if phase not in ("Succeeded", "Failed"):
            # A pod that is found running was on a node that died. Its processes died with it.
            if phase == "Pending" or self._pod["spec"]["restartPolicy"] != "Never":
                await self._run_containers()
            for container in (*self._init, *self._main):
                if container.exit_code is None and not (self._init_failed and "waiting" in container.state):
                    container.end(0 if container in self._init else 137)
            self.finished = True
            await self._report()
        self.finished = True
        await self._deleted.wait()
        await self._delete()

    @_until_accepted
    async def _delete(self) -> None:
        await self._kube.delete(PODS.path(*self.names), self._pod["metadata"]["uid"], grace=0)

    async def _run_containers(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            helpers = [tasks.create_task(self._keep_reporting())]
            running = tasks.create_task(self._run(tasks, helpers))
            helpers.append(tasks.create_task(self._terminate(running)))
            await asyncio.wait([running])
            self._signal(signal.SIGKILL)
            for helper in helpers:
                helper.cancel()

    async def _terminate(self, running: asyncio.Task[None]) -> None:
        await self._deleted.wait()
        if any("running" in container.state for container in self._main):
            self._signal(signal.SIGTERM)
            await asyncio.sleep(self._pod["metadata"].get("deletionGracePeriodSeconds", 30))
        running.cancel()

    async def _run(self, tasks: asyncio.TaskGroup, helpers: list[asyncio.Task[None]]) -> None:
        for container in self._init:
            if container.is_sidecar:
                helpers.append(tasks.create_task(self._keep_running(container, "Always")))
                continue
            await self._keep_running(container, "Never")
            if container.exit_code:
                return
        await asyncio.gather(*(self._keep_running(c, self._pod["spec"]["restartPolicy"]) for c in self._main))

    async def _keep_running(self, container: Container, policy: str) -> None:
        while not self._deleted.is_set():
            try:
                places = await volumes.materialize(self._kube, self._pod, self._directory)
                host = Host(self._config, self._kube, self._pod, self._node, self._ip, places)
                await container.start(await host.launch(container.spec))
            except (ApiError, KeyError, ValueError, OSError) as error:
                container.state = {"waiting": {"reason": "CreateContainerError", "message": str(error)}}
            else:
                self._changed.set()
                if not container.ready:
                    await container.become_ready(self._ip)
                    self._changed.set()
                await container.wait()
                if self._deleted.is_set() or policy == "Never" or (policy == "OnFailure" and not container.exit_code):
                    return
                container.restarts += 1
            self._changed.set()
            await asyncio.sleep(min(_MAX_BACKOFF_SECONDS, max(1, container.restarts) / 2))

    async def _keep_reporting(self) -> None:
        while await self._changed.wait():
            self._changed.clear()
            await self._report()

    @_until_accepted
    async def _report(self) -> None:
        patch = {"metadata": {"uid": self._pod["metadata"]["uid"]}, "status": self._status()}
        try:
            await self._kube.request("PATCH", f"{PODS.path(*self.names)}/status", patch, patch_type="strategic-merge")
        except ApiError as error:
            if error.status not in _POD_IS_GONE:
                raise
            _log.info("cannot report pod %s: %s", self.names[1], error)

    def _status(self) -> Json:
        if self.finished:
            phase = "Failed" if any(container.exit_code != 0 for container in self._main) else "Succeeded"
        else:
            phase = "Pending" if any("waiting" in c.state and not c.restarts for c in self._main) else "Running"
        ready = str(all(container.ready for container in self._main))
        return {
            "phase": phase,
            "podIP": self._ip,
            "podIPs": [{"ip": self._ip}],
            "startTime": self._started,
            "conditions": [
                {"type": kind, "status": ready, "lastTransitionTime": timestamp()}
                for kind in ("Ready", "ContainersReady")
            ],
            "initContainerStatuses": [container.status() for container in self._init],
            "containerStatuses": [container.status() for container in self._main],
        }
