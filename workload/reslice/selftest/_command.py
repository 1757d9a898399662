"""Plays the agent: it holds the snapshot, starts and kills the trainers, and never touches a device itself."""

import argparse
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from reslice._host.memory_file import memory_file
from reslice.selftest._results import REMEDIES, Result, failure

_LEFT_OUT = ("RESLICE_", "JAX_COMPILATION_CACHE_DIR", "SLURM_STEP_NUM_TASKS")
"""The trainers belong to no job, compile by themselves, and may run on each node of an allocation."""


class _Child:
    """Its output goes to a file in memory, because the container's root may be read-only."""

    def __init__(self, role: str, options: argparse.Namespace, shared: Sequence[int]) -> None:
        reading, writing = os.pipe()
        self._results, self._log, self._timeout = os.fdopen(reading), memory_file("selftest-log"), options.timeout
        arguments = role, options.expect, options.checkpoint_directory, options.megabytes, writing, *shared
        env = {name: value for name, value in os.environ.items() if not name.startswith(_LEFT_OUT)}
        self.process = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}._trainers", *map(str, arguments)],
            env=env,
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[writing, *shared],
            text=True,
        )
        os.close(writing)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self._results.close()

    def read_line(self) -> str:
        """Empty if the child has died, or has been killed for taking too long."""
        timer = threading.Timer(self._timeout, self.process.kill)
        timer.start()
        try:
            return self._results.readline()
        finally:
            timer.cancel()

    def results(self, *checks: str) -> Iterator[Result]:
        """Ends early if the child does."""
        previous = None
        for check in checks:
            began = time.monotonic()
            if line := self.read_line():
                yield (previous := Result.model_validate_json(line))
            elif time.monotonic() - began >= self._timeout:
                yield failure(check, f"no result within {self._timeout:g} s")
                return
            else:
                if (code := self.process.wait()) or previous is None:
                    output = Path(f"/proc/self/fd/{self._log}").read_text(errors="replace")
                    yield failure(check, f"the trainer has died with code {code}: {output.strip()[-600:]}")
                return


def _device_checks(options: argparse.Namespace, shared: Sequence[int]) -> Iterator[Result]:
    timeout = options.timeout
    with _Child("first", options, shared) as first, _Child("successor", options, shared) as successor:
        successor.read_line()  # Like a standby, it has done its imports.
        passed = set()
        for result in first.results("devices", "snapshot", "rescue"):
            passed |= {result.check} if result.verdict == "pass" else set()
            yield result
        if "snapshot" not in passed:
            return
        killed_at = time.monotonic()
        first.process.kill()
        try:
            first.process.wait(timeout)
        except subprocess.TimeoutExpired:
            yield failure("handover", f"the trainer is still alive {timeout:g} s after SIGKILL")
            return
        with suppress(BrokenPipeError):
            print(killed_at, time.monotonic(), file=successor.process.stdin, flush=True)
        yield from successor.results("handover", "restore", "executable", "determinism")
        successor.process.wait(timeout)  # It must let go of the devices.


def _all_checks(options: argparse.Namespace) -> Iterator[Result]:
    shared = [memory_file(f"selftest-{name}") for name in ("snapshot", "executable", "findings")]
    done = []
    for result in _device_checks(options, shared):
        done.append(result.check)
        yield result
    for check in (check for check in REMEDIES if check not in (*done, "checkpoint")):
        yield Result(check=check, verdict="skip", detail="it needs a check that has failed")
    if options.checkpoint_directory:
        with _Child("checkpoint", options, shared) as child:
            yield from child.results("checkpoint")
    else:
        yield Result(check="checkpoint", verdict="skip", detail="pass --checkpoint-directory to try one")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m reslice.selftest", description="Checks this host's devices for Reslice."
    )
    parser.add_argument(
        "--expect", choices=("tpu", "gpu", "cpu"), default="cpu", help="fail if JAX finds no such device"
    )
    parser.add_argument(
        "--checkpoint-directory",
        default=os.environ.get("RESLICE_CHECKPOINT_DIRECTORY"),
        help="a path, or a gs:// or s3:// URL, in which a directory is made and removed",
    )
    parser.add_argument("--megabytes", type=int, default=256, help="of state on each device (default: 256)")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each check (default: 300)")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    options = parser.parse_args()
    if options.megabytes < 1 or not 0 < options.timeout < threading.TIMEOUT_MAX:
        parser.error("--megabytes and --timeout must be positive")
    return options


def main() -> int:
    options, results = _parse(), []
    for result in _all_checks(options):
        results.append(result)
        if not options.json:
            took = "" if result.seconds is None else f"{result.seconds:.2f} s"
            print(f"{result.verdict.upper():4}  {result.check:11} {took:>8}  {result.detail}", flush=True)
            if result.remedy:
                print(f"      {result.remedy}", flush=True)
    passed = all(result.verdict != "fail" for result in results)
    if options.json:
        print(json.dumps({"passed": passed, "checks": [result.model_dump() for result in results]}, indent=2))
    return int(not passed)
