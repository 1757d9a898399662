"""A check that is under way. It is polled, and has a time limit, so nothing that it does can hold up the agent."""

import json
import os
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from pathlib import Path
from typing import NamedTuple

from reslice._host.agent.processes import ProcessTree
from reslice._host.memory_file import memory_file
from reslice._host.threads import in_background
from reslice.protocol import MAX_EVIDENCE, CheckName, Finding, Products
from reslice.protocol.text import shorten

WORKER = Path(__file__).with_name("worker.py")
_DEATH_SECONDS = 10.0


class Result(NamedTuple):
    finding: Finding
    products: Products | None = None


def found(check: CheckName, passed: bool | None, evidence: str = "") -> Result:
    return Result(Finding(check=check, passed=passed, evidence=shorten(evidence, MAX_EVIDENCE)))


class InThread:
    """For a check that holds no device."""

    def __init__(self, name: CheckName, work: Callable[[], Result], seconds: float) -> None:
        self._name, self._future, self._deadline = name, in_background(work, "check"), time.monotonic() + seconds

    def poll(self) -> Result | None:
        if not self._future.done():
            return found(self._name, None, "it got no answer") if time.monotonic() > self._deadline else None
        error = self._future.exception()
        return found(self._name, None, repr(error)) if error else self._future.result()

    def stop(self) -> None:
        pass


class InWorker:
    """Runs `worker.py`. Its exit code tells nothing, because the agent may have reaped it as an orphan."""

    def __init__(
        self,
        name: CheckName,
        task: Mapping[str, object],
        seconds: float,
        python: Sequence[str],
        environment: Mapping[str, str],
        directory: Path | None = None,
        descriptors: Sequence[int] = (),
    ) -> None:
        self._name, self._seconds, self._deadline = name, seconds, time.monotonic() + seconds
        self._answers = os.fdopen(memory_file("check"), "rb")
        self._tree = ProcessTree(
            [*python, WORKER],
            environment,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=self._answers,
            cwd=directory,
            pass_fds=descriptors,
        )
        self._process = self._tree.leader
        assert self._process.stdin is not None
        self._lifeline = self._process.stdin
        in_background(lambda: self._lifeline.write(json.dumps({"check": name, **task}).encode() + b"\n"))

    def poll(self) -> Result | None:
        has_ended = self._process.poll() is not None
        if not has_ended and time.monotonic() < self._deadline:
            return None
        lines = os.pread(self._answers.fileno(), 1 << 20, 0).split(b"\n")[:-1]
        self.stop()
        answer = json.loads(lines[-1] if lines else '{"passed": null, "evidence": "its start", "pending": true}')
        passed, evidence = answer["passed"], answer["evidence"]
        if answer.get("pending"):  # One that has died may have been killed for a reason that is not this host's.
            passed = None if has_ended else passed
            evidence += " was broken off" if has_ended else f" did not end within {self._seconds:g} s"
        return found(self._name, passed, evidence)._replace(
            products=Products(**answer["products"]) if "products" in answer else None
        )

    def stop(self) -> None:
        def end() -> None:
            if self._process.poll() is None:
                self._tree.kill()
                self._process.wait()
            self._tree.end()

        wait([in_background(end, "check")], _DEATH_SECONDS)  # A process that hangs in a driver may never die.
        self._lifeline.close()
        self._answers.close()


Check = InThread | InWorker
"""`poll` gives None while it runs, and `stop` returns once it holds no device."""
