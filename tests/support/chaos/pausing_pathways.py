"""Today's Pathways head, which numbers slices in its own way and pauses for a drain. It uses the SDK's selection."""

from reslice._control.channel import OPERATOR_PATIENCE
from reslice._runtimes.pathways.selection import rank, select, select_for_copy
from tests.support.chaos.pathways import Pathways


class PausingPathways(Pathways):
    def _start(self, head):
        super()._start(head)
        self.epoch, self.holders, self.paused_at, self.silent_at = 0, set(), None, {}
        if head:
            head.say(expendable=0, confirms_finish=True)

    def _probe(self):
        """No slice has the number of its Job."""
        jobs = self.cluster.workers()
        workers = {(index + 1) % len(jobs): hosts for index, hosts in jobs.items()}
        answering = {i: hosts for i, hosts in workers.items() if all(host and host.alive for host in hosts)}
        silent = workers.keys() - answering.keys()
        self.holders -= silent
        self.silent_at |= dict.fromkeys(silent, self.cluster.now)
        self.head.say(unresponsive=tuple(sorted(silent)), mesh_broken=not silent.isdisjoint(self.mesh))
        return answering

    def _ranked(self, answering):
        return rank(self.head.directive, set(answering), self.holders, self.silent_at)

    def _wants_stop(self, answering):
        head, directive = self.head, self.head.directive
        if directive.save or head.entered.save:
            return True
        if directive.epoch > self.epoch:
            if directive.draining or set(select(directive, self._ranked(answering))) != set(self.mesh):
                return True
            self.epoch = directive.epoch
            head.say(epoch=directive.epoch, ahead=False)
        return False

    def _pause(self):
        super()._pause()
        self.paused_at = self.head.report.step

    def _admit(self, answering):
        head, directive = self.head, self.head.directive
        alone = self.lost_at is not None and self.cluster.now - self.lost_at > OPERATOR_PATIENCE
        if directive.epoch <= self.epoch and not alone:
            return
        self.mesh, ranked = {}, self._ranked(answering)
        head.leave(directive.epoch)
        head.say(mesh_broken=False)
        if directive.draining and not directive.save:
            saved = self.paused_at in (directive.checkpoint_step, head.report.save.step if head.report.save else 0)
            expendable = len(self.cluster.workers()) if saved or not self.holders else len(self.holders) - 1
            head.say(expendable=expendable)
            if expendable < directive.draining and (mesh := select_for_copy(directive, ranked)):
                self._enter(mesh, answering)
                head.entered = directive.model_copy(update={"save": True})
                head.say(ahead=False)
        elif mesh := select(directive, ranked):
            self._enter(mesh, answering)
            head.say(ahead=directive.epoch == self.epoch)
            self.epoch = directive.epoch

    def _enter(self, mesh, answering):
        super()._enter(mesh, answering)
        self.holders, self.paused_at = set(mesh), None
        self.head.say(expendable=0)
