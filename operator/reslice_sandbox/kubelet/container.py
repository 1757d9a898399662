"""One container: its processes, its log and its status."""

import asyncio
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import aiohttp

from reslice_operator.api.model import Json, format_time
from reslice_sandbox.kubelet.environment import Launch
from reslice_sandbox.processes import signal_group, tied_to_parent

_LOG_TAIL_BYTES = 2048


def timestamp() -> str:
    return format_time(int(time.time()))


class Container:
    def __init__(self, spec: Json, log: Path) -> None:
        self.spec, self.log = spec, log
        self._termination_log = log.with_suffix(".termination")
        self.state: Json = {"waiting": {"reason": "ContainerCreating"}}
        self.ready = False
        self.restarts = 0
        self._process: asyncio.subprocess.Process | None = None

    @property
    def is_sidecar(self) -> bool:
        return self.spec.get("restartPolicy") == "Always"

    @property
    def exit_code(self) -> int | None:
        return self.state["terminated"]["exitCode"] if "terminated" in self.state else None

    def status(self) -> Json:
        return {
            "name": self.spec["name"],
            "image": self.spec["image"],
            "imageID": "",
            "containerID": f"process://{self._process.pid if self._process else 0}",
            "state": self.state,
            "ready": self.ready,
            "restartCount": self.restarts,
        }

    def port(self, name: str | int) -> int | None:
        ports = {port.get("name"): port["containerPort"] for port in self.spec.get("ports", ())}
        return name if isinstance(name, int) else ports.get(name)

    async def start(self, launch: Launch) -> None:
        self._termination_log.write_text("")  # It stands in for /dev/termination-log, which only a mount can give.
        with self.log.open("ab") as log:
            if launch.command:
                self._process = await asyncio.create_subprocess_exec(
                    *tied_to_parent(launch.command),
                    env=launch.env | {"RESLICE_TERMINATION_LOG": str(self._termination_log)},
                    cwd=launch.directory,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        self.state = {"running": {"startedAt": timestamp()}}
        self.ready = "httpGet" not in self.spec.get("readinessProbe", {})

    async def become_ready(self, ip: str) -> None:
        probe = self.spec.get("readinessProbe", {}).get("httpGet")
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=5)) as session:
            while not self.ready and self._process and self._process.returncode is None:
                with suppress(aiohttp.ClientError, TimeoutError):
                    async with session.get(f"http://{ip}:{self.port(probe['port'])}{probe['path']}") as response:
                        self.ready = response.ok
                await asyncio.sleep(0.1)

    async def wait(self) -> None:
        if self._process is None:
            await asyncio.Future()
            return
        code = await self._process.wait()
        signal_group(self._process.pid, signal.SIGKILL)  # A container ends with its first process.
        self.end(128 - code if code < 0 else code)

    def end(self, code: int) -> None:
        end: Json = {"exitCode": code, "reason": "Error" if code else "Completed", "finishedAt": timestamp()}
        if self._termination_log.exists() and (message := self._termination_log.read_text()):
            end["message"] = message
        elif code and self.log.exists() and self.spec.get("terminationMessagePolicy") == "FallbackToLogsOnError":
            end["message"] = self.log.read_bytes()[-_LOG_TAIL_BYTES:].decode(errors="replace")
        self.state, self.ready = {"terminated": end}, False

    def signal(self, number: int) -> None:
        """SIGKILL ends the whole container. Any other signal goes to its first process alone."""
        if self._process and self._process.returncode is None:
            with suppress(ProcessLookupError):
                if number == signal.SIGKILL:
                    signal_group(self._process.pid, number)
                else:
                    self._process.send_signal(number)
