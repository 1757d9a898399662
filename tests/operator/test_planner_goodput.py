"""Goodput is measured against a plain run at full size, and a resize reports all that it cost."""

import pytest

from reslice.protocol import Resumed
from tests.operator.test_planner_outcomes import spend
from tests.support.model import Toy


@pytest.mark.parametrize(("slowdown", "productive"), [(0.5, 60), (1.25, 48), (3, 40)])
def test_steps_on_fewer_slices_count_for_what_they_would_take_on_all(slowdown, productive):
    """The toy's steps are equally frequent at each size, so the time that it reports for them sets their length."""
    toy = Toy(room=3)
    toy.run(1)
    spend(toy, 80, productive=1 / max(slowdown, 1), evaluating=1 - 1 / max(slowdown, 1))
    toy.room = 2
    toy.kill(2)
    before = toy.plan().goodput.seconds
    after = spend(toy, 60, productive=min(slowdown, 1)).seconds
    share = min(slowdown, 1)
    assert after["productive"] - before["productive"] == pytest.approx(productive * share, abs=2)
    assert after.get("shrunk", 0) == pytest.approx((60 - productive) * share, abs=2)


def test_chips_are_charged_while_their_hosts_start_but_not_while_they_wait_for_nodes():
    toy = Toy(room=0, slices={"min": 2, "max": 2})
    toy.run(100)
    toy.room = 2
    toy.schedule()
    toy.say(0, ready=False), toy.say(1, ready=False)
    toy.run(30)
    assert toy.status.epoch == 0
    assert toy.last.live.goodput.chip_seconds == pytest.approx(30 * 2 * toy.spec.shape.chips, rel=0.05)


def test_a_resize_includes_what_is_compiled_after_its_first_step():
    toy = Toy(room=3).start()
    toy.kill(2)
    before = toy.run(1).resizes[0].seconds.total
    toy.say(0, recompile_seconds=11, snapshot_every_steps=120, donation="split")
    toy.plan(), toy.plan()
    seconds = toy.status.resizes[0].seconds
    assert (seconds.recompile, seconds.total) == (11, pytest.approx(before + 11))
    assert sum(seconds.columns[:-1]) == pytest.approx(seconds.columns[-1])
    assert (toy.status.snapshot_every_steps, toy.status.donation) == (120, "split")


def test_with_no_survivor_the_steps_lost_are_said_to_be_those_that_were_reported():
    toy = Toy(slices={"min": 1, "max": 1}, checkpoint={"directory": "/data"}).start()
    toy.kill(0)
    step = toy.plan().step
    toy.run(15, train=False)
    toy.say(0, epoch=toy.status.epoch, step=step - 1, resumed=Resumed(step=step - 2, source="checkpoint"))
    (resize,) = toy.plan().resizes
    assert resize.steps_lost == 2
    assert "no host survived" in resize.rescue_failure
