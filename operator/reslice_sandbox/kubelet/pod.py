"""One pod, from its volumes to its deletion."""

import asyncio
import ipaddress
import logging
import signal
from contextlib import suppress
from pathlib import Path

from reslice_operator.api.model import Json
from reslice_operator.kube.client import PODS, ApiError, Kube
from reslice_sandbox.config import Config
from reslice_sandbox.kubelet import volumes
from reslice_sandbox.kubelet.container import Container, timestamp
from reslice_sandbox.kubelet.environment import Host

_log = logging.getLogger(__name__)
_LONGEST_BACKOFF = 10


class PodRunner:
    def __init__(self, config: Config, kube: Kube, pod: Json, node: Json, tasks: asyncio.TaskGroup) -> None:
        metadata, spec = pod["metadata"], pod["spec"]
        self.names = metadata["namespace"], metadata["name"]
        self.over = False
        self._config, self._kube, self._pod, self._node = config, kube, pod, node
        self._directory = config.directory / "pods" / f"{metadata['name']}-{metadata['uid'][:8]}"
        # All of 127/8 is loopback, so each pod can have an address, and with it ports, of its own.
        self._ip = str(ipaddress.IPv4Address("127.1.0.0") + int(metadata["uid"][:8], 16) % (250 << 16))
        self._init = [Container(c, self.log(c["name"])) for c in spec.get("initContainers", ())]
        self._main = [Container(c, self.log(c["name"])) for c in spec["containers"]]
        self._started = timestamp()
        self._deleted, self._changed = asyncio.Event(), asyncio.Event()
        self._task = tasks.create_task(self._live())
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
        """The node has died, or the pod was deleted by force: no more is said of it."""
        self.over = True
        self._task.cancel()
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        for container in (*self._init, *self._main):
            container.signal(number)

    async def _live(self) -> None:
        self._directory.mkdir(exist_ok=True)
        phase = self._pod["status"].get("phase")
        if phase not in ("Succeeded", "Failed"):
            # A pod that is found running was on a node that died. Its processes died with it.
            if phase == "Pending" or self._pod["spec"]["restartPolicy"] != "Never":
                await self._run_until_over()
            for container in (*self._init, *self._main):
                if container.exit_code is None:
                    container.end(0 if container in self._init else 137)
            self.over = True
            await self._report()
        self.over = True
        await self._deleted.wait()
        while True:
            with suppress(ApiError):
                return await self._kube.delete(PODS.path(*self.names), self._pod["metadata"]["uid"], force=True)
            await asyncio.sleep(0.5)

    async def _run_until_over(self) -> None:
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
            if container.spec.get("restartPolicy") == "Always":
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
            await asyncio.sleep(min(_LONGEST_BACKOFF, max(1, container.restarts) / 2))

    async def _keep_reporting(self) -> None:
        while await self._changed.wait():
            self._changed.clear()
            await self._report()

    async def _report(self) -> None:
        while True:
            patch = {"metadata": {"uid": self._pod["metadata"]["uid"]}, "status": self._status()}
            try:
                await self._kube.request(
                    "PATCH", f"{PODS.path(*self.names)}/status", patch, patch_type="strategic-merge"
                )
            except ApiError as error:
                _log.info("cannot report pod %s: %s", self.names[1], error)
                if error.status not in (404, 409, 422):
                    await asyncio.sleep(0.5)
                    continue
            return

    def _status(self) -> Json:
        if self.over:
            phase = "Failed" if any(container.exit_code for container in self._main) else "Succeeded"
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
