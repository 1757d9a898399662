"""MultiController's agents and trainers. An epoch trains only while every one of its ranks is there."""

from collections import defaultdict

from reslice.protocol import Fault, Resumed
from tests.support.chaos.training import SNAPSHOT_EVERY


class MultiController:
    def __init__(self, cluster):
        self.cluster, self.training = cluster, cluster.training
        self.ranks = defaultdict(dict)
        self.fetching, self.restored = set(), {}

    def working(self):
        """The hosts whose trainers have committed a step in their epoch, and are still at it."""
        return [host for host in self.cluster.hosts() if host.alive and host.at_work and host.report.resumed]

    def size(self):
        return len(self.working()) / self.cluster.spec.shape.hosts

    def fail(self, host, fault):
        peers = [other for other in self.working() if other.entered.epoch == host.entered.epoch]
        for each in peers if fault.kind == "nonfinite" else [host]:
            each.say(fault=fault)

    def finish(self):
        for host in self.working():
            host.say(phase="idle", finished=host.entered.rank == 0)
            host.entered = None

    def tick(self, train):
        agents = [host for host in self.cluster.hosts() if host.alive and host.directive]
        for host in agents:
            self._follow(host)
        for epoch in sorted({host.entered.epoch for host in agents if host.at_work}):
            self._run(epoch, train)

    def _follow(self, host):
        directive = host.directive
        must_drain = directive.graceful and host.at_work and host.entered.epoch in self.restored
        if directive.epoch > host.report.epoch and not must_drain:
            host.leave(directive.epoch)
            if directive.rank is not None:
                ranks = self.ranks[directive.epoch]
                assert ranks.setdefault(directive.rank, host) is host, "two hosts have one rank"
                host.entered = directive
                host.say(phase="join")
        if host.entered is None and not directive.holds_state:
            host.snapshot = None

    def _run(self, epoch, train):
        ranks = self.ranks[epoch]
        hosts = list(ranks.values())
        present = [host for host in hosts if not host.dead and host.at_work and host.entered.epoch == epoch]
        if epoch in self.restored and len(present) < len(hosts):
            for host in (host for host in present if host.alive):
                host.say(fault=Fault(kind="link", message="a peer has gone"))
            return
        directive = present[0].entered
        size = len(directive.slices) * directive.hosts_per_slice
        if sum(host.alive for host in present) < size:
            return
        assert sorted(ranks) == list(range(size)), "the ranks have a gap"
        if epoch not in self.restored:
            self._restore(ranks[0].entered, hosts)
        elif any(host.directive.save or host.directive.epoch > epoch for host in hosts):
            self._pause(epoch, hosts)
        elif train:
            self._step(epoch, hosts)

    def _restore(self, directive, hosts):
        donors = [host for host in self.cluster.hosts() if host.alive and host.report.address in directive.donors]
        if any(donor.report.epoch < directive.epoch for donor in donors):
            return  # They may have steps yet to snapshot.
        if directive.epoch not in self.fetching:  # It takes time, in which the donors must stay.
            self.fetching.add(directive.epoch)
            return
        step, source = self.training.restore([host.snapshot for host in hosts + donors], directive)
        self.restored[directive.epoch] = Resumed(step=step, source=source)
        for host in hosts:
            host.snapshot = step
            host.say(phase="step", step=step)

    def _pause(self, epoch, hosts):
        step = hosts[0].report.step
        save = self.training.save(step, epoch) if any(host.directive.save for host in hosts) else None
        for host in hosts:
            host.snapshot = step
            host.say(phase="paused", save=save or host.report.save)

    def _step(self, epoch, hosts):
        before = hosts[0].report.step
        if fault := self.training.nan_after(before):
            for host in hosts:
                host.say(fault=fault)
            return
        self.training.commit(before + 1, self.cluster.hosts())
        for host in hosts:
            if (before + 1) % SNAPSHOT_EVERY == 0:
                host.snapshot = before + 1
            host.say(step=before + 1, resumed=self.restored[epoch])
