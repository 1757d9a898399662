"""Admission by the real Kueue, on the real JobSet controller."""

import pytest

from reslice_operator.api import QUEUE_LABEL
from reslice_sandbox import SandboxError
from reslice_sandbox.sandbox import wait_for
from tests.support.upstream import install_kueue

pytestmark = pytest.mark.upstream


def queues(cpus):
    def made(kind, **spec):
        return {
            "apiVersion": "kueue.x-k8s.io/v1beta2",
            "kind": kind,
            "metadata": {"name": "team"},
            "spec": spec,
        }

    quota = {
        "coveredResources": ["cpu"],
        "flavors": [{"name": "team", "resources": [{"name": "cpu", "nominalQuota": cpus}]}],
    }
    return (
        made("ResourceFlavor"),
        made("ClusterQueue", namespaceSelector={}, resourceGroups=[quota]),
        made("LocalQueue", clusterQueue="team"),
    )


@pytest.fixture
def kueue(request, sandbox):
    if not request.config.getoption("--upstream"):
        pytest.skip("needs Kueue, which `make test-upstream` installs with Go")
    process = install_kueue(sandbox)

    def accepted():
        try:
            sandbox.apply(*queues(2))
        except SandboxError:
            return False
        return True

    wait_for(accepted, "Kueue's webhook")
    yield
    sandbox.kubectl("delete", "mutatingwebhookconfiguration,validatingwebhookconfiguration", "kueue")
    process.kill()
    process.wait()


def test_the_job_trains_on_what_kueue_admits_and_grows_with_the_quota(kueue, apply, sandbox):
    job = apply(slices=(1, 3), labels={QUEUE_LABEL: "team"}, container={"resources": {"requests": {"cpu": "1"}}})
    job.edit({"slices": {"settleSeconds": 2}})
    (queued,) = [record for record in job.training(2).slices if record.state == "Queued"]
    growth = job.resize(lambda: sandbox.apply(*queues(3)))
    assert (growth.to, growth.steps_lost) == (3, 0)
    assert queued.uid in {record.uid for record in job.status().slices}, "it kept its place in the queue"
    assert job.finish().restarts == 0
