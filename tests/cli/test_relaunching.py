"""Running `reslice launch` again, `reslice stop`, and what a manifest may leave out here. No job is trained."""

import json
import math
import threading
from dataclasses import replace
from pathlib import Path
from signal import SIGINT

import pytest
import yaml

from reslice_cli.launching import starting
from reslice_cli.launching.preparing import prepare
from reslice_cli.launching.stop import Stop
from reslice_operator.api.control import Control
from reslice_operator.api.status import Status
from reslice_operator.backends.local.directory import JobDirectory, take_lock, write_json
from reslice_operator.backends.local.launcher import Launcher
from reslice_operator.backends.local.stored import read_job
from reslice_sandbox.sandbox import wait_for
from tests.support.commands import reslice
from tests.support.manifests import manifest, spec
from tests.support.model import Toy

SLICES = {"min": 2, "max": 3, "settleSeconds": 0}


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    home = JobDirectory(tmp_path / "run")
    home.create()
    return home


class Launched(Toy):
    def __init__(self, home, *flags, **changes):
        super().__init__()
        self.notes = " ".join(prepare(home, "job", spec(command=["python", "a.py", *flags], slices=SLICES, **changes)))
        self.home, self.job = home, read_job(home.job())
        self.spec, self.requests, self.status = self.job.spec, self.job.requests, home.status()
        self.now = self.listening_since = self.status.updated_at or self.now

    def observe(self):
        return replace(super().observe(), generation=self.job.generation)

    def end(self, phase):
        if phase == "Suspended":
            self.edit(suspend=True)
        self.run(3)
        write_json(self.home.status_file, replace(self.status, phase=phase, message="KeyError").to_json())
        (self.home.checkpoints / "9").mkdir(parents=True, exist_ok=True)
        (self.home.checkpoints / "9" / "reslice.json").touch()


@pytest.mark.parametrize("phase", ["Suspended", "Running", "Succeeded", "Failed"])
def test_a_changed_flag_keeps_the_jobs_history_however_it_had_ended(home, phase):
    first = Launched(home, "--lr=1").start()
    first.kill(0)
    first.run(3)
    first.end(phase)
    again = Launched(home, "--lr=2")
    again.step = first.step
    status = again.run(3)
    assert (status.phase, again.job.uid, "Continuing the job" in again.notes) == ("Running", first.job.uid, True)
    assert status.resizes == first.status.resizes != ()
    assert [each.reason for each in status.warnings] == ["SliceLost"] + ["Failed"] * (phase == "Failed")
    assert [each.changes for each in status.edits] == [("command: a.py --lr=1 → a.py --lr=2",)]
    assert status.goodput.seconds["starting"] >= first.status.goodput.seconds["starting"] > 0
    assert again.last.directives.common.history.revision > first.status.epoch, "it may run another program"
    assert not {each.name for each in status.slices} & {each.name for each in first.status.slices}
    assert "Waiting" not in [event.reason for event in again.events]


@pytest.mark.parametrize(
    ("stop", "cause"),
    [
        (lambda home: home.request_stop(at_once=True), "Suspended"),
        (lambda home: home.edit({"suspend": True}), "Suspended"),
        (lambda _: None, "SliceLost"),
    ],
    ids=["stop --now", "Ctrl-C twice", "a power failure"],
)
def test_slices_that_were_killed_on_request_are_not_reported_as_lost(home, stop, cause):
    first = Launched(home).start()
    first.end("Running")
    stop(home)
    again = Launched(home)
    again.step = first.step
    status = again.run(5)
    assert (status.phase, [each.cause for each in status.resizes]) == ("Running", [cause])
    reasons = {each.reason for each in (*status.warnings, *again.events)}
    assert ("SliceLost" in reasons) == (cause == "SliceLost")


def test_a_job_that_will_not_resume_from_its_own_checkpoints_is_a_new_one(home):
    Launched(home).start().end("Succeeded")
    (home.checkpoints / "9" / "reslice.json").unlink()
    second = Launched(home)
    assert ("has succeeded, so this is a new job" in second.notes, second.status) == (True, Status())
    second.start().end("Suspended")
    assert "directory has changed, so this is a new job" in Launched(home, checkpoint={"directory": "/other"}).notes


def test_a_directory_of_the_first_release_opens_whole_and_continues(home):
    stored = json.loads((Path(__file__).parent / "launch-v1.json").read_text().replace("/ROOT", str(home.root)))
    write_json(home.job_file, stored["job"])
    write_json(home.status_file, stored["status"])
    (home.checkpoints / "134").mkdir(parents=True)
    (home.checkpoints / "134" / "reslice.json").touch()
    assert "checkpoint of step 134" in reslice("status", "--dir", home.root).out
    assert reslice("report", "--dir", home.root).code == 0
    before = home.status()
    notes = prepare(home, "lm", spec(command=["python", "train.py", "--steps", "9"], slices={"min": 1, "max": 1}))
    after = home.status()
    assert notes[-1] == "Continuing the job, which had reached step 134."
    assert (after.goodput, after.losses, after.timeline) == (before.goodput, before.losses, before.timeline)
    assert after.observed_spec["command"] == "python train.py --steps 100000"


