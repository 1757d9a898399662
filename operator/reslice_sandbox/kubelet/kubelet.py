"""Keeps the simulated nodes alive, and starts a runner for each pod that is bound to one."""

import asyncio
import time
from contextlib import suppress

from reslice_operator.api.model import Json, format_micro_time, format_time
from reslice_operator.backends.kubernetes.client import LEASES, NODES, PODS, ApiError, Kube
from reslice_sandbox.config import Config
from reslice_sandbox.kubelet import network
from reslice_sandbox.kubelet.pod import PodRunner
from reslice_sandbox.nodes import POWER, SIMULATED
from reslice_sandbox.watching import Mirror

_LEASE_RENEWAL_SECONDS = 2.0


class Kubelet:
    def __init__(self, config: Config, kube: Kube) -> None:
        self._config, self._kube = config, kube
        self._nodes = Mirror(config, NODES, self._node_changed, labelSelector=SIMULATED)
        self._pods = Mirror(config, PODS, self._pod_changed)
        self._powered: dict[str, Json] = {}
        self._runners: dict[str, PodRunner] = {}
        self._tasks = asyncio.TaskGroup()
        self._power_changed = asyncio.Event()

    async def run(self) -> None:
        await network.serve_logs(self._config, self._runners)
        await network.serve_channel(self._config, self._runners)
        async with self._tasks:
            self._tasks.create_task(self._nodes.run())
            self._tasks.create_task(self._pods.run())
            while True:
                self._power_changed.clear()
                for node in list(self._powered.values()):
                    with suppress(ApiError):
                        await self._renew(node)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._power_changed.wait(), _LEASE_RENEWAL_SECONDS)

    async def _renew(self, node: Json) -> None:
        name = node["metadata"]["name"]
        spec = {"holderIdentity": name, "renewTime": format_micro_time(time.time())}
        try:
            await self._kube.request("PATCH", LEASES.path("kube-node-lease", name), {"spec": spec})
        except ApiError:
            await self._kube.request("POST", LEASES.path("kube-node-lease"), {"metadata": {"name": name}, "spec": spec})
        ready = [c["status"] for c in node["status"].get("conditions", ()) if c["type"] == "Ready"]
        # Only a user or a test sets Ready to False, so that value is left alone.
        if ready == ["Unknown"] or "addresses" not in node["status"]:
            now = format_time(int(time.time()))
            condition = {
                "type": "Ready",
                "status": "True",
                "lastHeartbeatTime": now,
                "lastTransitionTime": now,
            }
            status = {
                "conditions": [condition],
                "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
                "daemonEndpoints": {"kubeletEndpoint": {"Port": self._config.kubelet_port}},
            }
            await self._kube.request("PATCH", f"{NODES.path(name=name)}/status", {"status": status})

    def _node_changed(self, node: Json) -> None:
        metadata = node["metadata"]
        on = metadata["uid"] in self._nodes.objects and metadata.get("annotations", {}).get(POWER) != "off"
        was_on = self._powered.pop(metadata["name"], None) is not None
        if on:
            self._powered[metadata["name"]] = node
        if on != was_on:
            self._power_changed.set()
            for pod in list(self._pods.objects.values()):
                self._pod_changed(pod)

    def _pod_changed(self, pod: Json) -> None:
        uid = pod["metadata"]["uid"]
        node = self._powered.get(pod["spec"].get("nodeName"))
        if node is None or uid not in self._pods.objects:
            if runner := self._runners.pop(uid, None):
                runner.abandon()
        elif uid in self._runners:
            self._runners[uid].update(pod)
        else:
            self._runners[uid] = PodRunner(self._config, self._kube, pod, node, self._tasks)
