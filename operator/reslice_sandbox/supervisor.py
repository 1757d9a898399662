"""The parent process of a sandbox. It restarts any server that dies, and ends every process when it exits."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from reslice_sandbox import control_plane
from reslice_sandbox.config import Config
from reslice_sandbox.processes import end_all, tied_to_parent


def supervise(config: Config) -> None:
    # The stand-ins get SIGTERM, so that they can end the other processes if this one gets SIGKILL.
    stand_ins = [sys.executable, "-m", "reslice_sandbox.stand_ins", str(config.directory)]
    commands = {
        "etcd": tied_to_parent(control_plane.etcd(config)),
        "kube-apiserver": tied_to_parent(control_plane.api_server(config)),
        "stand-ins": tied_to_parent(stand_ins, signal.SIGTERM),
    }
    # The garbage collector learns of new kinds only every 30 s, so these start once the CRDs exist.
    later = {
        "kube-controller-manager": tied_to_parent(control_plane.controller_manager(config)),
        "kube-scheduler": tied_to_parent(control_plane.scheduler(config)),
    }
    os.environ.setdefault("GOGC", "400")  # Go collects garbage less often, which leaves more CPU to the pods.
    running: dict[str, subprocess.Popen[bytes]] = {}
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit())
    try:
        while config.directory.exists():
            if (config.directory / "installed").exists():
                commands |= later
            for name, command in commands.items():
                if name not in running or running[name].poll() is not None:
                    with config.log(name).open("ab") as log:
                        running[name] = subprocess.Popen(command, stdout=log, stderr=log, stdin=subprocess.DEVNULL)
            time.sleep(0.2)
    finally:
        end_all(config.id)


if __name__ == "__main__":
    supervise(Config.load(Path(sys.argv[1])))
