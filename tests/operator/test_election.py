"""One replica leads, and a lone one neither writes nor steps down."""

import asyncio
import copy
from types import SimpleNamespace

import pytest

from reslice_operator.backends.kubernetes import election
from reslice_operator.backends.kubernetes.client import ApiError


class Replicas:
    """Replicas that campaign once a second, on a clock and a Lease of their own."""

    def __init__(self, monkeypatch):
        self.now, self.lease, self.writes, self.cut_off, self.all = 1000.0, None, 0, set(), {}
        monkeypatch.setattr(election, "time", SimpleNamespace(monotonic=lambda: self.now, time=lambda: self.now))

    def add(self, name):
        async def get(_):
            if name in self.cut_off:
                raise ApiError(0, "unreachable")
            return copy.deepcopy(self.lease)

        async def request(_method, _path, body):
            self.writes += 1
            self.lease = body | {"metadata": body["metadata"] | {"resourceVersion": str(self.writes)}}

        self.all[name] = election.Election(SimpleNamespace(get=get, request=request), "ops", "reslice", name, 15)

    def run(self, seconds):
        """Who led, second by second."""
        leaders = []
        for _ in range(seconds):
            self.now += 1
            for replica in self.all.values():
                asyncio.run(replica.campaign())
            leaders.append("".join(name for name, replica in self.all.items() if replica.leading))
        return leaders


@pytest.fixture
def replicas(monkeypatch):
    made = Replicas(monkeypatch)
    made.add("a")
    made.run(1)
    return made


def test_a_lone_replica_writes_once_and_leads_through_an_outage(replicas):
    replicas.run(60)
    replicas.cut_off.add("a")
    assert (set(replicas.run(60)), replicas.writes) == ({"a"}, 1)


def test_a_second_replica_stands_by_for_as_long_as_the_leader_answers(replicas):
    replicas.run(60)
    replicas.add("b")
    assert set(replicas.run(120)) == {"a"}


@pytest.mark.parametrize("moment", range(20, 28))
def test_a_leader_that_is_cut_off_steps_down_before_the_standby_takes_over(replicas, moment):
    replicas.add("b")
    replicas.run(moment)
    replicas.cut_off.add("a")
    leaders = replicas.run(20)
    assert ("ab" not in leaders, leaders[-1]) == (True, "b")


def test_a_leader_that_resigns_is_followed_at_once(replicas):
    replicas.add("b")
    asyncio.run(replicas.all.pop("a").resign())
    assert replicas.run(1) == ["b"]
