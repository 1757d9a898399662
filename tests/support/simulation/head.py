"""A model of today's Pathways head, which numbers slices in its own way and pauses for a drain.

Its choice of slices and its reports are the SDK's own code. The real `Head` waits on threads and on JAX, so when it
stops, waits and goes on is modelled here, after `Head.wants_stop` and `Head.admit`.
"""

from reslice._control.updates import update_directive
from reslice._runtimes.pathways.selection import rank, select, select_for_copy
from tests.support.simulation.older_head import OlderHead


class Head(OlderHead):
    def _introduce(self):
        self._epoch, self._holders, self._paused_at, self._silent_at = 0, set(), None, {}
        self._progress.announce(expendable=0)

    def _slices(self):
        """No slice has the number of its Job."""
        jobs = super()._slices()
        return {(index + 1) % len(jobs): hosts for index, hosts in jobs.items()}

    def _probe(self):
        answering = super()._probe()
        silent = set(self._report.unresponsive)
        self._holders -= silent
        self._silent_at |= dict.fromkeys(silent, self._clock.now)
        self._progress.announce(mesh_broken=not silent.isdisjoint(self.mesh))
        return answering

    def _ranked(self, answering):
        return rank(self._link.directive, set(answering), self._holders, self._silent_at)

    def _wants_stop(self, answering):
        directive = self._link.directive
        if directive.save or self._entered.save:
            return True
        if directive.epoch > self._epoch:
            if directive.draining or set(select(directive, self._ranked(answering))) != set(self.mesh):
                return True
            self._epoch = directive.epoch
            self._adopt(directive)
        return False

    def _pause(self):
        super()._pause()
        self._paused_at = self._step

    def _admit(self, answering):
        directive = self._link.directive
        if directive.epoch <= self._epoch and not self._is_alone:
            return
        self.mesh, ranked = {}, self._ranked(answering)
        if directive.epoch > self._report.epoch or self._report.phase != "idle":
            self._leave()
        if directive.draining and not directive.save:
            if mesh := self._prepare_for_drain(directive, ranked):
                self._enter(update_directive(directive, save=True), mesh, answering)
        elif mesh := select(directive, ranked):
            self._progress.announce(ahead=directive.epoch == self._epoch)
            self._epoch = directive.epoch
            self._enter(directive, mesh, answering)

    def _prepare_for_drain(self, directive, ranked):
        save = self._report.save
        saved = self._paused_at in (directive.checkpoint_step, save.step if save else 0)
        expendable = len(self._slices()) if saved or not self._holders else len(self._holders) - 1
        self._progress.announce(expendable=expendable)
        return () if expendable >= directive.draining else select_for_copy(directive, ranked)

    def _enter(self, directive, mesh, answering):
        self._progress.announce(expendable=0)
        super()._enter(directive, mesh, answering)
        self._holders, self._paused_at = set(mesh), None
