"""The planner's verdicts on links, from the probes between agents."""

import collections
import itertools

import pytest

from reslice.protocol import LARGE_LOST, LOST, MAX_PEERS, PASSED, PROBE_BYTES, REFUSED, Fault, Timing
from reslice_operator.plan.health.probes import peer_positions
from tests.operator.test_planner_checks import Checking
from tests.support.probing import HEARTBEAT, ProbingToy


def started(members=4, spares=1, **options):
    toy = ProbingToy(members, spares, **options)
    toy.run(2)
    assert len(toy.status.members) == members
    return toy


def failing(where, how=LOST):
    return lambda source, target: how if where(source, target) else PASSED


def test_every_host_probes_and_is_probed_by_the_same_few_at_any_size():
    for count in (*range(3, 70), 1024):
        peers = [peer_positions(position, count) for position in range(count)]
        degrees = {*map(len, peers), *collections.Counter(itertools.chain(*peers)).values()}
        assert len(degrees) == 1 and 2 <= min(degrees) <= MAX_PEERS


@pytest.mark.parametrize(
    ("outcome", "evidence"),
    [
        (failing(lambda *ends: 1 in ends), "were lost"),
        (failing(lambda source, _: source == 1), "from it to"),
        (failing(lambda _, target: target == 1, LARGE_LOST), "to it lost their large packets"),
        (failing(lambda _, target: target == 1, REFUSED), "to it were refused"),
    ],
)
def test_a_host_that_is_heard_but_cut_from_its_peers_is_replaced_within_two_timeouts(outcome, evidence):
    toy = started()
    toy.outcome = outcome
    status = toy.run(2 * HEARTBEAT)
    assert toy.verdicts() == [(1, "LinkFailed")] and status.control.health.verdicts[0].blames_node
    assert [(each.cause, each.to) for each in status.resizes] == [("LinkFailed", 4)]
    (message,) = toy.messages("LinkFailed")
    assert evidence in message


@pytest.mark.parametrize(("how", "cause"), [(LOST, "LinkFailed"), (REFUSED, "SliceLost"), (PASSED, "SliceLost")])
def test_a_silent_host_is_blamed_for_its_link_only_if_its_kernel_does_not_answer_either(how, cause):
    toy = started()
    toy.at(1).frozen, toy.outcome = True, failing(lambda _, target: target == 1, how)
    assert [each.cause for each in toy.run(2 * HEARTBEAT).resizes] == [cause]


def test_a_link_that_flaps_is_named_and_one_that_blinks_once_is_not():
    toy = started()
    for expected in ([], [(2, "LinkFailed")]):
        toy.outcome = failing(lambda *ends: 2 in ends)
        toy.run(0.75 * HEARTBEAT)
        toy.outcome = failing(lambda *_: False)
        toy.run(0.5 * HEARTBEAT)
        assert toy.verdicts() == expected


def test_a_spare_that_is_cut_off_goes_without_a_resize():
    toy = started()
    (spare,) = (toy.numbers[toy.slices[each.name].pod.uid] for each in toy.status.slices if each.state == "Spare")
    toy.outcome = failing(lambda *ends: spare in ends)
    assert (toy.run(2 * HEARTBEAT).epoch, toy.verdicts()) == (1, [(spare, "LinkFailed")])


@pytest.mark.parametrize("side", [range(8, 16), (1, 2, 5, 6, 9, 10, 13)])
def test_one_side_of_a_split_trains_on_and_no_node_is_blamed_for_a_switch(side):
    toy = started(16, 0)
    toy.outcome = failing(lambda source, target: (source in side) != (target in side) and max(source, target) < 16)
    status = toy.run(2 * HEARTBEAT)
    assert toy.verdicts() == [(each, "LinkFailed") for each in side]
    assert not any(each.blames_node for each in status.control.health.verdicts)


@pytest.mark.parametrize(
    ("members", "where"), [(4, lambda *_: True), (2, lambda *_: True), (4, lambda *ends: {*ends} == {0, 1})]
)
def test_probes_that_single_out_no_host_evict_nobody_and_are_told_once(members, where):
    toy = started(members, 0)
    toy.outcome = failing(where)
    assert (toy.run(4 * HEARTBEAT).epoch, toy.verdicts()) == (1, [])
    (message,) = toy.messages("LinkFailed")
    assert "Nobody is evicted" in message


