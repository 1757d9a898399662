"""Deadlines and the time ledger, on a clock that the test turns."""

import pytest

from reslice._host.control import events
from reslice._host.control.progress import Progress
from reslice._jax.pathways.selection import rank, select
from reslice.protocol import Deadlines, Directive

DEADLINES = Deadlines(start=100, compile=200, step=10, save=50)


class Loop:
    def __init__(self):
        self.now = 0.0
        self.progress = Progress("job", lambda: None, lambda: self.now)
        self.begin(1)

    def begin(self, epoch, abrupt=True, step=0):
        self.progress.leave(epoch, abrupt=abrupt)
        self.progress.apply(events.Entered(phase="join", first_start=epoch == 1))
        self.progress.apply(events.Restored(step=step, source="snapshot"))

    def spend(self, seconds, phase, **details):
        self.progress.apply(events.Entered(phase=phase, **details))
        self.now += seconds
        self.progress.check_deadline(DEADLINES, handover=False)

    def step(self, seconds, number, replayed=False, **facts):
        self.spend(seconds, "step")
        self.progress.apply(events.Committed(step=number, loss=1, replayed=replayed, **facts))


@pytest.mark.parametrize(
    ("phase", "limit"), [("start", 100), ("restore", 100), ("compile", 200), ("step", 10), ("save", 50)]
)
def test_each_phase_has_a_deadline_of_its_own(phase, limit):
    loop = Loop()
    loop.step(1, 1)
    loop.spend(limit - 1, phase)
    assert loop.progress.current.training.fault is None
    loop.spend(limit + 1, phase)
    assert f"the {phase} phase took more than {limit} s" in loop.progress.current.training.fault.message


def test_a_users_phase_is_a_hang_only_after_its_own_timeout():
    loop = Loop()
    loop.spend(10**6, "user", name="eval")
    assert loop.progress.current.training.fault is None
    loop.spend(31, "user", name="eval", timeout=30)
    assert "run.phase('eval') took more than 30 s" in loop.progress.current.training.fault.message


def test_a_joiner_may_wait_for_as_long_as_the_old_epoch_takes_to_stop():
    loop = Loop()
    loop.now += 10**6
    loop.progress.check_deadline(DEADLINES, handover=True)
    loop.progress.check_deadline(DEADLINES, handover=False)
    assert loop.progress.current.training.fault is None


def test_evaluation_and_overhead_are_not_productive_and_a_late_compilation_is_reported():
    loop = Loop()
    loop.spend(7, "compile"), loop.step(2, 1), loop.spend(4, "user"), loop.spend(11, "compile")
    loop.step(2, 2, overhead=2.5), loop.step(2, 3)
    report = loop.progress.report()
    assert report.spent == {1: {"compiling": 18, "productive": 3.5, "evaluating": 4, "overhead": 2.5}}
    assert report.training.recompile_seconds == 11


def test_every_second_of_a_crash_is_accounted_for():
    loop = Loop()
    loop.spend(5, "start"), loop.spend(7, "compile"), loop.step(2, 1), loop.spend(1, "save"), loop.step(2, 2)
    loop.spend(3, "step")  # Stuck in a collective, until the new epoch comes.
    loop.begin(2, step=1)
    loop.now += 0.5
    loop.spend(1, "start"), loop.step(2, 2, replayed=True), loop.step(2, 3)
    report = loop.progress.report()
    assert report.spent == {
        1: {"starting": 5, "compiling": 7, "productive": 4, "saving": 1, "detecting": 3},
        2: {"restoring": 1.5, "replayed": 2, "productive": 2},
    }
    assert report.training.resumed.model_dump() == {
        "step": 1,
        "source": "snapshot",
        "reached": 2,
        "downtime": 6.5,
        "detect": 3,
        "resume": 3,
        "ahead": False,
        "rewind": None,
        "rescue": None,
    }


def test_a_rewind_to_a_checkpoint_is_reported_although_another_epoch_came_before_the_first_step():
    loop = Loop()
    loop.step(1, 33)
    loop.progress.apply(events.Restored(step=20, source="checkpoint"))
    loop.begin(3, step=20)
    loop.step(1, 21)
    assert loop.progress.current.training.resumed.source == "checkpoint"


@pytest.mark.parametrize(
    ("allowed", "answering", "mesh"),
    [
        ((0, 1), {0, 1, 2}, (0, 1)),
        ((0, 1), {0, 2}, (0, 2)),  # They disagree on which slice died: the probe is right.
        ((0, 1, 2), {0, 2}, (0, 2)),
        ((0, 1, 2), {2}, ()),
        ((), {0, 1, 2}, ()),
    ],
)
def test_the_pathways_mesh_is_as_many_answering_slices_as_the_operator_allows(allowed, answering, mesh):
    directive = Directive(epoch=1, slices=allowed, sizes=(2, 3))
    assert select(directive, rank(directive, answering, {0, 1, 2}, {})) == mesh


def test_the_mesh_keeps_the_slices_with_the_snapshot_and_avoids_one_that_has_just_come_back():
    directive = Directive(epoch=1, slices=(0, 1), sizes=(2,))
    assert select(directive, rank(directive, {0, 1, 2, 3}, holders={3}, lost_at={0: 9.0, 1: 7.0})) == (2, 3)
