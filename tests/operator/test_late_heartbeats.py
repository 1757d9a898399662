"""A heartbeat can arrive after its host has died, and after the other hosts have reported what that did to them."""

from reslice.protocol import Fault
from tests.support.model import Toy

LINK = Fault(kind="link", message="connection closed")


def test_a_heartbeat_that_was_in_transit_when_its_host_died_does_not_cost_a_restart():
    toy = Toy(maxRestarts=0).start()
    toy.say(0, fault=LINK), toy.say(2, fault=LINK)
    toy.run(0.25)
    toy.kill(1)
    status = toy.run(2)
    assert (status.phase, status.restarts, status.resizes[0].cause) == ("Running", 0, "SliceLost")


def test_a_fault_that_every_member_reports_is_judged_without_waiting():
    toy = Toy().start()
    for index in range(3):
        toy.say(index, fault=LINK)
    assert (toy.plan().restarts, toy.status.epoch) == (1, 2)