def stop_while(home, launcher_acts, *flags):
    """`launcher_acts` gets the launcher once that has seen the request. The job ends if it returns True."""
    prepare(home, "job", spec())
    lock = take_lock(home.lock_file)
    launcher = Launcher(home, lock)
    stop = Stop(launcher)

    def serve():
        wait_for(lambda: stop.heed_command(0) or stop.signal, "the request")
        stop.advance(None, 0)
        if launcher_acts(launcher, stop):
            lock.close()

    (thread := threading.Thread(target=serve)).start()
    with lock:
        result = reslice("stop", *flags)
    thread.join()
    return result, stop


@pytest.mark.parametrize(("flags", "deadline"), [((), 2400), (("--now",), 0)])
def test_stop_finds_the_only_running_job_and_waits_for_it(home, flags, deadline):
    result, stop = stop_while(home, lambda *_: True, *flags)
    assert (result.code, result.out[:7], stop.signal, stop.deadline) == (0, "Stopped", SIGINT, deadline)
    assert "is not running" in reslice("stop", "--dir", home.root).out
    assert "no launched job is running" in reslice("stop").err
    prepare(home, "job", spec())
    assert not home.stop_requests(), "the next launch is not stopped"


def test_stop_says_why_a_job_whose_checkpoint_fails_trains_on(home):
    def refuse(launcher, stop):
        control = Control(save_error="disk full")
        launcher.status = Status(phase="Waiting", observed_generation=stop.generation, control=control)
        write_json(home.status_file, launcher.status.to_json())
        stop.advance(None, 1)

    result, stop = stop_while(home, refuse)
    assert (result.code, "checkpoint failed: disk full" in result.err, stop.deadline) == (1, True, math.inf)


def test_stop_does_not_choose_among_jobs(home):
    other = JobDirectory(Path("reslice-runs/b"))
    other.create()
    with take_lock(home.lock_file), take_lock(other.lock_file):
        assert "choose one with --dir: run, reslice-runs/b" in reslice("stop").err
    assert not home.stop_requests() | other.stop_requests()


@pytest.mark.parametrize(
    ("written", "directory"),
    [({}, "{}/run/checkpoints"), ({"directory": "./a b"}, "{}/a b"), ({"directory": "gs://b/c"}, "gs://b/c")],
)
def test_the_checkpoint_directory_may_be_left_out_or_relative(home, monkeypatch, written, directory):
    started = []
    monkeypatch.setattr(starting, "start", lambda _, spec, *rest: started.append(spec.checkpoint) or 0)
    job = json.dumps(manifest(checkpoint={"everySteps": 7, "resumeFrom": {"directory": "old"}} | written)).encode()
    assert reslice("launch", "-", "--dir", "run", stdin=job).code == 0
    (found,), here = started, Path.cwd()
    assert (found.every_steps, found.directory, found.resume_from.directory) == (
        7,
        directory.format(here),
        f"{here}/old",
    )
    assert ("only `reslice launch`" in reslice("validate", "-", stdin=job).err) == ("gs:" not in directory)


@pytest.mark.parametrize(
    ("changes", "line"),
    [
        ({"runtime": "Pathways"}, "runtime:"),
        ({"suspend": True}, "suspend:"),
        ({"hostsPerSlice": 1024}, "slices:"),
        ({"command": ["no-such-program"]}, "command:"),
        ({"container": {"env": [{"name": "A", "value": "a"}, {"name": "B", "value": 1}]}}, "value: 1"),
        ({"container": {"args": ["--steps", 100]}}, "args:"),
        ({"pod": {"terminationGracePeriodSeconds": "soon"}}, "soon"),
        ({"checkpoint": {"directory": "gs:/typo"}}, "typo"),
        ({"checkpoint": {"directory": "$HOME/a"}}, "HOME"),
    ],
)
def test_what_cannot_run_here_is_refused_with_its_line(home, changes, line):
    text = yaml.safe_dump(manifest(**changes), sort_keys=False)
    number = next(number for number, each in enumerate(text.splitlines(), 1) if line in each)
    result = reslice("launch", "-", "--dir", "new", stdin=text.encode())
    assert (result.code, f"<stdin>:{number}: " in result.err, Path("new").exists()) == (1, True, False), result.err
