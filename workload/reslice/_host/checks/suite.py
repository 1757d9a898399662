"""The checks that this kind of host has, and how each is started."""

import hmac
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from reslice._host.checks.nvml import Nvml
from reslice._host.checks.running import Check, InThread, InWorker
from reslice._host.peers.listening import listen
from reslice._host.settings import Settings
from reslice.protocol import CheckOrder, Directive, Meeting

DEVICE_SECONDS = 120.0
MIN_MEETING_SECONDS = 10.0
_BARE_PYTHON = (sys.executable, "-IS")
_ALONE = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    # libtpu would otherwise wait for the other hosts of the slice.
    **dict.fromkeys(("TPU_HOST_BOUNDS", "TPU_PROCESS_BOUNDS"), "1,1,1"),
    "TPU_WORKER_ID": "0",
    "TPU_WORKER_HOSTNAMES": "localhost",
}
_LEFT_OUT = ("RESLICE_RUNTIME", "RESLICE_OPERATOR_")
"""With the agent's own variables, a check that uses the SDK would report as this host."""


class Suite:
    def __init__(self, settings: Settings, python: str, directory: Path) -> None:
        """`python` is the one that has the trainer's libraries."""
        self._platform, self._python, self._directory = settings.accelerator_kind, python, directory
        for_gpus = ["torch", "jax"] if settings.runtime == "Program" else ["jax"]
        self._libraries = {"cpu": [], "gpu": for_gpus, "tpu": ["jax"]}[self._platform]
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith(_LEFT_OUT)}
        self._nvml = Nvml()
        self._listener, self.address = listen(settings.pod_ip)

    def own_checks(self, directive: Directive, order: CheckOrder) -> Iterator[Check]:
        """Each starts when it is taken, so that it has the devices to itself."""
        size, batch = (4096, 50) if self._libraries else (16, 1)
        task = {"platform": self._platform, "libraries": self._libraries, "size": size, "batch": batch}
        python = [self._python] if self._libraries else _BARE_PYTHON
        yield InWorker("devices", task, DEVICE_SECONDS, python, self._device_environment())
        if self._platform == "gpu":
            yield InThread("nvml", self._nvml.check, DEVICE_SECONDS)
        if order.command:
            environment, seconds = self._environment | {"RESLICE_HOST": order.host}, directive.deadlines.start
            yield InWorker("user", {"command": order.command}, seconds, _BARE_PYTHON, environment, self._directory)

    def meeting(self, directive: Directive, order: CheckOrder, meeting: Meeting) -> Iterator[Check]:
        """Between hosts, TPUs and CPUs use TCP anyway. Only GPUs have a network of their own."""
        libraries = self._libraries if meeting.on_devices and self._platform == "gpu" else []
        name = f"check {order.round} {sorted([order.host, meeting.peer])}"
        task = {
            "platform": self._platform,
            "libraries": libraries,
            "key": hmac.digest(directive.secret.encode(), name.encode(), "sha256").hex(),
            "address": meeting.address and [meeting.address.host, meeting.address.port],
            "listener": self._listener.fileno(),
        }
        seconds = max(directive.deadlines.heartbeat, MIN_MEETING_SECONDS) + (DEVICE_SECONDS if libraries else 0)
        python = [self._python] if libraries else _BARE_PYTHON
        yield InWorker("collective", task, seconds, python, self._device_environment(), None, [self._listener.fileno()])

    def _device_environment(self) -> dict[str, str]:
        slices = ("MEGASCALE_", "TPU_PROCESS_ADDRESSES")
        return {name: value for name, value in self._environment.items() if not name.startswith(slices)} | _ALONE
