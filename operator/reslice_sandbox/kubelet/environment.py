"""Works out the command line and environment with which a container's process starts."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from kubernetes.utils.quantity import parse_quantity

from reslice_operator.api import HEAD_JOB, WORKER_JOB
from reslice_operator.api.model import Json
from reslice_operator.backends.kubernetes.client import JOBSETS, Kube
from reslice_operator.backends.local.command import expand
from reslice_sandbox import credentials
from reslice_sandbox.config import Config
from reslice_sandbox.jobset.jobs import PREFIX
from reslice_sandbox.kubelet.volumes import read_data
from reslice_sandbox.processes import MARKER

_POD_CODE = Path(__file__).parents[1] / "pods"
_INHERITED = ("HOME", "LANG", "TMPDIR", "LD_LIBRARY_PATH")
_ACCOUNT_MOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
_MAX_DEVICES_PER_SLICE = 8


@dataclass(frozen=True)
class Launch:
    command: list[str]
    """Empty for a Pathways sidecar, which has nothing to do here."""
    env: dict[str, str]
    directory: str


@dataclass(frozen=True)
class Host:
    """Where a pod runs."""

    config: Config
    kube: Kube
    pod: Json
    node: Json
    ip: str
    volumes: dict[str, Path]

    async def launch(self, container: Json) -> Launch:
        mounts = {m["mountPath"]: self.volumes[m["name"]] for m in container.get("volumeMounts", ())}
        env: dict[str, str] = {}
        for variable in container.get("env", ()):
            source = variable.get("valueFrom")
            value = await self._resolve(source, container) if source else expand(variable.get("value", ""), env)
            env[variable["name"]] = value
        command = [expand(word, env) for word in (*container.get("command", ()), *container.get("args", ()))]
        command = [_remount(word, mounts) for word in command] if "command" in container else []
        env = self._base(mounts) | {name: _remount(value, mounts) for name, value in env.items()}
        if container["name"] == WORKER_JOB:
            command = [sys.executable, "-IS", str(_POD_CODE / "worker.py"), str(self._heartbeat_pipe())]
        elif not command and container["name"] not in ("pathways-rm", "pathways-proxy"):
            raise ValueError("the sandbox has no images, so a container needs a `command`")
        env |= await self._devices(container, env)
        directory = _remount(container.get("workingDir", str(self.config.working_directory)), mounts)
        return Launch(command, env, directory)

    def _base(self, mounts: dict[str, Path]) -> dict[str, str]:
        env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        env |= {MARKER: self.config.id, "HOSTNAME": self.pod["metadata"]["name"], "PYTHONUNBUFFERED": "1"}
        env["PATH"] = f"{Path(sys.executable).parent}:{os.environ.get('PATH', os.defpath)}"
        # A pod sees the cluster as its ServiceAccount, and never finds the user's own kubeconfig.
        env["KUBECONFIG"] = os.devnull
        if account := mounts.get(_ACCOUNT_MOUNT):
            token, namespace = (account / "token").read_text(), self.pod["metadata"]["namespace"]
            (account / "kubeconfig").write_text(credentials.kubeconfig(self.config, token, namespace))
            env["KUBECONFIG"] = str(account / "kubeconfig")
        return env

    async def _resolve(self, source: Json, container: Json) -> str:
        metadata = self.pod["metadata"]
        if field := source.get("fieldRef"):
            if keyed := re.fullmatch(r"metadata\.(\w+)\['(.+)'\]", field["fieldPath"]):
                return str(metadata.get(keyed[1], {}).get(keyed[2], ""))
            section, name = field["fieldPath"].split(".")
            return self.ip if section == "status" else str(self.pod[section][name])
        if field := source.get("resourceFieldRef"):
            section, name = field["resource"].split(".")
            amount = container.get("resources", {}).get(section, {}).get(name)
            return str(int(parse_quantity(amount or self.node["status"]["allocatable"][name])))
        plural, key = ("secrets", "secretKeyRef") if "secretKeyRef" in source else ("configmaps", "configMapKeyRef")
        data = await read_data(self.kube, metadata["namespace"], plural, source[key]["name"])
        return data[source[key]["key"]].decode()

    def _heartbeat_directory(self) -> Path:
        return self.config.directory / "pathways" / str(self.pod["metadata"]["labels"][f"{PREFIX}jobset-uid"])

    def _heartbeat_pipe(self) -> Path:
        annotations = self.pod["metadata"]["annotations"]
        job, host = annotations[f"{PREFIX}job-index"], annotations["batch.kubernetes.io/job-completion-index"]
        return self._heartbeat_directory() / f"{job}-{host}"

    async def _devices(self, container: Json, env: dict[str, str]) -> dict[str, str]:
        """CPU devices stand in for every accelerator."""
        metadata = self.pod["metadata"]
        labels = metadata.get("labels", {})
        if f"{PREFIX}jobset-name" not in labels:
            return {}
        devices = {
            "JAX_PLATFORMS": "cpu",
            "PYTHONPATH": ":".join(filter(None, [str(_POD_CODE / "site"), env.get("PYTHONPATH")])),
        }
        if labels[f"{PREFIX}replicatedjob-name"] != HEAD_JOB:
            return devices | {"JAX_NUM_CPU_DEVICES": env.get("JAX_NUM_CPU_DEVICES", str(_chips(container)))}
        jobset = await self.kube.request("GET", JOBSETS.path(metadata["namespace"], labels[f"{PREFIX}jobset-name"]))
        workers = jobset["spec"]["replicatedJobs"][1]
        job = workers["template"]["spec"]
        hosts, worker = job["completions"], job["template"]["spec"]["containers"][0]
        per_slice = min(_MAX_DEVICES_PER_SLICE, hosts * _chips(worker, "cpu"))
        heartbeats = self._heartbeat_directory()
        return devices | {
            "JAX_NUM_CPU_DEVICES": str(workers["replicas"] * per_slice),
            "RESLICE_SANDBOX_PATHWAYS": f"{workers['replicas']},{hosts},{per_slice},{heartbeats}",
        }


def _chips(container: Json, *also: str) -> int:
    limits = container.get("resources", {}).get("limits", {})
    return next((int(limits[name]) for name in ("google.com/tpu", "nvidia.com/gpu", *also) if name in limits), 1)


def _remount(text: str, mounts: dict[str, Path]) -> str:
    for mount_path, place in mounts.items():
        if text == mount_path or text.startswith(f"{mount_path}/"):
            return f"{place}{text.removeprefix(mount_path)}"
    return text
