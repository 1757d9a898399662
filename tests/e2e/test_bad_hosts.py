"""A host that is slow, hangs or computes wrongly is named and evicted, and the result does not change."""

import json
import signal

import pytest

from tests.support.commands import reslice

pytestmark = pytest.mark.slow


def test_each_kind_of_bad_host_is_named_and_replaced_by_the_spare(launch):
    job = launch(slices=(3, 3, 1), options={"exact": True}, health={"slowSlices": "Evict"}, maxRestarts=1)

    def member(position):
        status = job.training(3, spares=1)
        return job.slice_hosts(status.members[position])[0]

    leader = member(0)
    event, steps = job.slow_down(leader)
    assert leader.name in event
    assert steps <= 30
    resize = job.until(lambda status: status.resizes).resizes[0]
    assert (resize.cause, resize.to, resize.steps_lost) == ("SliceSlow", 3, 0)

    hanging = member(1)
    for _ in range(2):
        assert job.hang(hanging).steps_lost == 0
        assert f"The odd one out is host {hanging.name}: at probe.py" in job.events("Restarting")[-1]
        job.training(3)
    job.until(lambda _: not hanging.running, "the eviction")
    assert job.status().restarts_spent == 0

    wrong = member(2)
    resize = job.flip_bit(2)
    assert (resize.cause, resize.restored_from) == ("SliceCorrupt", "peer")
    assert "['params']['v'] differ on device" in resize.detail
    job.until(lambda _: not wrong.running, "the eviction")
    (event,) = job.events("SliceCorrupt")
    assert wrong.name in event

    job.training(3)
    assert job.finish().goodput.seconds["slowed"] > 5
    job.assert_same_experiment()


PACED = """
import time, jax, jax.numpy as jnp, numpy as np, reslice

class Data:
    def __len__(self): return 1000
    def __getitem__(self, index):
        time.sleep(0.3 * (index >= 2 * 40 and jax.process_index()))
        return np.float32(index)

@reslice.elastic
def main(run):
    state = run.restore(lambda: jnp.zeros(()))
    step = {jit}(lambda state, batch: state + batch.sum())
    for batch in run.batches(Data(), global_batch=2, steps=75):
        if run.step % 10 == 1:
            with run.phase("eval"):
                time.sleep(0.1 * jax.process_index())
        time.sleep(0.12 * (run.step < 40))
        state = step(state, batch)
        run.commit(state)
        {wait}
main()
"""


@pytest.mark.parametrize(("jit", "wait"), [("run.jit", ""), ("jax.jit", "state.block_until_ready()")])
def test_a_host_is_named_for_its_input_and_not_for_being_out_of_step(launch, tmp_path, jit, wait):
    (script := tmp_path / "paced.py").write_text(PACED.format(jit=jit, wait=wait))
    job = launch(slices=(2, 2), command=["python", str(script)], snapshot={"everySteps": 100})
    assert job.until(lambda status: status.control.health.slow).step > 40
    job.until(lambda _: job.events("SliceSlow"), "the Event, which follows the status")
    assert job.events("SliceSlow")[0].startswith("slice 1: ")


def test_stacks_show_a_hang_before_its_timeout_and_a_trainer_that_is_stopped(launch):
    job = launch(slices=(2, 2), timeouts={"stepSeconds": 30})
    job.until(lambda status: status.step > 10)
    host = job.hosts(1)[0]
    job.hold(point := f"host-{job.pid(host)}")
    job.until(lambda _: job.events("StepOverdue"), "the learned deadline")
    job.edit({"timeouts": {"stepSeconds": 600}})
    assert f"The odd one out is host {host.name}" in job.events("StepOverdue")[0]

    def odd_group():
        odd, other = json.loads(reslice("stacks", "--dir", job.home.root, "-o", "json").out)["groups"]
        assert (odd["hosts"], odd["odd"], other["odd"], other["waiting"]) == ([f"host {host.name}"], True, False, True)
        return odd

    assert odd_group()["frames"][-1].endswith("in wait_if_held")
    job.trainer(1).send_signal(signal.SIGSTOP)
    assert odd_group()["frames"] == []
    job.trainer(1).send_signal(signal.SIGCONT)
    job.let_go(point)
    job.training(2)
    assert "in wait_if_held" in job.log(host)
    assert (job.finish().epoch, len(job.events("StepOverdue"))) == (1, 1)


def test_pathways_rolls_back_from_a_flipped_bit_and_gives_the_heads_stack(apply):
    job = apply(runtime="Pathways", slices=(3, 3), options={"exact": True})
    job.training(3)
    assert job.flip_bit(1).cause == "SliceCorrupt"
    assert job.until(lambda status: status.timing).timing.slices == ()
    assert "probe.py" in reslice("stacks", job.name, "--kubeconfig", job.sandbox.config.kubeconfig).out
    job.finish()
    job.assert_same_experiment()


def test_a_slow_drill_on_a_cluster_names_the_pod_and_ends(apply, tmp_path):
    job = apply(slices=(2, 2))
    job.training(2)
    flags = job.name, "--kubeconfig", job.sandbox.config.kubeconfig
    result = reslice("drill", *flags, "--slow", "--yes")
    assert f"PASS: slice 1: pod {job.host_name(job.hosts(1)[0])} holds up each step" in result.out
    job.until(lambda status: not status.control.health.slow, "the slice to be cleared")
    assert job.finish().epoch == 1
