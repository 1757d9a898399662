"""Running a user's program under the operator and without it, and comparing the two."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.frameworks import observed
from tests.support.trial import read_steps

EXAMPLES = Path(__file__).parents[2] / "workload" / "examples"


def container_env(env):
    return [{"name": name, "value": value} for name, value in env.items()]


def start(launch, directory, program, env, **spec):
    """The job's steps are slow until `finish`."""
    directory.mkdir(exist_ok=True)
    (directory / "slow").touch()
    command = ["python", observed.__file__, str(directory), *map(str, program)]
    job = launch(command=command, container={"env": container_env(env)}, **spec)
    job.steps, job.patience = lambda: read_steps(directory), 500
    job.observed = directory
    return job


def finish(job):
    (job.observed / "slow").unlink()
    return job.finish()


def python(*arguments, env):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, check=False)


def uninterrupted(directory, program, env):
    """The loss of each step, in one process with no operator."""
    directory.mkdir(exist_ok=True)
    done = python(observed.__file__, directory, *program, env=env)
    assert done.returncode == 0, done.stderr[-3000:]
    return {entry["step"]: entry["loss"] for entry in read_steps(directory)}


def assert_same_losses(job, expected, tolerance=1e-4):
    """Every step that any host has taken, replays included."""
    assert {entry["step"] for entry in job.steps()} == set(expected)
    difference = max(abs(entry["loss"] - expected[entry["step"]]) for entry in job.steps())
    print(f"largest loss difference in {len(expected)} steps: {difference:.1e}")
    assert difference == pytest.approx(0, abs=tolerance)


def lose_a_slice_and_grow_back(job, size):
    job.protected(size)
    shrunk = job.resize(lambda: (job.edit({"slices": {"settleSeconds": 3600}}), job.kill(0)))
    assert (shrunk.cause, shrunk.to) == ("SliceLost", size - 1)
    assert shrunk.restored_from in ("snapshot", "peer")
    job.training(size - 1)
    grown = job.resize(lambda: job.edit({"slices": {"settleSeconds": 0}}))
    assert (grown.cause, grown.to, grown.steps_lost) == ("Growth", size, 0)
    job.training(size)
    return shrunk
