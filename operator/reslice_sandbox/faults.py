"""Inspects a job on the sandbox, and injects faults into it with real signals."""

import signal

from reslice_operator.api import HEAD_JOB, JOB_LABEL
from reslice_operator.api.model import Json
from reslice_operator.api.status import Status
from reslice_operator.backends.kubernetes.client import NODES, PODS, TRAINING_JOBS
from reslice_sandbox import SandboxError
from reslice_sandbox.nodes import POWER
from reslice_sandbox.processes import signal_group
from reslice_sandbox.sandbox import Sandbox


def process_id(pod: Json) -> int:
    """The stand-in kubelet gives a container's process ID as its container ID."""
    container = pod["status"]["containerStatuses"][0]
    if "running" not in container["state"]:
        raise SandboxError(f"pod {pod['metadata']['name']} is not running")
    return int(container["containerID"].rpartition("/")[2])


def signal_pod(pod: Json, number: int = signal.SIGKILL) -> None:
    signal_group(process_id(pod), number)


def set_power(sandbox: Sandbox, node: str, *, on: bool) -> None:
    sandbox.request("PATCH", NODES.path(name=node), {"metadata": {"annotations": {POWER: None if on else "off"}}})


class JobHandle:
    def __init__(self, sandbox: Sandbox, name: str, namespace: str = "default") -> None:
        self.sandbox, self.name, self.namespace = sandbox, name, namespace

    def resource(self) -> Json:
        return self.sandbox.request("GET", TRAINING_JOBS.path(self.namespace, self.name))

    def status(self) -> Status:
        return Status.from_json(self.resource().get("status", {}))

    def edit(self, spec: Json) -> None:
        self.sandbox.request("PATCH", TRAINING_JOBS.path(self.namespace, self.name), {"spec": spec})

    def pods(self) -> list[Json]:
        path = f"{PODS.path(self.namespace)}?labelSelector={JOB_LABEL}={self.name}"
        return sorted(self.sandbox.request("GET", path)["items"], key=lambda pod: pod["metadata"]["name"])

    def running_pods(self, owner: str) -> list[Json]:
        """The running pods of the slice with this name, or of the Pathways head."""
        keys = ("jobset.sigs.k8s.io/jobset-name", "jobset.sigs.k8s.io/replicatedjob-name", "job-name")
        return [
            pod
            for pod in self.pods()
            if owner in (pod["metadata"]["labels"].get(key) for key in keys)
            and "deletionTimestamp" not in pod["metadata"]
            and any("running" in c["state"] for c in pod["status"].get("containerStatuses", ()))
        ]

    def hosts(self, index: int) -> list[Json]:
        """The pods of the healthy slice with this index."""
        names = [record.name for record in self.status().slices if record.index == index and record.healthy]
        return self.running_pods(names[0]) if names else []

    def head(self) -> Json:
        return self.running_pods(HEAD_JOB)[0]

    def log(self, pod: Json) -> str:
        return self.sandbox.read(f"{PODS.path(self.namespace, pod['metadata']['name'])}/log?container=trainer")

    def kill(self, index: int, number: int = signal.SIGKILL) -> None:
        for pod in self.hosts(index):
            signal_pod(pod, number)
