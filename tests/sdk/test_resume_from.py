"""`resumeFrom`, and a checkpoint directory that an edit has changed."""

import itertools

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import reslice
from tests.support.worlds import Epoch, saved

_epochs = itertools.count(1)


def train(directory, steps, *, add=1, job="a", resume=None, fail_at=None, **directive):
    """Each step adds `add`, so the total tells which history a state has. Returns the first step and the total."""

    def main(run):
        total = run.restore(lambda: jnp.int32(0))
        first = run.step
        while run.step < steps:
            if run.step == fail_at:
                raise KeyError
            run.commit(total := total + add)
        return first, int(total)

    settings = {"checkpoint_every_steps": 2, "checkpoint_keep": 9, "job_uid": job, "job_created": ord(job)}
    epoch = Epoch(2, epoch=next(_epochs), **directive)
    return epoch.run(main, checkpoint_directory=str(directory), checkpoint_resume_from=resume, **settings)


@pytest.mark.parametrize("job", ["a", "b"])
def test_going_back_happens_once_and_the_old_history_never_returns(job, tmp_path):
    train(tmp_path, 8)
    assert train(tmp_path, 4, add=10, job=job, resume={"step": 2}) == (2, 22)
    assert saved(tmp_path) == [4, 2]
    assert train(tmp_path, 5, add=10, job=job, resume={"step": 2}, reached=4) == (4, 32)
    assert train(tmp_path, 6, add=10, job=job, reached=5) == (5, 42)
    assert train(tmp_path, 4, add=100, job=job, resume={"step": 2}) == (2, 202)  # Asked for anew.
    assert train(tmp_path, 4, job=job, resume={"step": 2}) == (4, 202)


def test_a_request_that_is_taken_back_before_its_first_checkpoint_loses_nothing(tmp_path):
    train(tmp_path, 8)
    with pytest.raises(KeyError):
        train(tmp_path, 8, add=10, resume={"step": 2}, fail_at=3)
    assert train(tmp_path, 9, reached=8) == (8, 9)


def test_a_fork_leaves_its_source_alone_and_outlives_it(tmp_path):
    train(source := tmp_path / "source", 4)
    before = sorted(source.rglob("*"))
    assert train(tmp_path / "fork", 6, add=10, job="b", resume={"directory": str(source)}) == (4, 24)
    assert sorted(source.rglob("*")) == before
    source.rename(tmp_path / "gone")
    assert train(tmp_path / "fork", 7, add=10, job="c", resume={"directory": str(source)}) == (6, 34)


def test_a_fork_into_the_directory_of_another_run_is_refused(tmp_path):
    train(tmp_path / "source", 4)
    train(tmp_path / "other", 8, job="b")
    with pytest.raises(reslice.ResliceError, match="is from another run"):
        train(tmp_path / "other", 9, job="c", resume={"directory": str(tmp_path / "source")})
    assert saved(tmp_path / "other") == [8, 6, 4, 2]


def test_a_checkpoint_that_is_missing_or_damaged_is_an_error_and_no_other_is_taken(tmp_path):
    with pytest.raises(reslice.ResliceError, match=r"has no checkpoint$"):
        train(tmp_path, 4, resume={})
    train(tmp_path, 4)
    with pytest.raises(reslice.ResliceError, match="has no checkpoint of step 3, only of 4, 2"):
        train(tmp_path, 4, resume={"step": 3})
    with pytest.raises(reslice.ResliceError, match="the loss of step 3 is not finite"):
        train(tmp_path, 4, resume={"step": 2}, ceiling=1)
    (tmp_path / "4/reslice.json").write_text("{")
    with pytest.raises(reslice.ResliceError, match="4 is damaged"):
        train(tmp_path, 6, resume={"step": 4})


def test_after_an_edit_of_the_directory_the_newest_checkpoint_in_either_is_taken(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    train(first, 3)
    assert train(second, 5, reached=3, moved_from=str(first)) == (3, 5)
    assert train(second, 6, reached=5, moved_from=str(first)) == (5, 6)
    assert train(first, 7, reached=6, moved_from=str(second)) == (6, 7)


class Position:
    def __init__(self):
        self.at = 0

    def get_state(self):
        return self.at

    def set_state(self, at):
        self.at = at


def optimizing(optimizer, steps, head=2):
    def init():
        params = {"body": jnp.zeros(4), "head": jnp.zeros(head)}
        return {"params": params, "opt": optimizer.init(params), "note": "new", "floor": -jnp.inf * jnp.ones(head)}

    def main(run):
        state, position = run.restore(init), run.track("data", Position())
        restored = run.step, position.at, state
        while run.step < steps:
            params, position.at = {name: value + 1 for name, value in state["params"].items()}, position.at + 5
            run.commit(state := state | {"params": params, "note": "trained"})
        return restored

    return main


def test_a_partial_resume_carries_the_step_the_data_position_and_the_leaves_that_match(tmp_path):
    directory, changed = {"checkpoint_directory": str(tmp_path)}, optimizing(optax.adam(0.1), 5, head=3)
    Epoch(2).run(optimizing(optax.sgd(0.1, momentum=0.9), 3), **directory)
    with pytest.raises(reslice.ResliceError, match=r"a different model.*resumeFrom\.partial"):
        Epoch(2, epoch=2).run(changed, checkpoint_resume_from={}, **directory)
    step, position, state = (epoch := Epoch(3, epoch=3)).run(
        changed, checkpoint_resume_from={"partial": True}, **directory
    )
    assert (step, position, state["note"], state["opt"][0].count) == (3, 15, "trained", 0)
    np.testing.assert_array_equal(np.concatenate([*state["params"].values()]), [3, 3, 3, 3, 0, 0, 0])
    assert epoch.warnings() == ["ResumedInPart"]
    from_init, left_behind = epoch.warnings("ResumedInPart")[0].split("Left behind")
    assert "['opt'][0].mu['body']" in from_init
    assert "['params']['head']" in from_init
    assert "['opt'][0].trace['body']" in left_behind
    assert "['params']['head']" in left_behind
    assert Epoch(1, epoch=4, reached=5).run(changed, **directory)[0] == 5


def test_a_partial_resume_that_would_load_nothing_is_refused(tmp_path):
    Epoch(1).run(optimizing(optax.sgd(0.1), 1), checkpoint_directory=str(tmp_path))
    with pytest.raises(reslice.ResliceError, match="no array of"):
        train(tmp_path / "new", 2, resume={"directory": str(tmp_path), "partial": True})
