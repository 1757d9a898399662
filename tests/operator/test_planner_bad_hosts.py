"""The planner's verdicts on hosts that are slow, hang, crash or compute wrongly."""

from dataclasses import replace

import pytest

from reslice.protocol import Fault, Stack, Timing
from reslice_cli import hang_drill
from reslice_cli.drill import pick_victim
from reslice_cli.job import TrainingJob
from reslice_operator.api.requests import HangDrill, Requests
from tests.support.model import Toy

CRASH, HANG = Fault(kind="crash", message="killed"), Fault(kind="hang", message="too long")


def started(low=2, high=3, spares=0, **spec):
    return Toy(slices={"min": low, "max": high, "spares": spares, "settleSeconds": 1}, **spec).start()


def messages(toy, reason):
    return [event.message for event in toy.events if event.reason == reason]


def members(toy):
    return [record.index for name in toy.status.members for record in toy.status.slices if record.name == name]


def timed(toy, *hosts, waited=None):
    """Each host's step time, idle time, own time and probes."""
    for index, (step, idle, own, *probes) in zip(members(toy), hosts, strict=True):
        times = {"idle_seconds": idle, "own_seconds": own, "waited_seconds": waited or step - idle}
        timing = Timing(step_seconds=step, probe_seconds=probes, **times)
        toy.say(index, timing=timing)
    return toy.plan()


def slow_input(toy, rank, seconds=2.0):
    hosts = [(1 + seconds, 0, 0)] * len(toy.status.members)
    hosts[rank] = 1 + seconds, seconds, seconds
    timed(toy, *hosts)
    for index in [record.index for record in toy.status.slices if record.healthy]:
        toy.say(index, timing=None)


@pytest.mark.parametrize(
    ("hosts", "where"),
    [
        ([(3, 0, 0), (3, 2, 2), (3, 0.1, 0.1)], "1.9 s of 3 s, in its input"),
        ([(3, 0, 0, 1, 1, 1), (3, 0, 0, 6, 9, 6), (3, 0, 0, 1, 9, 1)], "2.5 s of 3 s, on its devices"),
    ],
)
def test_a_slow_slice_is_named_once_and_its_cost_is_not_productive(hosts, where):
    toy = started()
    status = timed(toy, *hosts)
    assert [(each.slow, each.wait_share > 0.6) for each in status.timing.slices] == [(n == 1,) * 2 for n in range(3)]
    toy.say(0, spent={status.epoch: {"productive": 60.0}})
    toy.now += 100
    status = toy.run(11)
    (message,) = messages(toy, "SliceSlow")
    assert message.startswith(f"slice 1: pod {toy.at(1).pod.name} holds up each step by {where}")
    assert status.goodput.seconds["slowed"] > 28
    assert (status.epoch, toy.states()) == (1, ["Active"] * 3)
    assert not timed(toy, *[(1, 0, 0)] * 3).control.health.slow


@pytest.mark.parametrize(
    "hosts",
    [
        pytest.param([(3, 2, 2)] * 3, id="all are slow"),
        pytest.param([(1, 0, 0), (3, 2, 2), (1, 0, 0)], id="all are slow, and only one has reported since"),
        pytest.param([(3, 0, 0), (3, 2, 2), (3, 2, 2)], id="most are slow"),
        pytest.param([(3, 2, 0), (3, 0, 0), (3, 0, 0)], id="the leader logs"),
        pytest.param([(3, 2, 0), (3, 1.5, 1.5), (3, 0, 0)], id="the leader's logging takes longer anyway"),
        pytest.param([(3, 0, 0), (3, 2, 0), (3, 0, 0)], id="only some steps are slow"),
        pytest.param([(3, 0, 0), (3, 0.5, 0.5), (3, 0, 0)], id="it costs little"),
        pytest.param([(0.03, 0, 0), (0.03, 0.02, 0.02), (0.03, 0, 0)], id="it is within a scheduler's noise"),
        pytest.param([(3, 0, 0, 1, 1, 1), (3, 0, 0, 9, 1, 9), (3, 0, 0, 1, 1, 1)], id="one probe was quick"),
        pytest.param([(3, 0, 0, 1), (3, 0, 0, 9), (3, 0, 0, 1)], id="there has been one probe"),
    ],
)
def test_nobody_is_blamed(hosts):
    toy = started(health={"slowSlices": "Evict"})
    timed(toy, *hosts)
    assert (messages(toy, "SliceSlow"), toy.states()) == ([], ["Active"] * 3)


