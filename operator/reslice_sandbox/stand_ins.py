"""The process that runs the stand-ins for the kubelet and the JobSet controller."""

import asyncio
import logging
import signal
import sys
from pathlib import Path

from reslice_operator.backends.kubernetes.client import Kube
from reslice_sandbox.config import Config
from reslice_sandbox.jobset.admission import serve_admission
from reslice_sandbox.jobset.controller import JobSetController
from reslice_sandbox.kubelet.kubelet import Kubelet
from reslice_sandbox.processes import end_all


async def _run(config: Config) -> None:
    kube = await Kube.connect(str(config.kubeconfig))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, _shut_down, config)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(Kubelet(config, kube).run())
        if config.jobset_stand_in:
            await serve_admission(config, kube)
            tasks.create_task(JobSetController(config, kube).run())


def _shut_down(config: Config) -> None:
    end_all(config.id)
    signal.raise_signal(signal.SIGKILL)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(name)s %(message)s")
    asyncio.run(_run(Config.load(Path(sys.argv[1]))))
