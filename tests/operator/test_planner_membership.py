"""Who trains, as slices come and go."""

import pytest

from tests.support.model import Toy

CHECKPOINT = {"directory": "/checkpoints"}


def test_a_job_starts_at_once_when_all_its_slices_are_ready():
    assert Toy().run(1.5).active_slices == 3


def test_a_job_starts_smaller_once_the_slices_that_came_have_settled():
    toy = Toy(room=2)
    assert toy.run(9).epoch == 0
    assert toy.run(3).active_slices == 2
    assert "0/3 nodes are available" in toy.condition("Degraded").message


def test_a_lost_slice_is_dropped_at_once_and_its_replacement_joins_after_settling():
    toy = Toy().start()
    toy.kill(1)
    status = toy.plan()
    assert (status.epoch, status.active_slices, toy.last.directives.common.graceful) == (2, 2, False)
    assert toy.run(9).active_slices == 2
    toy.run(3)
    assert toy.sizes() == [(3, 2), (2, 3)]


def test_growth_is_graceful():
    toy = Toy(room=2).start()
    toy.room = 3
    while toy.status.active_slices == 2:
        toy.run(0.25)
    assert toy.last.directives.common.graceful


def test_no_capacity_means_waiting_with_the_schedulers_reason():
    status = Toy(room=1).run(20)
    assert status.phase == "Waiting"
    assert "1 of the 2 slices needed are ready" in status.message
    assert "0/3 nodes are available" in status.message


def test_below_min_the_job_waits_and_resumes_on_the_slice_that_holds_the_state():
    toy = Toy().start()
    survivor, toy.room = toy.at(2).pod.uid, 1
    toy.kill(0), toy.kill(1)
    assert toy.run(30).phase == "Waiting"
    assert survivor in toy.last.directives.holders
    toy.room = 2
    assert toy.run(12).phase == "Running"
    assert survivor in toy.last.directives.ranks


def test_spare_takes_over_at_once_and_is_replenished():
    toy = Toy(slices={"min": 2, "max": 2, "spares": 1}).start()
    toy.kill(0)
    assert toy.plan().active_slices == 2
    toy.run(12)
    assert toy.sizes() == [(2, 2)]
    assert sorted(toy.states()) == ["Active", "Active", "Spare"]


def test_when_a_spare_and_a_returning_slice_race_one_joins_and_one_stands_by():
    toy = Toy(room=2, slices={"min": 2, "max": 3, "spares": 1}).start()
    toy.room = 4
    toy.run(15)
    assert toy.sizes() == [(2, 3)]
    assert sorted(toy.states()) == ["Active", "Active", "Active", "Spare"]


def test_slices_that_return_together_join_in_one_resize():
    toy = Toy(room=2, slices={"min": 2, "max": 4}).start()
    toy.room = 3
    toy.run(4)
    toy.room = 4
    toy.run(15)
    assert toy.sizes() == [(2, 4)]


def test_overlapping_losses_above_the_minimum_keep_training_and_are_one_resize():
    toy = Toy(room=4, slices={"min": 2, "max": 4}).start()
    toy.room = 2
    toy.kill(0)
    toy.run(1, train=False)
    toy.kill(3)
    assert toy.run(1).phase == "Running"
    assert toy.sizes() == [(4, 2)]


def test_only_listed_sizes_are_used():
    toy = Toy(room=3, slices={"min": 1, "max": 4, "sizes": [1, 2, 4]}).start()
    assert toy.status.active_slices == 2
    assert "sizes does not list 3" in next(s.reason for s in toy.status.slices if s.state == "Parked")


def test_a_flapping_slice_waits_twice_as_long_each_time_and_its_place_is_avoided():
    toy, waits = Toy().start(), []
    for _ in range(4):
        toy.kill(0)
        toy.run(1)
        record = toy.status.slices[0]
        waits.append(round(record.joins_at - record.ready_at))
    assert waits == [10, 20, 40, 80]
    assert "backing off" in record.reason
    assert toy.at(0).avoid == ("node0",)


