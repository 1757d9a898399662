"""From SIGKILL of one slice to the first new step, against torchft, and to any step, against new processes."""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import reslice_sandbox.pods
from benchmarks import jobs
from benchmarks.figures import Row
from reslice_operator.control.environment import HUGE_PAGES
from reslice_sandbox.faults import signal_pod
from reslice_sandbox.processes import free_port, tied_to_parent

ROUNDS = 7
TORCHFT = Path(os.environ.get("TORCHFT_VENV", Path(__file__).parents[1] / "build" / "torchft"))
_TORCHFT_PACKAGES = ("torch==2.13.0", "torchft==0.2.0", "opentelemetry-sdk==1.39.*", "numpy")


def _reslice() -> tuple[list[float], list[float], dict[str, int]]:
    """The times to the next step, which may be a replay, and to the first new one, and the most steps lost.

    No replacement starts meanwhile, as none does for the others. `goodput` has that cost.
    """
    times, times_to_new, draw = [], [], random.Random(0)
    with jobs.running("with_reslice.py") as (job, log):
        since = 0.0
        for turn in range(ROUNDS + 1):
            jobs.await_step(log, lambda step, since=since: step.time > since and step.size == 3, count=40)
            jobs.set_room(job, available=False)
            (pod,) = job.hosts(turn % 3)
            time.sleep(draw.random())
            since = time.time()
            if turn < ROUNDS:
                signal_pod(pod)
            else:
                job.sandbox.kubectl("delete", "pod", pod["metadata"]["name"], "--wait=false")
            time.sleep(3)  # Polling would take processor time from what is being timed.
            times.append(
                jobs.await_step(log, lambda step, since=since: step.time > since and step.size == 2).time - since
            )
            reached = max(step.number for step in jobs.steps(log) if step.size == 3)
            times_to_new.append(jobs.await_step(log, lambda step, old=reached: step.number > old).time - since)
            jobs.set_room(job, available=True)
        resizes = job.status().resizes
    print(
        "  detect, swap, resume:",
        [(r.seconds.detect, r.seconds.swap, r.seconds.resume) for r in resizes if r.seconds],
    )
    return (
        times[:ROUNDS],
        times_to_new[:ROUNDS],
        {cause: max(r.steps_lost or 0 for r in resizes if r.cause == cause) for cause in {r.cause for r in resizes}},
    )


def _new_processes() -> list[float]:
    """From the moment of starting them: detecting the loss and scheduling pods are free."""
    env = os.environ | HUGE_PAGES | {"PYTHONPATH": str(Path(reslice_sandbox.pods.__file__).with_name("site"))}
    times = []
    with tempfile.TemporaryDirectory() as name:
        log = Path(name, "steps")
        for size in (3, *[2] * ROUNDS):
            command = [
                sys.executable,
                jobs.SCRIPTS / "with_restarts.py",
                log,
                Path(name, "checkpoint"),
                *map(str, (free_port(), size)),
            ]
            started = time.time()
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            for process in [
                subprocess.Popen(tied_to_parent([*command, str(rank)]), env=env, **quiet) for rank in range(size)
            ]:
                if process.wait():
                    raise RuntimeError(f"with_restarts.py exited with code {process.returncode}")
            times.append(jobs.steps(log)[-1].time - started)
    return times[1:]


def _torchft() -> list[float]:
    uv, python = Path(sys.executable).with_name("uv"), TORCHFT / "bin" / "python"
    commands = [
        [uv, "venv", "--allow-existing", "--python", sys.executable, TORCHFT],
        [uv, "pip", "install", "--python", python, *_TORCHFT_PACKAGES],
        [
            "unshare",
            "--map-root-user",
            "--net",
            "--uts",
            "--pid",
            "--kill-child",
            python,
            jobs.SCRIPTS / "with_torchft.py",
            str(ROUNDS),
        ],
    ]
    for command in commands:
        result = subprocess.run(tied_to_parent(command), env=os.environ | HUGE_PAGES, capture_output=True, text=True)
        if result.returncode:
            print(f"torchft cannot run here, so only new processes are the baseline:\n{result.stderr[-500:]}")
            return []
    return [float(line.split()[1]) for line in result.stdout.splitlines() if line.startswith("seconds")]


def _summary(times: list[float]) -> str:
    return f"{statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})"


def measure() -> Iterator[Row]:
    (times, times_to_new, lost), restarts, torchft = _reslice(), _new_processes(), _torchft()
    ours = statistics.median(times)
    if torchft:
        yield Row(
            "The first new step, over torchft's",
            f"{_summary(times_to_new)} against {_summary(torchft)}",
            statistics.median(times_to_new) / statistics.median(torchft),
            at_most=1,
        )
    yield Row(
        "The next step with new processes and Orbax, over ours",
        f"{_summary(restarts)} against {_summary(times)}",
        statistics.median(restarts) / ours,
        at_least=5,
    )
    yield Row(
        "Steps lost to growth or a warning",
        "the most in any resize",
        max(lost["Growth"], lost["SliceWarned"]),
        at_most=0,
    )
    yield Row("Steps lost to a crash", "the most in any resize; a snapshot every 10", lost["SliceLost"], at_most=10)
