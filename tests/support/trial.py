"""One run of the probe, and what tests ask of it on any backend."""

import dataclasses
import itertools
import json
import os
import re
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

from reslice_sandbox import SandboxError
from reslice_sandbox.sandbox import wait_for
from tests.support import probe
from tests.support.manifests import manifest

_NOISE = re.compile(r"snapshot of|Gloo] Rank|^ +(@|[~^]+$)")
_NUMBERS = itertools.count()


def read_steps(directory):
    path = directory / "steps.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def uninterrupted(options, steps):
    """The same script in this process, with no operator."""
    with tempfile.TemporaryDirectory() as name:
        plain = dataclasses.replace(options, steps=steps, pace=0, sharding=None, stream=False, pad=True)
        probe.main(Path(name), plain)
        return read_steps(Path(name))


def protection(status):
    return next(condition for condition in status.conditions if condition.type == "Protected")


def _telling_part(log):
    """The end of it, or the thread that has crashed."""
    lines = [line for line in log.read_text().splitlines() if not _NOISE.search(line)]
    return next((lines[n : n + 40] for n, line in enumerate(lines) if line.startswith("Current thread")), lines[-40:])


class Trial:
    """A subclass provides `status`, `edit`, `hosts`, `pid`, `kill`, `log`, `log_files`, `events` and `cordon`."""

    patience = 150

    def __init__(self, directory, *, slices=(2, 3), options=None, checkpoint=None, name=None, **spec):
        """`slices` is min, max and spares."""
        self.name = name or f"trial-{next(_NUMBERS)}"
        bounds = dict(zip(("min", "max", "spares"), slices, strict=False)) | {"settleSeconds": 60}
        self.directory, self.options = directory, probe.Options(**(options or {}))
        self.checkpoints = directory / "checkpoints"
        command = spec.pop("command", ["python", probe.__file__, str(directory), json.dumps(options or {})])
        container = spec.get("container", {})
        flags = {"name": "XLA_FLAGS", "value": os.environ.get("XLA_FLAGS", "")}  # As for the uninterrupted run.
        spec["container"] = container | {
            "env": [flags, {"name": "PYTHONFAULTHANDLER", "value": "1"}, *container.get("env", ())]
        }
        if checkpoint is not None:
            spec["checkpoint"] = {"directory": str(self.checkpoints)} | checkpoint
        self.manifest = manifest(self.name, command, **{"slices": bounds, "snapshot": {"everySteps": 5}} | spec)
        self._starting = True

    def until(self, condition, what="the job", timeout=None):
        """Waits for a status that satisfies the condition, and returns it."""

        def check():
            status = self.status()
            if self._starting and status.epoch:  # It started whole. From now on, slices join at once.
                self._starting = False
                self.edit({"slices": {"settleSeconds": 0}})
            if condition(status):
                return status
            if status.finished:
                raise SandboxError(f"the job ended while waiting for {what}")
            return None

        try:
            return wait_for(check, what, timeout or self.patience)
        except SandboxError as error:
            pytest.fail(f"{error}\n{self.post_mortem()}", pytrace=False)

    def post_mortem(self):
        status = self.status()
        slices = [(record.index, record.state, record.reason) for record in status.slices]
        summary = [
            status.phase,
            status.message[-1500:],
            status.epoch,
            status.step,
            slices,
            replace(status.control, failures=()),
        ]
        logs = sorted(self.log_files(), key=lambda path: path.stat().st_mtime)
        tails = [_telling_part(log) for log in logs[-4:]]
        return "\n".join([*map(str, summary), *("\n".join(["== log", *tail]) for tail in tails)])

    def training(self, size, *, spares=0):
        """Waits until this many slices train steadily, past a step that is new."""
        last = len(self.steps())

        def steady(status):
            states = [record.state for record in status.slices]
            settled = status.phase == "Running" and states.count("Active") == size and states.count("Spare") >= spares
            return settled and len(self.steps()) > last + 2

        return self.until(steady, f"{size} slices to train")

    def protected(self, size, *, spares=0):
        """Waits until this many slices train with their backups made, and returns that condition."""
        self.training(size, spares=spares)
        return protection(self.until(lambda status: protection(status).status == "True", "the backups"))

    def resize(self, action):
        """Does something, and returns the resize that follows."""
        before = self.status().resize_count
        action()
        status = self.until(lambda status: status.resize_count > before, "a resize")
        return status.resizes[before - status.resize_count]

    def finish(self):
        (self.directory / "finish").touch()
        status = self.until(lambda status: status.finished, "the end")
        assert status.phase == "Succeeded", self.post_mortem()
        return status

    def failure(self):
        status = self.until(lambda status: status.finished, "the job to fail")
        assert status.phase == "Failed"
        return status

    def hold(self, point):
        for stale in self.directory.glob(f"held-{point}-*"):
            stale.unlink()
        (self.directory / f"hold-{point}").touch()

    def await_held(self, point):
        """Returns the IDs of the processes that are held there."""
        self.until(lambda _: any(self.directory.glob(f"held-{point}-*")), f"the script to reach {point}")
        return [int(path.name.rpartition("-")[2]) for path in self.directory.glob(f"held-{point}-*")]

    def let_go(self, point):
        (self.directory / f"hold-{point}").unlink()

    def slow_down(self, host):
        """Returns the Event that names a slow slice, and how many steps that took."""
        known, switch, began = self.events("SliceSlow"), self.directory / f"slow-{self.pid(host)}", len(self.steps())
        switch.touch()
        self.until(lambda _: len(self.events("SliceSlow")) > len(known), "a slow slice to be named")
        steps = len(self.steps()) - began
        switch.unlink()
        return self.events("SliceSlow")[-1], steps

    def hang(self, host):
        """Returns the resize that ends the hang."""

        def until_the_restart():
            epoch, point = self.status().epoch, f"host-{self.pid(host)}"
            self.hold(point)
            self.await_held(point)
            self.edit({"timeouts": {"stepSeconds": 3}})
            self.until(lambda status: status.epoch > epoch, "a restart")
            self.edit({"timeouts": {"stepSeconds": 600}})
            self.let_go(point)

        return self.resize(until_the_restart)

    def flip_bit(self, position):
        return self.resize((self.directory / f"flip-{position}").touch)

    def steps(self):
        return read_steps(self.directory)

    def saved_steps(self):
        return sorted(int(path.parent.name) for path in self.checkpoints.glob("[0-9]*/reslice.json"))

    def trainer(self, index):
        """The agent's older child; the younger is the standby."""
        return min(
            psutil.Process(self.pid(self.hosts(index)[0])).children(),
            key=lambda child: (child.create_time(), child.pid),
        )

    def assert_same_experiment(self):
        """Every step that was ever taken, replays included, is the step of a run that nothing interrupted.

        One that followed a NaN or a flipped bit is not, but it must have been taken again.
        """
        taken = [entry for entry in self.steps() if not (np.isnan(entry["loss"]) or entry.get("spoiled"))]
        plain = uninterrupted(self.options, max(entry["step"] for entry in taken))
        # A leader that is killed between a step and its record leaves a gap. The next step's `uses` accounts for it.
        unrecorded = {after["step"] - 1 for before, after in itertools.pairwise(taken) if before["pid"] != after["pid"]}
        assert {entry["step"] for entry in plain} <= {entry["step"] for entry in taken} | unrecorded
        for entry in taken:
            expected, step = plain[entry["step"] - 1], entry["step"]
            for name in ("rows", "rate", "key", "stateKey", "half", "uses"):
                assert entry[name] == expected[name], f"{name} differs at step {step}"
            assert entry["rows"] == [
                row % probe.ROWS for row in range((step - 1) * self.options.batch, step * self.options.batch)
            ]
            assert (
                entry["uses"]
                == np.bincount(np.arange(step * self.options.batch) % probe.ROWS, minlength=probe.ROWS).tolist()
            )
            assert entry["loss"] == pytest.approx(expected["loss"], abs=1e-4), f"the loss differs at step {step}"
            if self.options.exact:
                assert entry["params"] == expected["params"], f"the parameters differ at step {step}"
