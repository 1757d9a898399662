"""Editing and deleting a job while it trains."""

import itertools
import re

import pytest

from reslice_sandbox.sandbox import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("runtime", ["MultiController", "Pathways"])]


@pytest.mark.ci
def test_a_broken_edit_waits_a_good_one_loses_no_step_and_a_deletion_checkpoints(apply, runtime):
    job = apply(runtime=runtime, slices=(2, 2), checkpoint={})
    job.training(2)
    template = job.resource()["spec"]["template"]
    (trainer,) = template["spec"]["containers"]

    def run(command, **spec):
        job.edit({"template": {"spec": {"containers": [trainer | {"command": command}]}}, **spec})

    run(["python", "-c", "import reslice; reslice.elastic(lambda run: 1 / 0)()"])
    status = job.until(lambda status: status.failed_edit, "the edit to fail")
    assert status.phase == "Waiting"
    assert "ZeroDivisionError" in status.message
    stopped_at = job.steps()[-1]["step"]

    run(trainer["command"], checkpoint={"directory": str(job.directory / "steps.jsonl" / "mistyped")})
    job.until(lambda status: "cannot write checkpoints" in (status.failed_edit or ""), "the directory to be refused")

    job.checkpoints = job.directory / "moved"
    resize = job.resize(lambda: run(trainer["command"], checkpoint={"directory": str(job.checkpoints)}))
    assert (resize.cause, resize.step, resize.steps_lost) == ("Edited", stopped_at, 0)
    job.until(lambda _: job.saved_steps(), "a checkpoint in the new directory")
    job.training(2)

    job.delete()
    wait_for(lambda: not job.pods(), "the pods to go", 60)
    steps = [entry["step"] for entry in job.steps()]
    assert steps == list(range(1, job.saved_steps()[-1] + 1))
    job.assert_same_experiment()


def test_resume_from_goes_back_once(apply, runtime):
    job = apply(runtime=runtime, slices=(1, 2), checkpoint={"everySteps": 10, "keep": 1000})
    job.until(lambda _: len(job.saved_steps()) > 3)
    resize = job.resize(lambda: job.edit({"checkpoint": {"resumeFrom": {"step": 10}}}))
    assert (resize.cause, resize.step, resize.steps_lost) == ("Edited", 10, 0)
    left = next(step for step, then in itertools.pairwise(entry["step"] for entry in job.steps()) if then <= step)
    job.until(lambda _: any(re.search(rf"resumeFrom chose .* of step {left}\b", e) for e in job.events("Resized")))
    job.training(2)
    job.edit({"suspend": True})
    status = job.until(lambda status: status.phase == "Suspended")
    resize = job.resize(lambda: job.edit({"suspend": False}))
    assert (resize.step, resize.steps_lost) == (status.checkpoint.step, 0)
    assert resize.step > 10
    job.finish()
    job.assert_same_experiment()
