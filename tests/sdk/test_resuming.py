"""A resumed run sees the data that it would have seen, or the user hears why not."""

import collections
import random
import subprocess
import sys

import grain
import jax.numpy as jnp
import numpy as np
import pytest

import reslice
from reslice._entry import enter
from reslice._runtimes.pathways.snapshots import PinnedSnapshots
from reslice._script import Script
from reslice._settings import Settings
from tests.support.worlds import Epoch, saved

ROWS = np.arange(100)


@pytest.mark.parametrize(("edited", "warned"), [("train.py", True), ("model.py", True), ("notes.py", False)])
def test_code_that_is_edited_in_the_middle_of_a_job_is_named(tmp_path, edited, warned):
    (tmp_path / "train.py").write_text("import model, reslice._source; print(reslice._source.source_digest())\n")
    (tmp_path / "model.py").touch()

    def train(steps, reached):
        def main(run):
            run.restore(lambda: 0)
            for _ in range(run.step, steps):
                run.commit(0)

        source = subprocess.check_output([sys.executable, tmp_path / "train.py"], text=True)
        settings = Settings(checkpoint_directory=str(tmp_path / "checkpoints"), job_created=1)
        enter(Script(main, {"data": -1}, 0, settings, source), epoch := Epoch(1, epoch=steps, reached=reached))
        return ["has been edited" in warning for warning in epoch.warnings("ExperimentChanged")]

    assert train(2, reached=0) == []
    with (tmp_path / edited).open("a") as file:
        file.write("RATE = 2\n")
    assert train(4, reached=2) == [True] * warned


def test_an_old_copy_of_a_jobs_status_is_refused_before_it_trains(tmp_path):
    def main(run):
        run.commit(run.restore(lambda: 0))

    Epoch(1, epoch=9).run(main, checkpoint_directory=str(tmp_path))
    with pytest.raises(reslice.ResliceError, match="the job's status is an old copy"):
        Epoch(1, epoch=3, reached=1).run(main, checkpoint_directory=str(tmp_path))


def shuffled(seed):
    return grain.MapDataset.range(100).shuffle(seed=seed).repeat()


class Augmented:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return index + random.random()


@pytest.mark.parametrize(
    ("before", "after", "change"),
    [
        ({}, {"batch": 4}, "the global batch was 8 and is now 4, so it reads on from row 8 and not from row 16"),
        ({}, {"seed": 1}, "the seed was 0 and is now 1"),
        ({}, {"data": ROWS[:50]}, "the dataset had 100 rows and now has 50"),
        ({}, {"data": ROWS[::-1]}, "the dataset has other rows"),
        ({"data": shuffled(0)}, {"data": shuffled(1)}, "the dataset has other rows"),
        ({"data": None}, {"data": None, "batch": 4}, "the global batch was 8 and is now 4"),
        ({"data": shuffled(0)}, {"data": shuffled(0)}, None),
        ({"data": Augmented()}, {"data": Augmented()}, None),
    ],
)
def test_a_resume_with_another_batch_seed_or_dataset_names_what_differs(tmp_path, before, after, change):
    def train(steps, data=ROWS, batch=8, seed=0):
        def main(run):
            run.restore(lambda: 0)
            streamed = (run.shard(np.zeros(batch)) for _ in range(run.step, steps))
            for _ in streamed if data is None else run.batches(data, global_batch=batch, steps=steps):
                run.commit(0)

        enter(Script(main, {"data": -1}, seed, Settings(checkpoint_directory=str(tmp_path))), epoch := Epoch(2))
        return epoch.warnings("ExperimentChanged")

    assert train(2, **before) == []
    assert [change in warning for warning in train(4, **after)] == [True] * (change is not None)
    assert train(6, **after) == []


class Counting:
    """Yields 0, 1, 2... up to 7, and round again."""

    def __init__(self):
        self.position = 0

    def __iter__(self):
        return self

    def __next__(self):
        item, self.position = self.position, (self.position + 1) % 8
        return item

    def get_state(self):
        return self.position

    def set_state(self, state):
        self.position = state


class Lazy(Counting):
    """Applies a state only at its next item, as Hugging Face's streams do."""

    wanted = None

    def set_state(self, state):
        self.wanted = state

    def __next__(self):
        if self.wanted is not None:
            self.position, self.wanted = self.wanted, None
        return super().__next__()


@pytest.mark.parametrize("every", [1, 3])
def test_an_iterator_that_applies_its_state_late_survives_one_fault_after_another(tmp_path, every):
    """With `every` at 3, there are steps and saves at which it is not read."""
    seen = []

    def main(run):
        stream = run.track("data", Lazy())
        run.restore(lambda: 0)
        while run.step < 12 * every:
            seen.extend([next(stream)] if run.step % every == 0 else [])
            run.commit(0)

    snapshots, settings = PinnedSnapshots(2), {"checkpoint_directory": str(tmp_path)}
    Epoch(2, stop_at=4, save=True).run(main, **settings)
    Epoch(2, snapshots=snapshots, epoch=2, reached=4).run(
        lambda run: (run.track("data", Lazy()), run.restore(lambda: 0)), **settings
    )
    Epoch(2, snapshots=snapshots, epoch=3, reached=4, stop_at=5).run(main, **settings)
    (last := Epoch(1, snapshots=snapshots, epoch=4, reached=5)).run(main, **settings)
    assert (seen, last.warnings()) == ([*range(8), *range(4)], [])


