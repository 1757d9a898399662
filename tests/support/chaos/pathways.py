"""The Pathways head of an older SDK. It sees which slices answer, and takes their numbers for those of the Jobs."""

from reslice._control.channel import OPERATOR_PATIENCE
from reslice.protocol import Resumed
from reslice_operator.backends.kubernetes.views import Termination
from tests.support.chaos.training import SNAPSHOT_EVERY


class Pathways:
    def __init__(self, cluster):
        self.cluster, self.training = cluster, cluster.training
        self._start(None)

    def _start(self, head):
        self.head, self.mesh, self.lost_at, self.restored = head, {}, None, None

    def working(self):
        head = self.head
        return [head] if head and head.alive and head.at_work and head.report.resumed else []

    def size(self):
        return len(self.mesh) * len(self.working())

    def fail(self, head, fault):
        if fault.kind in ("crash", "link"):  # No agent outlives the head to report these.
            head.dead = True
            head.change(exit=Termination(1), running=False)
        else:
            head.say(fault=fault)

    def finish(self):
        self.head.say(phase="returned", finished=True)
        self.head.entered = None
        self.cluster.exchange()
        self.head.change(exit=Termination(0), running=False)

    def tick(self, train):
        head = next((host for host in self.cluster.hosts() if host.speaks), None)
        if head is not self.head:
            self._start(head)
        if head is None or not head.alive:
            return
        answering = self._probe()
        if head.directive is None or (head.report.fault and head.report.fault.kind == "hang"):
            return
        if not head.at_work:
            self._admit(answering)
        elif any(answering.get(index) is not hosts for index, hosts in self.mesh.items()):
            head.entered, self.lost_at = None, self.cluster.now
        elif self._wants_stop(answering):
            self._pause()
        elif train:
            self._step()

    def _probe(self):
        workers = self.cluster.workers()
        answering = {i: hosts for i, hosts in workers.items() if all(host and host.alive for host in hosts)}
        self.head.say(unresponsive=tuple(sorted(workers.keys() - answering.keys())))
        return answering

    def _pause(self):
        head = self.head
        self._snapshot(head.report.step)
        ordered = head.directive.save or head.entered.save
        save = self.training.save(head.report.step, head.report.epoch) if ordered else None
        head.say(phase="paused", save=save or head.report.save)

    def _select(self, answering):
        directive = self.head.directive
        ranked = sorted(answering, key=lambda index: (index not in directive.slices, index not in self.mesh, index))
        count = min(len(directive.slices), len(ranked))
        return ranked[: count if directive.save else max((n for n in directive.sizes if n <= count), default=0)]

    def _admit(self, answering):
        head, directive = self.head, self.head.directive
        if directive.epoch > head.report.epoch:
            head.leave(directive.epoch)
            head.say(phase="join")
        alone = self.lost_at is not None and self.cluster.now - self.lost_at > OPERATOR_PATIENCE
        if (head.report.phase == "join" or alone) and (mesh := self._select(answering)):
            self._enter(mesh, answering)

    def _enter(self, mesh, answering):
        head = self.head
        step, source = self.training.restore([hosts[0].snapshot for hosts in answering.values()], head.directive)
        head.say(ahead=head.report.phase != "join", phase="step", step=step, resumed=None, fault=None)
        head.entered, self.restored, self.lost_at = head.directive, Resumed(step=step, source=source), None
        self.mesh = {index: answering[index] for index in mesh}
        self._snapshot(step)

    def _wants_stop(self, answering):
        head, directive = self.head, self.head.directive
        if directive.save:
            return True
        if directive.epoch > head.report.epoch:
            if set(self._select(answering)) != set(self.mesh):
                return True
            head.say(epoch=directive.epoch, ahead=False)
        return False

    def _snapshot(self, step):
        for hosts in self.mesh.values():
            hosts[0].snapshot = step

    def _step(self):
        head, before = self.head, self.head.report.step
        if fault := self.training.nan_after(before):
            head.say(fault=fault)
            return
        self.training.commit(before + 1, self.cluster.hosts())
        if (before + 1) % SNAPSHOT_EVERY == 0:
            self._snapshot(before + 1)
        head.say(step=before + 1, resumed=self.restored)