@pytest.mark.parametrize(("bounds", "size"), [({"max": 5}, 5), ({"min": 1, "max": 1}, 1)])
def test_the_bounds_of_a_live_job_can_change(bounds, size):
    toy = Toy().start()
    toy.edit(slices=bounds)
    toy.run(15)
    assert toy.sizes() == [(3, size)]
    assert len(toy.slices) == size


def test_growth_that_finds_no_room_leaves_the_job_as_it_is_and_says_why():
    toy = Toy(room=3).start()
    toy.edit(slices={"max": 4})
    status = toy.run(60)
    assert (status.phase, status.epoch) == ("Running", 1)
    assert "0/3 nodes are available" in toy.condition("Degraded").message


def test_suspend_checkpoints_before_it_gives_the_slices_back():
    toy = Toy(checkpoint=CHECKPOINT).start()
    toy.edit(suspend=True)
    toy.plan()
    assert toy.last.directives.common.save
    assert len(toy.slices) == 3
    status = toy.run(2)
    assert (status.phase, status.checkpoint.step, toy.slices) == ("Suspended", toy.step, {})


def test_suspend_keeps_the_slices_if_the_checkpoint_fails():
    toy = Toy(checkpoint=CHECKPOINT).start()
    toy.saves_fail = True
    toy.edit(suspend=True)
    status = toy.run(5)
    assert len(toy.slices) == 3
    assert "hold the only copy: disk full" in status.message


def test_a_jobset_that_kueue_holds_is_neither_replaced_nor_resumed():
    toy = Toy(queued=True)
    toy.run(2000)
    assert (toy.states(), toy.last.actions, toy.status.phase) == (["Queued"] * 3, (), "Waiting")


def test_a_slice_that_kueue_evicts_keeps_its_place_in_the_queue():
    toy = Toy().start()
    evicted = toy.at(0)
    evicted.suspended = True
    toy.change_pod(0, deadline=toy.now + 30)
    toy.run(2)
    evicted.pod = None
    toy.run(2)
    assert toy.states() == ["Queued", "Active", "Active"]
    evicted.suspended = False
    assert toy.run(12).active_slices == 3
    assert toy.at(0) is evicted


def test_nothing_is_written_while_nothing_changes():
    toy = Toy(room=1)
    toy.run(30)
    writes = toy.writes
    toy.run(300)
    assert toy.writes == writes


def test_progress_is_written_at_most_every_ten_seconds():
    toy = Toy().start()
    writes = toy.writes
    toy.run(100)
    assert toy.writes - writes == 10


def test_a_replacements_progress_is_written_once_a_second_and_a_loss_at_once():
    toy = Toy(room=3).start()
    toy.room = 2
    toy.kill(0)
    assert toy.plan().active_slices == 2
    toy.run(0.25)  # The survivors' first step is written, and the replacement is created.
    writes, written_at = toy.writes, toy.now
    toy.run(0.75, train=False)
    assert (toy.writes, toy.last.wake_at) == (writes, written_at + 1)
    assert toy.run(0.25, train=False).slices[0].reason == "0/3 nodes are available"
    toy.kill(1)
    assert toy.plan().phase == "Waiting"


def test_a_template_that_gives_no_pods_becomes_a_condition_and_an_event():
    toy = Toy()
    toy.plan()
    toy.now += 30
    assert (toy.plan().phase, toy.events) == ("Pending", [])
    toy.now += 31
    assert (toy.plan().phase, toy.condition("Degraded").reason) == ("Waiting", "NoPods")
    assert f"kubectl describe job {toy.status.slices[0].name}" in toy.events[-1].message
    assert toy.start().condition("Degraded").status == "False"


def test_a_slice_whose_pods_vanish_or_that_leaves_a_queue_is_not_said_to_have_none():
    preempted, queued = Toy().start(), Toy(queued=True).start()
    preempted.at(0).pod = None
    queued.at(0).suspended = False
    for toy in (preempted, queued):
        toy.plan()
        assert "NoPods" not in [event.reason for event in toy.events]
