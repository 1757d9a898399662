"""Whatever happens, in whatever order, to the cluster or to the operator."""

import dataclasses

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from reslice_operator.plan.observed import Exit
from reslice_operator.plan.planner import plan
from tests.support.model import START, Toy

PICK = st.integers(0, 99)


class Chaos(RuleBasedStateMachine):
    @initialize(minimum=st.integers(1, 3), extra=st.integers(0, 2), spares=st.integers(0, 2), saves=st.booleans())
    def apply_job(self, minimum, extra, spares, saves):
        slices = {"min": minimum, "max": minimum + extra, "spares": spares, "settleSeconds": 1}
        self.toy = Toy(
            slices=slices, timeouts={"heartbeatSeconds": 2}, checkpoint={"directory": "/c"} if saves else None
        )
        self.epochs, self.names, self.most = {}, {}, self.toy.spec.slices.total
        self.toy.run(2)

    def _victim(self, pick):
        running = [s for s in self.toy.slices.values() if s.pod and s.pod.running]
        return running[pick % len(running)] if running else None

    @rule(pick=PICK, how=st.sampled_from(["kill", "warn", "freeze", "vanish", "delete"]))
    def hurt(self, pick, how):
        if (victim := self._victim(pick)) is None:
            return
        if how == "freeze":
            victim.frozen = True
        elif how == "vanish":
            victim.pod = None
        elif how == "delete" and any(record.uid == victim.uid for record in self.toy.status.slices):
            self.toy.slices = {name: s for name, s in self.toy.slices.items() if s is not victim}
        else:
            changes = {"deadline": self.toy.now + 30} if how == "warn" else {"exit": Exit(137), "running": False}
            victim.pod = dataclasses.replace(victim.pod, **changes)

    @rule(room=st.integers(0, 8))
    def change_capacity(self, room):
        self.toy.room = room

    @rule(minimum=st.integers(1, 3), extra=st.integers(0, 2), spares=st.integers(0, 2))
    def edit_bounds(self, minimum, extra, spares):
        self.toy.edit(slices={"min": minimum, "max": minimum + extra, "spares": spares})
        self.most = max(self.most, self.toy.spec.slices.total)

    @rule(suspend=st.booleans())
    def suspend(self, suspend):
        self.toy.edit(suspend=suspend and self.toy.spec.checkpoint is not None)

    @rule(after_write=st.booleans())
    def kill_operator(self, after_write):
        if after_write:
            self.toy.plan(act=False)
            self.check_plan()
        self.toy.restart_operator()

    @rule(ticks=st.integers(1, 12), train=st.booleans())
    def let_time_pass(self, ticks, train):
        for _ in range(ticks):
            self.toy.run(0.25, train)
            self.check_plan()

    def check_plan(self):
        toy, status = self.toy, self.toy.status
        members = status.control.members
        assert status.epoch >= max(self.epochs, default=0), "the epoch never goes back"
        assert self.epochs.setdefault(status.epoch, members) == members, "an epoch has one membership"
        records = {record.name: record for record in status.slices}
        assert len(records) == len(status.slices)
        if not status.control.saving:
            assert not members or toy.spec.slices.min <= len(members) <= toy.spec.slices.max
            assert all(records[name].state == "Active" for name in members)
        assert all(records[name].alive for name in members)
        for name, s in toy.slices.items():
            assert self.names.setdefault(name, s.uid) == s.uid, "no name is used twice"
        assert sum(not r.ended and r.state != "Draining" for r in status.slices) <= self.most, "no slice is doubled"

    @invariant()
    def preemption_never_spends_the_budget_and_time_adds_up(self):
        status = self.toy.status
        assert (status.restarts, status.finished) == (0, False)
        assert sum(status.goodput.seconds.values()) == pytest.approx(status.goodput.until - START, abs=0.01)

    @invariant()
    def planning_is_pure(self):
        toy = self.toy
        first, second = (plan(toy.spec, toy.observe(), toy.status, toy.now) for _ in range(2))
        assert (first.status, first.actions) == (second.status, second.actions)

    def teardown(self):
        """Once the trouble stops, the job is back at full size, and nothing has leaked."""
        if toy := getattr(self, "toy", None):
            toy.room = 99
            toy.edit(suspend=False)
            for s in toy.slices.values():
                s.frozen = False
            toy.run(3)
            while any("backing off" in s.reason or (s.joins_at or 0) > toy.now for s in toy.status.slices):
                toy.run(1)
            status = toy.run(3)
            assert (status.phase, status.active_slices) == ("Running", toy.spec.slices.max)
            assert set(toy.slices) == {record.name for record in status.slices}
            assert len(toy.slices) == toy.spec.slices.total


TestChaos = Chaos.TestCase
TestChaos.settings = settings(max_examples=60, stateful_step_count=30)