def test_a_host_that_is_only_out_of_step_with_loops_as_busy_as_its_own_is_not_blamed():
    toy = started(health={"slowSlices": "Evict"})
    timed(toy, (3, 0, 0), (3, 2.9, 2.9), (3, 0, 0), waited=0.03)
    assert (messages(toy, "SliceSlow"), toy.last.live.timing.slices[1].wait_share) == ([], 0.01)


@pytest.mark.parametrize(
    ("low", "spares", "seconds", "policy", "size"),
    [
        (3, 1, 0.5, "Evict", 3),
        (2, 0, 2, "Evict", 2),
        (2, 0, 0.5, "Evict", None),
        (3, 0, 2, "Evict", None),
        (3, 1, 2, "Report", None),
    ],
)
def test_a_slow_slice_is_drained_only_if_a_spare_or_a_smaller_job_is_faster(low, spares, seconds, policy, size):
    toy = started(low, 3, spares, health={"slowSlices": policy})
    node = toy.at(1).pod.node_name
    slow_input(toy, 1, seconds)
    assert toy.last.directives.common.graceful == bool(size)
    resizes = toy.run(30).resizes
    assert [(resize.cause, resize.to) for resize in resizes[:1]] == [("SliceSlow", size)] * bool(size)
    assert (node in toy.at(1).avoid, len(messages(toy, "SliceSlow"))) == (bool(size), 1)


def test_a_rank_that_is_slow_on_its_next_host_too_is_not_evicted_again():
    toy = started(health={"slowSlices": "Evict"})
    for _ in range(2):
        slow_input(toy, 1)
        toy.run(30)
    assert [resize.cause for resize in toy.status.resizes] == ["SliceSlow", "Growth"]


def test_ignore_names_nobody_and_still_shows_the_timing():
    toy = started(health={"slowSlices": "Ignore", "corruption": "Ignore"})
    slow_input(toy, 1)
    directive = toy.last.directives.common
    assert (messages(toy, "SliceSlow"), directive.checks.times_devices, directive.checks.compares_replicas) == (
        [],
        False,
        False,
    )
    assert toy.last.live.timing.slices[1].wait_share == pytest.approx(2 / 3, abs=0.01)


def answer(toy, *places):
    """A place that ends in `?` waits for its devices, and None does not answer."""
    request = toy.last.directives.common.checks.stack_request
    for index, place in zip(members(toy), places, strict=True):
        if place:
            stack = Stack(request=request, frames=(place,), place=place, waiting=place.endswith("?"))
            toy.say(index, stacks=(stack,))


def hung(toy, *places):
    for index in members(toy):
        toy.say(index, fault=HANG)
    epoch = toy.plan().epoch
    assert toy.run(1).epoch == epoch, "the restart waits for the stacks"
    answer(toy, *places)
    return toy.run(5)


@pytest.mark.parametrize(
    ("places", "odd"),
    [
        (["log?", "read", "commit?"], 1),
        (["read", "commit?"], 0),
        (["step", "step", "read"], 2),
        (["step", None, "step"], 1),
        (["log?", "commit?", "commit?"], None),
        (["read", "read", "read"], None),
        (["log", "read"], None),
    ],
)
def test_a_hang_names_the_odd_one_out_if_there_is_one(places, odd):
    toy = started(len(places), len(places))
    assert hung(toy, *places).restarts == 1
    expected = "No host stands out" if odd is None else f"The odd one out is pod {toy.at(odd).pod.name}:"
    assert expected in messages(toy, "Restarting")[0]


def test_an_overdue_step_is_reported_once_and_ends_nothing():
    toy = started()
    for index in range(3):
        toy.say(index, overdue=20)
    toy.plan()
    answer(toy, "commit?", "commit?", "read")
    toy.say(0, step=toy.run(60, train=False).step + 1, overdue=None)
    toy.plan()
    status = toy.run(10, train=False)
    (message,) = messages(toy, "StepOverdue")
    assert (toy.at(2).pod.name in message, status.epoch, status.restarts) == (True, 1, 0)