class CheckedToy(Checking, ProbingToy):
    def __init__(self, spares):
        ProbingToy.__init__(self, 3, spares, low=3, maxRestarts=1)
        self.wrong, self.stuck, self.members_seen = collections.defaultdict(dict), set(), set()


@pytest.mark.parametrize(("spares", "cause", "restarts"), [(1, "LinkFailed", 0), (0, "Hang", 1)])
def test_a_job_that_hangs_on_one_broken_pair_replaces_one_end_if_it_can(spares, cause, restarts):
    toy = CheckedToy(spares)
    toy.run(5)
    pair = {toy.numbers[toy.member(rank).uid] for rank in (0, 1)}
    toy.outcome = failing(lambda *ends: {*ends} == pair)
    assert toy.run(4 * HEARTBEAT).epoch == 1
    toy.members_say(fault=Fault(kind="hang", message="too long"))
    toy.run(7, train=False)
    status = toy.run(5)
    assert (status.phase, status.restarts, [each.cause for each in status.resizes]) == ("Running", restarts, [cause])
    verdicts = status.control.health.verdicts
    assert [(toy.numbers[each.host] in pair, each.blames_node) for each in verdicts] == [(True, False)] * spares


def test_the_last_host_to_come_back_from_an_outage_is_not_blamed():
    toy = started()
    for where, seconds in ((lambda *_: True, 2), (lambda *ends: 3 in ends, 0.5), (lambda *_: False, 2)):
        toy.outcome = failing(where)
        toy.run(seconds * HEARTBEAT)
    assert (toy.status.epoch, toy.verdicts()) == (1, [])


def test_a_collective_that_fails_on_a_cut_spends_no_restart():
    toy = started(maxRestarts=0)
    toy.outcome = failing(lambda *ends: 1 in ends)
    toy.run(0.25 * HEARTBEAT)
    for index in range(4):
        toy.say(index, fault=Fault(kind="link", message="no route to host"))
    status = toy.run(2 * HEARTBEAT)
    assert (status.restarts, [each.cause for each in status.resizes]) == (0, ["LinkFailed"])


def test_nor_does_one_that_fails_on_a_link_which_is_up_again_for_a_moment():
    toy = started(maxRestarts=0)
    toy.outcome = cut = failing(lambda *ends: 1 in ends)
    toy.run(0.5 * HEARTBEAT)
    for index in range(4):
        toy.say(index, fault=Fault(kind="link", message="no route to host"))
    toy.outcome = failing(lambda *_: False)
    toy.run(0.5 * HEARTBEAT)
    toy.outcome = cut
    status = toy.run(2 * HEARTBEAT)
    assert (status.restarts, [each.cause for each in status.resizes]) == (0, ["LinkFailed"])


def with_timings(toy):
    for index in range(4):
        toy.say(index, timing=Timing(step_seconds=1))
    toy.run(0.5)


@pytest.mark.parametrize(("busy", "causes"), [(0.5, ["SliceSlow"]), (0.01, [])])
def test_a_slow_link_is_named_and_evicted_only_if_the_job_waits_for_it(busy, causes):
    toy = started(health={"slowSlices": "Evict"})
    toy.seconds = lambda _, target: (0.016, 0.016) if target == 2 else (0.0001, 0.0001)
    toy.traffic = lambda _: busy * PROBE_BYTES / 0.016
    with_timings(toy)
    assert [each.cause for each in toy.run(1).resizes] == causes and toy.verdicts() == [(2, "SliceSlow")]
    (message,) = toy.messages("SliceSlow")
    assert "it receives at 98 Mbit/s" in message


@pytest.mark.parametrize(
    ("others", "traffic"), [((0.0001, 0.0001), 1e9), ((0.0001, 0.016), 0)], ids=["a snapshot", "a jam that all share"]
)
def test_a_link_that_is_only_full_is_not_slow(others, traffic):
    toy = started()
    toy.seconds, toy.traffic = lambda *ends: (0.016, 0.016) if 2 in ends else others, lambda _: traffic
    with_timings(toy)
    assert toy.last.live.timing and toy.verdicts() == []
