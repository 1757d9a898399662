"""State that is sharded across slices, in real processes that real signals end."""

import pytest

from tests.support.trial import protection

both_runtimes = pytest.mark.parametrize("runtime", ["MultiController", "Pathways"])
SHARDED = {"sharding": "everywhere", "exact": True}
RARELY = {"everySteps": 10**6}
"""The probe can be held inside its copies only if the job has a checkpoint directory."""


def costs(status):
    return [(resize.from_, resize.to, resize.restored_from != "checkpoint") for resize in status.resizes]


def kill_together(job, *indexes):
    for host in [host for index in indexes for host in job.hosts(index)]:
        job.signal(host)


@both_runtimes
@pytest.mark.slow
@pytest.mark.ci
def test_it_shrinks_twice_and_grows_back_from_memory_with_no_checkpoint_at_all(start):
    job = start(slices=(2, 4), options=SHARDED)
    assert job.protected(4).message == "the state survives the loss of any 1 slice"
    job.cordon()
    for victim, left in ((0, 3), (2, 2)):
        assert job.resize(lambda victim=victim: job.kill(victim)).steps_lost <= 10
        job.protected(left)
    job.cordon(False)
    job.training(4)
    status = job.finish()
    assert costs(status)[:2] == [(4, 3, True), (3, 2, True)]
    assert [resize.steps_lost for resize in status.resizes if resize.cause == "Growth"] in ([0], [0, 0])
    assert status.restarts == 0
    job.assert_same_experiment()


@both_runtimes
@pytest.mark.slow
def test_with_a_redundancy_of_two_a_spare_takes_over_after_two_slices_fail_together(start):
    job = start(slices=(2, 3, 1), options=SHARDED, snapshot={"everySteps": 5, "redundancy": 2})
    assert "any 2 slices" in job.protected(3, spares=1).message
    job.cordon()
    kill_together(job, 0, 2)
    assert "any 1 slice" in job.protected(2).message
    assert job.finish().steps_lost <= 10
    job.assert_same_experiment()


@both_runtimes
@pytest.mark.slow
def test_losing_more_than_the_redundancy_falls_back_to_the_checkpoint_and_says_so(start):
    job = start(slices=(1, 3), options=SHARDED, checkpoint={"everySteps": 40})
    job.until(lambda status: status.checkpoint and job.steps()[-1]["step"] % 40 in range(5, 20))
    job.cordon()
    kill_together(job, 0, 1)
    status = job.training(1)
    assert status.resizes[-1].restored_from == "checkpoint"
    assert protection(status).reason == "OneSlice"
    job.until(lambda _: job.events("SnapshotLost"), "the Event")
    assert "spec.snapshot.redundancy is 1" in job.events("SnapshotLost")[0]
    job.finish()
    job.assert_same_experiment()


@both_runtimes
@pytest.mark.slow
def test_a_failure_while_backups_are_made_resumes_from_the_snapshot_before(start):
    job = start(slices=(2, 3), options=SHARDED, checkpoint=RARELY)
    job.protected(3)
    job.cordon()
    job.hold("backup")
    job.await_held("backup")
    job.until(lambda _: job.steps()[-1]["step"] % 5 == 0, "the next snapshot to wait for these backups")

    def kill():
        job.kill(1)
        job.until(lambda status: status.phase == "Resizing")
        job.let_go("backup")

    resize = job.resize(kill)
    assert (resize.restored_from != "checkpoint", resize.step % 5, resize.steps_lost <= 10) == (True, 0, True)
    job.training(2)
    job.finish()
    job.assert_same_experiment()


@both_runtimes
@pytest.mark.parametrize("moment", ["fetch", "backup"])
@pytest.mark.slow
def test_a_second_failure_in_the_transfer_or_before_the_new_backups_is_covered_like_the_first(start, moment):
    job = start(slices=(2, 4), options=SHARDED, snapshot={"everySteps": 5, "redundancy": 2}, checkpoint=RARELY)
    job.protected(4)
    job.cordon()
    job.hold("fetch")
    job.kill(3)
    job.await_held("fetch")
    if moment == "backup":
        job.hold("backup")
        job.let_go("fetch")
        job.await_held("backup")
        job.until(lambda status: protection(status).reason == "Copying", "the status to show it")
    epoch = job.status().epoch
    job.kill(0)
    job.until(lambda status: status.epoch > epoch)
    job.let_go(moment)
    job.protected(2)
    assert all(from_memory for *_, from_memory in costs(job.finish()))
    job.assert_same_experiment()


@both_runtimes
@pytest.mark.slow
def test_a_size_that_the_state_does_not_divide_parks_a_slice_and_a_job_below_min_still_checkpoints(start):
    job = start(slices=(3, 4), devicesPerHost=2, options=SHARDED, checkpoint=RARELY)
    job.protected(3)
    (parked,) = [
        record
        for record in job.until(lambda s: any(r.state == "Parked" for r in s.slices)).slices
        if record.state == "Parked"
    ]
    assert "not fit 4 slices: ['params']['v'] has a side of 12" in parked.reason
    job.cordon()
    victims = [record.index for record in job.status().slices if record.state == "Active"]
    assert job.resize(lambda: job.kill(victims[0])).to == 3
    job.protected(3)
    job.kill(victims[1])
    waiting = job.until(lambda status: status.phase == "Waiting" and status.checkpoint and not status.members)
    assert waiting.checkpoint.step >= job.steps()[-1]["step"] - 10
    job.cordon(False)
    job.training(3)
    assert job.finish().restarts == 0
    job.assert_same_experiment()


@both_runtimes
@pytest.mark.slow
def test_a_warned_slice_costs_no_step(apply, sandbox, runtime):
    job = apply(runtime=runtime, slices=(2, 3), options=SHARDED)
    job.protected(3)
    job.cordon()
    (victim,) = job.hosts(1)
    resize = job.resize(lambda: sandbox.kubectl("delete", "pod", victim["metadata"]["name"], "--wait=false"))
    assert (resize.cause, resize.to, resize.steps_lost) == ("SliceWarned", 2, 0)
    job.training(2)
    job.finish()
    job.assert_same_experiment()


@pytest.mark.slow
def test_each_host_of_a_slice_gets_its_own_pieces(launch):
    job = launch(slices=(2, 3), hostsPerSlice=2, options=SHARDED)
    job.protected(3)
    job.cordon()
    assert job.resize(lambda: job.kill(0)).restored_from == "peer"
    job.training(2)
    job.finish()
    job.assert_same_experiment()


@both_runtimes
@pytest.mark.slow
def test_with_no_redundancy_it_warns_and_comes_back_from_the_checkpoint(start):
    snapshot = {"everySteps": 5, "redundancy": 0}
    job = start(slices=(1, 2), snapshot=snapshot, checkpoint={"everySteps": 10}, options={"sharding": "across"})
    status = job.until(lambda s: s.checkpoint and s.phase == "Running" and job.events("ShardedAcrossSlices"))
    assert "['params']['v'] is sharded across slices" in job.events("ShardedAcrossSlices")[0]
    assert (protection(status).status, protection(status).reason) == ("False", "NoSnapshots")
    assert job.resize(lambda: job.kill(1)).restored_from == "checkpoint"
    assert job.training(2).resizes[-1].steps_lost == 0
    job.finish()
    job.assert_same_experiment()