def crash(toy, rank):
    toy.say(members(toy)[rank], fault=CRASH)
    return toy.run(30)


def test_a_host_that_hangs_and_then_crashes_is_replaced_by_the_spare_and_costs_no_restart():
    toy = started(3, 3, 1, maxRestarts=1)
    bad = toy.at(1).pod
    hung(toy, "commit?", "read", "commit?")
    status = crash(toy, 1)
    assert (status.phase, status.restarts, status.restarts_spent) == ("Running", 2, 0)
    assert bad.name not in [each.pod.name for each in toy.slices.values()]
    assert toy.at(1).avoid == (bad.node_name,)


def test_a_host_stays_if_min_would_not_hold_or_its_faults_are_an_hour_apart():
    for low, pause in [(3, 0), (2, 3600)]:
        toy = started(low)
        pod = toy.at(1).pod.name
        crash(toy, 1)
        toy.now += pause
        assert (crash(toy, 1).restarts_spent, toy.at(1).pod.name) == (2, pod)


def test_a_fault_that_follows_the_rank_fails_the_job_as_soon_as_it_always_did():
    toy = started(maxRestarts=3)
    assert [crash(toy, 1).restarts_spent for _ in range(3)] == [1, 0, 3]
    status = crash(toy, 1)
    assert (status.phase, "the script is the likely cause" in status.message) == ("Failed", True)


def test_a_fault_that_follows_the_step_does_too():
    toy = started(maxRestarts=3)
    for rank in (1, 1, 0, 0):
        toy.step = 500
        toy.say(members(toy)[rank], fault=CRASH, step=500)
        toy.run(30)
    assert toy.status.phase == "Failed"


def test_an_hour_of_new_steps_refills_the_budget_and_an_hour_of_replays_does_not():
    toy = started(3)
    crash(toy, 1)
    for activity, spent in [("replayed", 1), ("productive", 0)]:
        toy.now += 3700
        toy.say(0, spent={toy.status.epoch: {"replayed": 3700.0, activity: 3700.0}})
        assert (toy.run(11).restarts, toy.status.restarts_spent) == (1, spent)


def corrupt(toy, step, ranks=(), leaves=(4,)):
    toy.say(members(toy)[0], fault=Fault(kind="corrupt", message="w differs", step=step, leaves=leaves, ranks=ranks))
    toy.run(1, train=False)
    directive = toy.last.directives.common
    toy.run(30)
    return directive


@pytest.mark.parametrize(
    ("low", "policy", "ranks", "evicted"),
    [(2, "Evict", (1,), True), (3, "Evict", (1,), True), (2, "Report", (1,), False), (2, "Evict", (), False)],
)
def test_replicas_that_differ_roll_the_job_back_and_cost_the_odd_slice(low, policy, ranks, evicted):
    toy = started(low, health={"corruption": policy})
    pod = toy.at(1).pod.name
    assert corrupt(toy, 20, ranks).rollback.ceiling == 19
    (message,) = messages(toy, "SliceCorrupt")
    assert (pod in message, toy.at(1).pod.name != pod) == (bool(ranks), evicted)
    assert (toy.status.phase, toy.status.restarts, toy.status.resizes[0].cause) == ("Running", 0, "SliceCorrupt")


@pytest.mark.parametrize(
    ("step", "ranks", "leaves", "fails"),
    [
        (20, (1,), (4,), True),
        (90, (), (4,), True),
        (20, (), (5,), True),
        (90, (1,), (4,), False),
        (20, (1,), (5,), False),
    ],
)
def test_replicas_that_a_rollback_and_an_eviction_do_not_cure_fail_the_job(step, ranks, leaves, fails):
    toy = started()
    corrupt(toy, 20, ranks)
    corrupt(toy, step, ranks, leaves)
    assert (toy.status.phase, toy.status.message.startswith("w differs")) == ("Failed" if fails else "Running", fails)