class Buffered(Counting):
    def set_state(self, state):
        self.position, self.buffer = state, []

    def __next__(self):
        while len(self.buffer) < 4:
            self.buffer.append(self.position)
            self.position += 1
        return self.buffer.pop(self.position % 4)


def read(stream, ahead=0, per_step=1):
    def main(run):
        run.restore(lambda: 0)
        source = run.track("data", stream)
        ready = collections.deque(next(source) for _ in range(ahead))
        while run.step < 3:
            ready.extend(next(source) for _ in range(per_step))
            run.commit(0)
        return list(ready)

    return (epoch := Epoch(2)).run(main), epoch


def test_a_shuffle_buffer_outside_the_state_is_named_before_step_0():
    _, epoch = read(Buffered())
    kinds = [event.type for event in epoch.events]
    assert (epoch.warnings(), kinds.index("noticed") < kinds.index("committed")) == (["TrackedInexact"], True)


@pytest.mark.parametrize(("ahead", "per_step"), [(0, 1), (0, 3), (1, 1), (2, 2)])
def test_reading_ahead_of_the_step_is_named_and_reading_several_items_in_a_step_is_not(ahead, per_step):
    items, epoch = read(iter(grain.MapDataset.range(11).to_iter_dataset()), ahead, per_step)
    assert items == list(range(ahead + 3 * per_step)), "the checks leave the stream at its start"
    assert epoch.warnings() == ["TrackedReadAhead"] * bool(ahead)


@pytest.mark.parametrize(("seed", "reasons"), [(0, []), (1, ["ExperimentChanged"])])
def test_a_stream_that_is_another_one_in_the_new_process_is_named(tmp_path, seed, reasons):
    def train(seed):
        def main(run):
            run.restore(lambda: 0)
            next(run.track("data", iter(shuffled(seed).to_iter_dataset())))
            run.commit(0)

        (epoch := Epoch(2)).run(main, checkpoint_directory=str(tmp_path))
        return epoch.warnings()

    assert (train(0), train(seed)) == ([], reasons)


def over_epochs(run, between=lambda state: state):
    state = run.restore(lambda: {"w": jnp.zeros(()), "rate": jnp.ones(())})
    for epoch in range(3):
        for _ in run.batches(np.roll(ROWS, epoch), global_batch=4, steps=(epoch + 1) * 5):
            if run.step in (5, 10):
                state["rate"] /= 2
            state["w"] += state["rate"]
            run.commit(state | {"rate": state["rate"] + 0})
        state = between(state)
    return float(state["w"])


@pytest.mark.parametrize("stop_at", [5, 7, 10])
def test_a_loop_over_epochs_resumes_anywhere_with_no_warning(stop_at):
    snapshots = PinnedSnapshots(2)
    first, second = Epoch(2, snapshots=snapshots, stop_at=stop_at), Epoch(1, snapshots=snapshots, reached=stop_at)
    assert (first.run(over_epochs), second.run(over_epochs)) == (None, 5 + 2.5 + 1.25)
    assert first.warnings() + second.warnings() == []


@pytest.mark.parametrize("between", [lambda s: s | {"w": s["w"] / 2}, lambda s: s.update(w=s["w"] / 2) or s])
def test_a_change_between_two_loops_is_named_at_the_first_boundary(between):
    (epoch := Epoch(2, stop_at=6)).run(lambda run: over_epochs(run, between))
    assert "changes ['w'] between two run.batches loops" in epoch.warnings("ChangedBetweenLoops")[0]


def test_steps_taken_for_the_length_of_an_epoch_is_refused():
    def main(run):
        run.restore(lambda: 0)
        for _ in range(3):
            for _ in run.batches(ROWS, global_batch=4, steps=5):
                run.commit(0)

    with pytest.raises(reslice.ResliceError, match="would train nothing, since the loop before it ran to step 5"):
        Epoch(2).run(main)


def test_later_loops_end_in_no_checkpoint_and_an_error_after_the_last_still_loses_nothing(tmp_path):
    def main(run):
        over_epochs(run)
        raise OSError(f"export, with {saved(tmp_path)} saved")

    with pytest.raises(OSError, match=r"with \[5\] saved"):
        Epoch(2).run(main, checkpoint_directory=str(tmp_path))
    assert saved(tmp_path) == [15, 5]


UNDER_ABSL = """
import jax.numpy as jnp, reslice
from absl import app, logging

@reslice.elastic
def main(run, argv):
    run.commit(run.restore(lambda: jnp.zeros(2)))
    logging.info("the script's own line")

app.run(main)
"""


def test_under_absl_orbax_does_not_drown_the_scripts_log(tmp_path, monkeypatch):
    monkeypatch.setenv("RESLICE_CHECKPOINT_DIRECTORY", str(tmp_path))
    lines = subprocess.run([sys.executable, "-c", UNDER_ABSL], capture_output=True, text=True, check=True).stderr
    assert ("the script's own line" in lines, "saved step 1" in lines) == (True, True)
    assert len(lines.splitlines()) <= 4, lines
