import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from reslice_sandbox.sandbox import wait_for
from tests.containers import images, node
from tests.support import probe
from tests.support.sandbox_trial import SandboxTrial
from tests.support.upstream import install_jobset

RESTRICTED = {
    "runAsNonRoot": True,
    "readOnlyRootFilesystem": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


class ContainerTrial(SandboxTrial):
    """It runs in the example's image, and can write only to its own directory."""

    def __init__(self, cluster, directory, *, container=None, pod=None, wrap=list, **options):
        directory.chmod(0o777)
        script = shutil.copy(probe.__file__, directory)
        mounts = [{"name": "trial", "mountPath": str(directory)}]
        trainer = {"image": images.EXAMPLE, "imagePullPolicy": "Never", "securityContext": RESTRICTED}
        volumes = [{"name": "trial", "hostPath": {"path": str(directory)}}]
        super().__init__(
            cluster,
            directory,
            room=0,
            container=trainer | {"volumeMounts": mounts} | (container or {}),
            pod={"nodeSelector": node.SELECTOR, "volumes": volumes} | (pod or {}),
            **{"command": wrap(["python", script, str(directory), "{}"])} | options,
        )

    def pid(self, pod):
        return self.sandbox.process_id(pod)

    def kill(self, index, number=signal.SIGKILL):
        for pod in self.hosts(index):
            psutil.Process(self.pid(pod)).send_signal(number)

    def nodes(self):
        return [node.NAME]

    def log_files(self):
        return Path("/var/log/pods").glob(f"default_{self.name}-*/trainer/*.log")

    def close(self):
        self.cordon(False)
        self.delete()
        wait_for(lambda: not self.pods(), "the pods to go")


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    if os.getppid() != 1:
        pytest.exit("run `make test-containers`, which keeps the kubelet away from this machine")
    made = node.Cluster.up(tmp_path_factory.mktemp("sandbox"), slices=0, install_jobset=install_jobset)
    yield made
    made.down()


@pytest.fixture
def apply(cluster, tmp_path_factory):
    trials = []
    yield lambda **given: trials.append(ContainerTrial(cluster, tmp_path_factory.mktemp("t"), **given)) or trials[-1]
    for trial in trials:
        trial.close()