@pytest.mark.parametrize(("lost", "meaning"), [(False, "some host computed wrongly"), (True, "another number of")])
def test_a_loss_that_is_finite_in_the_replay_is_reported_with_what_that_means(lost, meaning):
    toy = Toy(room=3, slices={"min": 2, "max": 3, "settleSeconds": 1}).start()
    toy.say(0, fault=Fault(kind="nonfinite", message="nan", step=toy.step + 20))
    toy.run(2)
    if lost:
        toy.room = 2
        toy.kill(2)
    assert not messages(toy, "LossRecovered")
    toy.run(10)
    (message,) = messages(toy, "LossRecovered")
    assert meaning in message


def blamed(toy):
    return [each.node for each in toy.status.control.health.verdicts if each.blames_node]


def test_an_eviction_blames_the_node_until_the_same_rank_is_slow_elsewhere():
    toy = started(health={"slowSlices": "Evict"})
    pod = toy.at(1).pod
    slow_input(toy, 1)
    (verdict,) = toy.run(15).control.health.verdicts
    assert (verdict.host, verdict.index, verdict.evicted, blamed(toy)) == (pod.name, 1, True, [pod.node_name])
    assert "holds up each step" in verdict.evidence
    slow_input(toy, 1)
    assert blamed(toy) == []


@pytest.mark.parametrize("same_step", [False, True])
def test_with_no_host_to_replace_it_only_crashes_at_different_steps_blame_a_node(same_step):
    toy = started(3)
    for _ in range(2):
        toy.say(members(toy)[1], fault=CRASH, step=7 if same_step else toy.step)
        toy.run(0.75, train=False)
        toy.run(2)
    assert (toy.status.restarts, blamed(toy)) == (2, [] if same_step else [toy.at(1).pod.node_name])


def test_a_crash_that_follows_its_rank_to_the_spare_clears_the_node():
    toy = started(3, 3, 1)
    bad = toy.status.members[1]
    crash(toy, 1), crash(toy, 1)
    assert bad not in toy.status.members and blamed(toy)
    crash(toy, 1)
    assert blamed(toy) == []


def test_a_listed_node_is_the_last_spare_although_it_is_ready_first():
    toy = Toy(slices={"min": 2, "max": 2, "spares": 2, "settleSeconds": 0})
    toy.listed_nodes = frozenset({"node0"})
    toy.plan(), toy.schedule()
    toy.say(2, ready=False), toy.say(3, ready=False)
    assert toy.run(3).active_slices == 0
    toy.say(2, ready=True), toy.say(3, ready=True)
    toy.run(3)
    toy.room = 0
    for victim, left in ((1, [2, 3]), (2, [0, 3])):
        toy.kill(victim)
        toy.run(2)
        assert sorted(members(toy)) == left


def test_drilled_hangs_spend_no_restart_blame_no_node_and_pass_only_if_their_host_is_named():
    toy = started(2, 2, 1, maxRestarts=0)
    for places, passed in [(("commit?", "nap"), True), (("commit?", "nap"), True), (("read", "commit?"), False)]:
        before = TrainingJob({}, toy.spec, toy.status)
        victim = pick_victim(before, None, below_min=False)
        toy.requests = Requests(hang_drill=HangDrill(slice_name=victim.name, epoch=toy.status.epoch))
        assert hang_drill.judge(replace(before, status=toy.plan()), before, victim) is None
        assert list(toy.last.directives.delays) == [toy.at(victim.index).pod.uid]
        status = hung(toy, *places)
        assert hang_drill.judge(replace(before, status=status), before, victim).passed == passed
        assert (status.members, status.restarts_spent, toy.last.directives.delays) == (before.status.members, 0, {})
        assert not any(each.blames_node for each in status.control.health.verdicts)


def test_a_host_whose_trainer_is_killed_twice_is_replaced_but_its_node_is_not_blamed():
    toy = started(3, 3, 1)
    for _ in range(2):
        toy.say(members(toy)[1], fault=Fault(kind="crash", message="the trainer was killed by signal 9 (Killed)"))
        toy.run(3)
    assert ([each.evicted for each in toy.status.control.health.verdicts], blamed(toy)) == ([True], [])
