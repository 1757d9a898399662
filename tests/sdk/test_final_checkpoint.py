"""The last checkpoint holds the last commit, whatever the script does after it."""

import jax.numpy as jnp
import pytest
from flax import nnx

from reslice import ResliceError
from reslice._jax.pathways.snapshots import PinnedSnapshots
from tests.support.worlds import Epoch


class Counter:
    position = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.position += 1
        return self.position

    def get_state(self):
        return self.position

    def set_state(self, state):
        self.position = state


def stream_until(steps, seen):
    def main(run):
        state = run.restore(lambda: jnp.zeros(()))
        for item in run.track("data", Counter()):
            if run.step >= steps:
                break
            seen.append(item)
            run.commit(state)

    return main


def test_the_item_that_a_loop_read_before_it_broke_off_is_not_skipped(tmp_path):
    seen = []
    for steps in (3, 6):
        Epoch(1).run(stream_until(steps, seen), checkpoint_directory=str(tmp_path))
    assert seen == [1, 2, 3, 4, 5, 6]


def test_nor_is_it_skipped_if_the_loop_broke_off_right_after_a_resize(tmp_path):
    seen, snapshots, settings = [], PinnedSnapshots(2), {"checkpoint_directory": str(tmp_path)}
    Epoch(2, snapshots=snapshots, stop_at=3).run(stream_until(3, seen), **settings)
    Epoch(1, snapshots=snapshots, epoch=2).run(stream_until(3, seen), **settings)
    Epoch(1, epoch=3).run(stream_until(5, seen), **settings)
    assert seen == [1, 2, 3, 4, 5]


def test_a_finished_job_reports_the_loss_of_its_last_step():
    def main(run):
        state = run.restore(lambda: jnp.zeros(()))
        for loss in (3.0, 2.0, 1.0):
            run.commit(state, loss=loss)

    (epoch := Epoch(1)).run(main)
    assert epoch.learned("loss") == [1.0]


class Tied(nnx.Module):
    def __init__(self):
        self.a = self.b = nnx.Param(jnp.zeros(()))


@pytest.mark.parametrize("loop", ["own", "batches"])
def test_a_change_in_place_after_the_last_commit_is_not_saved(tmp_path, loop):
    def main(run, steps):
        state = run.restore(lambda: {"count": 0, "model": Tied()})
        restored = state["count"], float(state["model"].a[...]), state["model"].a is state["model"].b
        for _ in range(99) if loop == "own" else run.batches([0.0], global_batch=2, steps=99):
            if run.step == steps:
                break
            state["count"] += 1
            state["model"].a[...] += 1
            run.commit(state)
        state["model"].a[...] *= 100
        del state["count"]
        return restored

    Epoch(1).run(lambda run: main(run, 5), checkpoint_directory=str(tmp_path))
    assert Epoch(1).run(lambda run: main(run, 5), checkpoint_directory=str(tmp_path)) == (5, 5.0, True)


def test_a_directory_that_orbax_cannot_use_is_refused_for_its_reason(tmp_path):
    with pytest.raises(ResliceError, match=r"reads a \[ in a path"):
        Epoch(1).run(stream_until(1, []), checkpoint_directory=str(tmp_path / "run[1]"))
