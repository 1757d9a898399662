"""What a MultiController job needs from its pods."""

import pytest


@pytest.mark.upstream
@pytest.mark.slow
def test_one_host_takes_its_whole_slice_and_fsdp_state_comes_back_from_peers(apply):
    job = apply(slices=(1, 2), hostsPerSlice=2, devicesPerHost=2, options={"sharding": "fsdp"})
    job.training(2)
    dead, sibling = job.hosts(0)
    resize = job.resize(lambda: job.signal(dead))
    assert (resize.from_, resize.to) == (2, 1)
    assert job.training(2).resizes[-1].restored_from == "peer"
    assert sibling["metadata"]["uid"] not in {pod["metadata"]["uid"] for pod in job.pods()}
    job.finish()
    job.assert_same_experiment()


def test_too_little_memory_for_the_snapshots_is_found_before_step_0(apply):
    job = apply(slices=(1, 1), container={"resources": {"limits": {"memory": "1Ki"}}})
    assert "set spec.snapshot.copies to 1" in job.failure().message
    assert not job.steps()


def test_an_init_container_that_fails_spends_the_restarts_and_is_named(apply):
    fetch = {"name": "fetch", "image": "i", "command": ["sh", "-c", "echo no such dataset; exit 7"]}
    job = apply(slices=(1, 1), maxRestarts=0, pod={"initContainers": [fetch]})
    assert "exited with code 7\nIts init container fetch failed.\nno such dataset" in job.failure().message
