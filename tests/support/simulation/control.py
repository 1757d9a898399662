"""The operator's loop around the real planner and mailbox. It plans only when one of the two asks for it."""

import math

from reslice_operator.api.status import Status
from reslice_operator.control.channel.mailbox import Mailbox
from reslice_operator.plan.observed import Observed
from reslice_operator.plan.planner import plan
from tests.support.model import START
from tests.support.simulation.invariants import StatusChecks

DISMISSED = "dismissed"


class Operator:
    def __init__(self, world):
        self._world, self._clock, self._checks = world, world.clock, StatusChecks(world.history)
        self.status, self.mailbox = Status(), None
        self._plan_at, self._polls, self._summary = math.inf, {}, None
        self._away_after_write = None
        self._start()

    def _start(self):
        self._clock.note("operator", "starts")
        self.mailbox = Mailbox("", self.wake, self._clock.now)
        self.wake()

    def kill(self, away, *, after_write):
        """With `after_write`, it dies when it has next stored a decision, before it tells anyone or acts on it."""
        self._away_after_write = away if after_write else None
        if self.mailbox and not after_write:
            self._clock.note("operator", "is killed")
            polls, self._polls, self.mailbox = self._polls, {}, None
            for reply in polls:
                reply(None)
            self._clock.after(away, self._start)

    def spare(self):
        self._away_after_write = None

    def wake(self):
        self._plan_by(self._clock.now + self._clock.random.uniform(0.01, 0.15))

    def _plan_by(self, time):
        if time < self._plan_at:
            self._plan_at = time
            self._clock.after(time - self._clock.now, self._reconcile, time)

    def observe(self):
        groups, hosts = self._world.cluster.observe(self.mailbox.heard)
        return Observed("job", "uid", 1, START, groups, hosts, self.mailbox.listening_since)

    def _reconcile(self, time):
        if time != self._plan_at:
            return
        self._plan_at = math.inf
        if self.mailbox is None:
            return
        cluster, before = self._world.cluster, self.status
        made = plan(cluster.spec, self.observe(), before, self._clock.now)
        if made.status is not before:
            self.status = Status.from_json(made.status.to_json())  # As etcd would give it back.
            self._note_status()
            self._checks.check(cluster.spec, self.status)
            if self._away_after_write is not None and (made.actions or self.status.epoch != before.epoch):
                self.kill(self._away_after_write, after_write=False)
                return
        self._publish(made.directives)
        for action in made.actions:
            cluster.perform(action)
        if made.status is not before:
            self.wake()  # The watch reports the operator's own write.
        if made.wake_at is not None:
            self._plan_by(max(made.wake_at, self._clock.now + 0.001))

    def _publish(self, directives):
        cluster, revision = self._world.cluster, self.mailbox.answer("").revision
        self.mailbox.publish(directives, cluster.spec.timeouts.deadlines)
        for host in cluster.hosts() + cluster.leaving:
            host.given_up |= host.pod.uid in directives.dropped
        revised = self.mailbox.answer("").revision != revision
        for reply, uid in list(self._polls.items()):
            if revised or uid not in directives.admitted:
                self._answer(reply)

    def serve(self, uid, report, seen, reply):
        """The channel's route. `reply` gets an `Answer`, DISMISSED, or None for a refusal that is worth a retry."""
        if not self._admits(uid):
            reply(self._refusal(uid))
            return
        self.mailbox.receive(uid, report, self._clock.now)
        answer = self.mailbox.answer(uid)
        if seen == answer.revision:
            self._polls[reply] = uid
            self._clock.after(self.mailbox.deadlines.beat, self._answer, reply)
        else:
            reply(answer)

    def _answer(self, reply):
        if uid := self._polls.pop(reply, None):
            reply(self.mailbox.answer(uid) if self._admits(uid) else self._refusal(uid))

    def _admits(self, uid):
        return self.mailbox and self.mailbox.directives and uid in self.mailbox.directives.admitted

    def _refusal(self, uid):
        return (
            DISMISSED if self.mailbox and self.mailbox.directives and uid in self.mailbox.directives.dropped else None
        )

    def _note_status(self):
        status, epoch = self.status, self.status.control.epoch
        slices = " ".join(f"{record.index}:{record.state}" for record in status.slices)
        members = [record.index for record in status.slices if record.name in status.members]
        how = ", in a handover" * bool(epoch.handover) + (f", for {epoch.resize.cause}" if epoch.resize else "")
        summary = f"{status.phase}, epoch {status.epoch} {type(epoch).__name__} on {members}{how} | {slices}"
        if summary != self._summary:
            self._summary = summary
            self._clock.note("operator", summary)
