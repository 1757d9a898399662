"""What `reslice launch` adds to the time until a script's first step."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import jobs
from benchmarks.figures import Row

ROUNDS = 5
_SCRIPT = str(jobs.SCRIPTS / "with_reslice.py")


def _manifest(log: Path) -> str:
    trainer = {"name": "trainer", "image": "none", "command": ["python", _SCRIPT, str(log)]}
    spec = {"runtime": "MultiController", "accelerator": "cpu", "slices": {"min": 1, "max": 1}}
    kind = {"apiVersion": "reslice.dev/v1alpha1", "kind": "ElasticTrainingJob", "metadata": {"name": "bench"}}
    return json.dumps(kind | {"spec": spec | {"template": {"spec": {"containers": [trainer]}}}})


def _seconds_to_first_step(way: str) -> float:
    with tempfile.TemporaryDirectory(prefix="reslice-bench-") as name:
        log, job = Path(name, "steps"), Path(name, "job.json")
        job.write_text(_manifest(log))
        launch = [str(Path(sys.executable).with_name("reslice")), "launch", str(job), "--dir", name]
        command = launch if way == "launched" else [sys.executable, _SCRIPT, str(log)]
        env = os.environ | ({"RESLICE_CHECKPOINT_DIRECTORY": f"{name}/checkpoints"} if way == "checkpointing" else {})
        started = time.time()
        with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            try:
                return jobs.await_step(log, lambda _: True).time - started
            finally:
                process.terminate()


def measure() -> Iterator[Row]:
    ways = ("launched", "checkpointing", "plain")
    rounds = [[_seconds_to_first_step(way) for way in ways] for _ in range(ROUNDS)]
    launched, checkpointing, plain = map(statistics.median, zip(*rounds, strict=True))
    for what, alone in (("with a checkpoint directory too", checkpointing), ("with none", plain)):
        measured = f"{launched:.2f} s against {alone:.2f} s"
        yield Row(f"Seconds added to the script's start, {what}", measured, launched - alone, at_most=3)
