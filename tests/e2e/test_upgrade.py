"""Jobs that release 303814e started keep training when its operator is upgraded to this one.

The uninterrupted run that the jobs are compared with uses today's script and today's SDK.
"""

import json
from contextlib import ExitStack, closing

import psutil
import pytest
import yaml

from reslice_sandbox import bundled
from reslice_sandbox.faults import process_id
from tests.support.release import unpack_release
from tests.support.sandbox_trial import SandboxTrial

CRD = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/elastictrainingjobs.reslice.dev"
OPTIONS = {"exact": True, "pace": 0.2}


def replace_operator(sandbox, chart):
    """Runs `helm upgrade`, and returns the new operator's PYTHONPATH."""
    before = sandbox.ready_operators()
    sandbox.install_chart(chart=chart)
    (pod,) = sandbox.await_operators(other_than=before)
    shipped = yaml.safe_load((chart / "files/crd.yaml").read_text())
    assert sandbox.request("GET", CRD)["spec"]["versions"][0]["schema"] == shipped["spec"]["versions"][0]["schema"]
    return psutil.Process(process_id(pod)).environ().get("PYTHONPATH")


@pytest.fixture
def release(sandbox, tmp_path):
    root = unpack_release(tmp_path / "release")
    code = f"{root / 'operator'}:{root / 'workload'}"
    try:
        assert replace_operator(sandbox, root / "charts/reslice") == code
        assert any(root.glob("operator/reslice_operator/__pycache__/*")), "the released operator was not imported"
        yield root
    finally:  # Other tests share the sandbox.
        sandbox.install_chart()
        sandbox.kubectl("rollout", "status", "deployment/reslice", "-n", "reslice-system", "--timeout=120s")


def start(sandbox, release, directory, runtime):
    """The released script imports modules that only the released SDK has, so it cannot run on today's."""
    directory.mkdir()
    return SandboxTrial(
        sandbox,
        directory,
        runtime=runtime,
        slices=(1, 2),
        options=OPTIONS,
        checkpoint={"everySteps": 20},
        command=["python", str(release / "tests/support/probe.py"), str(directory), json.dumps(OPTIONS)],
        container={"env": [{"name": "PYTHONPATH", "value": str(release / "workload")}]},
    )


def lose_a_slice_and_grow_back(jobs, index):
    """Until the job has shrunk, its nodes take no new pod, or the replacement could join in the same resize."""
    for job in jobs:
        job.training(2)
        job.cordon()
        resize = job.resize(lambda job=job: job.kill(index))
        assert (resize.from_, resize.to, resize.cause) == (2, 1, "SliceLost")
        assert resize.restored_from in ("snapshot", "peer")
        job.cordon(False)
    for job in jobs:
        job.training(2)


def containers(job):
    pods = [pod for pod in job.pods() if "deletionTimestamp" not in pod["metadata"]]
    return {pod["metadata"]["uid"]: pod["status"]["containerStatuses"] for pod in pods}


def assert_taken_over(job, before, first_step):
    """`before` is the status that the released operator stored, and `first_step` counts the steps until then."""
    newest = job.steps()[-1]["step"]
    after = job.until(lambda status: status.step > newest + 10, "the new operator to record progress")
    assert (after.phase, after.epoch, after.restarts) == ("Running", before.epoch, 0)
    assert (after.resize_count, after.resizes, after.steps_lost) == (2, before.resizes, before.steps_lost)
    assert (after.slices, after.timeline) == (before.slices, before.timeline)
    assert after.losses[0].step <= before.step, "the loss curve began again"

    earlier, seconds = before.goodput.seconds, after.goodput.seconds
    assert seconds["productive"] > earlier["productive"]
    assert all(seconds[activity] >= earlier[activity] for activity in earlier if activity != "productive")
    assert sum(seconds.values()) == pytest.approx(after.goodput.until - job.created(), abs=1)
    assert after.goodput.chip_seconds > before.goodput.chip_seconds

    steps = job.steps()[first_step - 1 :]
    assert len({entry["pid"] for entry in steps}) == 1, "the trainer was restarted"
    assert [entry["step"] for entry in steps] == list(range(steps[0]["step"], steps[-1]["step"] + 1))


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.timeout(600)
def test_jobs_of_the_last_release_train_through_an_upgrade_and_resize_after_it(sandbox, release, tmp_path):
    with ExitStack() as stack:
        jobs = [
            stack.enter_context(closing(start(sandbox, release, tmp_path / runtime, runtime)))
            for runtime in ("Pathways", "MultiController")
        ]
        lose_a_slice_and_grow_back(jobs, 1)  # So that there is a history to take over.
        stored = [(job.status(), len(job.steps()), containers(job)) for job in jobs]

        assert replace_operator(sandbox, bundled("charts/reslice")) is None
        for job, (status, first_step, running) in zip(jobs, stored, strict=True):
            assert_taken_over(job, status, first_step)
            assert containers(job) == running

        lose_a_slice_and_grow_back(jobs, 0)
        for job, (before, _, _) in zip(jobs, stored, strict=True):
            status = job.finish()
            assert [(resize.from_, resize.to) for resize in status.resizes] == [(2, 1), (1, 2)] * 2
            assert (status.resizes[:2], status.restarts) == (before.resizes, 0)
            assert status.resizes[2].epoch > before.epoch
            assert status.step == job.steps()[-1]["step"]
        for job in jobs:
            job.assert_same_experiment()
