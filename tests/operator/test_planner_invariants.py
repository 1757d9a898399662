"""Whatever happens, in whatever order, to the cluster, to the trainers or to the operator.

The model adds two checks of its own: an epoch's ranks are whole, and only something abrupt ever costs a step.
"""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from reslice.protocol import Fault
from reslice_operator.api.epoch import Saving
from reslice_operator.api.status import Status
from reslice_operator.plan.planner import plan
from tests.support.chaos.cluster import TICK, Cluster
from tests.support.chaos.multicontroller import MultiController
from tests.support.chaos.pathways import Pathways
from tests.support.chaos.pausing_pathways import PausingPathways
from tests.support.manifests import edited, spec
from tests.support.model import START

PICK = st.integers(0, 99)
TICKS = st.integers(0, 6)
"""Most rules let a little time pass, so that the next one lands in the middle of a recovery."""
CHARGED = ("crash", "hang", "link")
BOUNDS = st.builds(
    lambda least, extra, spares: {"min": least, "max": least + extra, "spares": spares},
    st.integers(1, 3),
    st.integers(0, 2),
    st.integers(0, 2),
)


class Chaos(RuleBasedStateMachine):
    runtime: str
    workload: type

    @initialize(bounds=BOUNDS, hosts=st.integers(1, 3), saves=st.booleans(), last=st.sampled_from(CHARGED))
    def apply_job(self, bounds, hosts, saves, last):
        job = spec(
            runtime=self.runtime,
            hostsPerSlice=hosts,
            slices=bounds | {"settleSeconds": 1},
            timeouts={"heartbeatSeconds": 2},
            maxRestarts=1000,
            checkpoint={"directory": "/c"} if saves else None,
        )
        self.cluster, self.most, self.last_fault = Cluster(job, self.workload), job.slices.total, last
        self.epochs, self.charges, self.broken = {}, 0, False
        self.run(12)

    def run(self, ticks, **options):
        self.broken = True  # If a check fails, `teardown` must not bury it under another failure.
        for _ in range(ticks):
            self.cluster.tick(**options)
            self.check_status()
        self.broken = False

    def host(self, pick):
        alive = [host for host in self.cluster.hosts() if host.alive]
        return alive[pick % len(alive)] if alive else None

    @rule(pick=PICK, how=st.sampled_from(["kill", "freeze", "vanish", "delete"]), delay=TICKS, ticks=TICKS)
    def lose_a_host(self, pick, how, delay, ticks):
        cluster = self.cluster
        if (host := self.host(pick)) is None:
            return
        group = next(group for group in cluster.groups() if host in group.hosts)
        known = {record.uid for record in cluster.status.slices if record.fingerprint}
        owners = {uid for uid, groups in cluster.jobsets.values() if group in groups.values()} | {group.uid}
        if how == "freeze":
            host.frozen = True
        elif how == "vanish" and owners & known:
            host.dead, group.hosts[host.pod.index] = True, None
        elif how == "delete" and owners & known:
            cluster.delete(*(owners & known))
        else:
            host.dead, host.exit_shows_at = True, cluster.now + delay * TICK
        cluster.training.may_rewind = True
        self.run(ticks)

    @rule(pick=PICK, ticks=TICKS)
    def warn_a_host(self, pick, ticks):
        if host := self.host(pick):
            host.change(disruption="PreemptionByScheduler")
        self.run(ticks)

    @rule(pick=PICK, deaf=st.integers(1, 20), mute=st.integers(0, 3))
    def let_an_agent_lag(self, pick, deaf, mute):
        """It may miss whole epochs. Its reports are late too, but never by as much as the heartbeat's limit."""
        if (host := self.host(pick)) and self.cluster.now > host.mute_until:
            host.deaf_until, host.mute_until = self.cluster.now + deaf * TICK, self.cluster.now + mute * TICK

    @rule(pick=PICK, kind=st.sampled_from([*CHARGED, "nonfinite"]), ticks=TICKS)
    def report_a_fault(self, pick, kind, ticks):
        training, working = self.cluster.training, self.cluster.workload.working()
        if not working:
            return
        host = working[pick % len(working)]
        step = host.report.step + 1
        if kind == "nonfinite":
            if step <= training.nan_step or training.poisoned:
                return  # The planner would rightly take it for the same NaN again, and give up.
            training.nan_step, training.poisoned = step, True
        self.charges += kind in CHARGED
        training.may_rewind = True
        self.cluster.workload.fail(host, Fault(kind=kind, message=kind, step=step))
        self.run(ticks)

    @rule(room=st.integers(0, 8))
    def change_capacity(self, room):
        self.cluster.room = room

    @rule(bounds=BOUNDS, ticks=TICKS)
    def edit_bounds(self, bounds, ticks):
        job = self.cluster.spec
        slices = edited(job.slices, **bounds)
        if job.checkpoint or not job.on_pathways or slices.total == job.slices.total:  # Else the edit is refused.
            self.cluster.spec, self.most = edited(job, slices=slices), max(self.most, slices.total)
        self.run(ticks)

    @precondition(lambda self: self.cluster.spec.checkpoint)
    @rule(ticks=st.integers(1, 10), resume=st.booleans())
    def suspend(self, ticks, resume):
        self.cluster.spec = edited(self.cluster.spec, suspend=True)
        self.run(ticks)
        self.cluster.spec = edited(self.cluster.spec, suspend=not resume)

    @rule(after_write=st.booleans(), away=TICKS)
    def kill_operator(self, after_write, away):
        if after_write:
            self.cluster.reconcile(act=False)
            self.check_status()
        self.run(away, operator=False)
        self.cluster.restart_operator()

    @rule(ticks=st.integers(1, 16), train=st.booleans())
    def let_time_pass(self, ticks, train):
        self.run(ticks, train=train)

    @rule()
    def plan_again_on_the_same_facts(self):
        """Storing a status loses nothing that a decision needs, and planning comes to rest: it cannot spin."""
        cluster = self.cluster
        observed, status = cluster.observe(), cluster.status
        for _ in range(5):
            kept = plan(cluster.spec, observed, status, cluster.now).status
            if kept is status:
                return
            status = Status.from_json(kept.to_json())
            from_memory, from_etcd = (plan(cluster.spec, observed, each, cluster.now) for each in (kept, status))
            assert (from_memory.actions, from_memory.directives) == (from_etcd.actions, from_etcd.directives)
        pytest.fail("five plans in a row wrote the status, though nothing had changed")

    def check_status(self):
        job, status = self.cluster.spec, self.cluster.status
        members, records = status.members, {record.name: record for record in status.slices}
        assert not status.finished, status.message
        assert status.restarts <= self.charges, "only a trainer's own fault spends the budget, and only once"
        assert status.epoch >= max(self.epochs, default=0), "the epoch never goes back"
        assert self.epochs.setdefault(status.epoch, members) == members, "an epoch has one membership"
        assert len(records) == len(status.slices)
        assert all(records[name].alive for name in members)
        assert sum(not r.ended and r.state != "Draining" for r in status.slices) <= self.most, "no slice is doubled"
        assert sum(status.goodput.seconds.values()) == pytest.approx(status.goodput.until - START, abs=0.01)
        if status.updated_at == self.cluster.now and members and not isinstance(status.control.epoch, Saving):
            assert job.slices.min <= len(members) <= job.slices.max
            assert all(records[name].state == "Active" for name in members)

    def is_whole(self):
        cluster, slices = self.cluster, self.cluster.spec.slices
        return (
            (cluster.status.phase, cluster.status.active_slices) == ("Running", slices.max)
            and cluster.workload.size() == slices.max
            and all(host.alive and cluster.now > host.deaf_until for host in cluster.hosts())
            and all(host.report.epoch == cluster.status.epoch for host in cluster.hosts() if host.speaks)
            and [record.healthy for record in cluster.status.slices] == [True] * slices.total
            and sum(not group.is_head for group in cluster.groups()) == slices.total
        )

    def recover(self):
        """The longest wait is the back-off of a slice that has flapped, so time goes faster after a while."""
        for seconds in [TICK] * 40 + [10] * 120:
            commits = self.cluster.training.commits
            self.run(1, seconds=seconds)
            if self.is_whole() and self.cluster.training.commits > commits:
                return
        pytest.fail(f"the job has not recovered: {self.cluster.status.message}")

    def teardown(self):
        """Once the trouble stops, the job trains at full size with nothing leaked, and can fail and succeed."""
        if getattr(self, "broken", True):
            return
        cluster = self.cluster
        cluster.room, cluster.spec = 99, edited(cluster.spec, suspend=False)
        for host in cluster.hosts():
            host.frozen = False
            host.change(disruption=None)
        self.recover()

        restarts = cluster.status.restarts
        self.report_a_fault(0, self.last_fault, 1)
        self.recover()
        assert cluster.status.restarts == restarts + 1, "a fault with no loss to explain it is charged"

        cluster.workload.finish()
        cluster.tick()
        assert cluster.status.phase == "Succeeded"


class MultiControllerChaos(Chaos):
    runtime, workload = "MultiController", MultiController


class PathwaysChaos(Chaos):
    runtime, workload = "Pathways", PausingPathways


class OlderPathwaysChaos(Chaos):
    """A running job keeps its SDK when the operator is upgraded."""

    runtime, workload = "Pathways", Pathways


TestMultiController, TestPathways = MultiControllerChaos.TestCase, PathwaysChaos.TestCase
TestMultiController.settings = TestPathways.settings = settings(max_examples=60, stateful_step_count=30)
TestOlderPathways = OlderPathwaysChaos.TestCase
TestOlderPathways.settings = settings(max_examples=20, stateful_step_count=30)
