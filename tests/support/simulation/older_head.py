"""A model of the Pathways head of an older SDK, which a running job keeps when the operator is upgraded.

It sees which slices answer, and takes their numbers for those of the Jobs. Its reports come from the real `Progress`.
A probe, a restore and a checkpoint take no time, and one host stands for the snapshot of its whole slice.
"""

from reslice._control import events
from reslice._control.channel import OPERATOR_TIMEOUT, TERMINATED
from reslice.protocol import Transfer
from tests.support.simulation.history import SNAPSHOT_EVERY
from tests.support.simulation.link import Link

_TICK_SECONDS = 0.25


class OlderHead:
    def __init__(self, world, host):
        self._world, self._clock, self.host = world, world.clock, host
        self._link = host.link = Link(world, host, lambda: None)
        self._progress = self._link.progress
        self.mesh, self.hung = {}, False
        self._entered = None
        """The directive that the loop runs under, while it runs."""
        self._step, self._lost_at = 0, None
        self._stand_ins = set()
        """The slices that it chose by itself after another had failed. It can neither name them to the operator nor
        pause for a drain, so a warning on one of them may cost steps. Today's head has no such excuse."""
        self._introduce()
        host.after(0, self._tick)

    def _introduce(self):
        self._progress.current = self._report.model_copy(update={"confirms_finish": False})

    def on_death(self):
        self._entered = None

    @property
    def alive(self):
        return not self.host.dead

    @property
    def _report(self):
        return self._progress.current

    @property
    def is_training(self):
        return self._entered is not None and self._report.resumed is not None and not self.hung

    def _tick(self):
        self.host.after(_TICK_SECONDS, self._tick)
        answering, directive = self._probe(), self._link.directive
        self._progress.announce(ready=True)
        if any(host.dead for index in self._stand_ins for host in self.mesh[index]):
            self._world.history.excuse(self.host)
        if self._link.dismissed:
            self._world.cluster.end(self.host, TERMINATED)
        elif directive is None or self._report.finished:
            return
        elif self.hung:
            self._progress.check_deadline(directive.deadlines, handover=False)
        elif self._entered is None:
            self._admit(answering)
        elif lost := {index for index, hosts in self.mesh.items() if answering.get(index) != hosts}:
            self._clock.note(self.host, "loses a slice of its mesh")
            if any(self._was_already_lost(index) for index in lost):
                self._world.history.excuse(self.host)
            self._entered, self._lost_at = None, self._clock.now
        elif self._wants_stop(answering):
            self._pause()
        elif self._clock.now >= self._world.history.stalled_until:
            self._take_step()

    def _was_already_lost(self, index):
        """While the operator is away, the head may go back to a slice whose lost pod has been replaced.

        The operator deletes that slice when it returns. The steps that this costs are due to the lost pod.
        """
        return any(host.is_replacement for host in self.mesh[index])

    def _slices(self):
        return dict(enumerate(self._world.cluster.slices()))

    def _answering(self):
        return {index: hosts for index, hosts in self._slices().items() if all(host.alive for host in hosts)}

    def _probe(self):
        answering = self._answering()
        self._progress.announce(unresponsive=tuple(sorted(self._slices().keys() - answering.keys())))
        return answering

    def _select(self, answering):
        directive = self._link.directive
        ranked = sorted(answering, key=lambda index: (index not in directive.slices, index not in self.mesh, index))
        count = min(len(directive.slices), len(ranked))
        return ranked[: count if directive.save else max((n for n in directive.sizes if n <= count), default=0)]

    @property
    def _is_alone(self):
        return self._lost_at is not None and self._clock.now - self._lost_at > OPERATOR_TIMEOUT

    def _leave(self):
        directive = self._link.directive
        self._progress.leave(directive.epoch, abrupt=self._lost_at is not None or not directive.graceful)

    def _admit(self, answering):
        directive = self._link.directive
        if directive.epoch > self._report.epoch:
            self._leave()
            self._progress.begin(first_start=not directive.reached)
        is_invited = self._report.phase == "join"
        if (is_invited or self._is_alone) and (mesh := self._select(answering)):
            self._leave()
            self._enter(directive, mesh, answering)
            self._progress.announce(ahead=not is_invited)
            self._stand_ins = set(mesh) - set(directive.slices if is_invited else ())

    def _enter(self, directive, mesh, answering):
        world, ceiling = self._world, directive.ceiling
        held = [step for hosts in answering.values() for step in hosts[0].snapshots]
        snapshot = max((step for step in held if ceiling is None or step <= ceiling), default=None)
        copies = [(snapshot, "snapshot"), (world.checkpoints.newest(ceiling), "checkpoint")]
        self._step, source = max((copy for copy in copies if copy[0] is not None), default=(0, None))
        self._entered, self._lost_at, self.mesh = directive, None, {index: answering[index] for index in mesh}
        self._clock.note(
            self.host, f"resumes epoch {directive.epoch} at step {self._step} on {[*map(str, self._first_hosts)]}"
        )

        run = next(world.workload.runs)
        for host in [self.host, *(host for hosts in self.mesh.values() for host in hosts)]:
            host.last_run = run
        if world.cluster.spec.checkpoint:
            world.checkpoints.claim(run, self)
            world.checkpoints.take_over(run, self._step, ceiling)
        self._progress.apply(events.Entered(phase="start"))
        self._progress.apply(events.Restored(step=self._step, source=source))
        self._progress.apply(events.Entered(phase="step"))
        for hosts in self._slices().values():  # The snapshot moves to the new mesh.
            hosts[0].snapshots = []
        self._snapshot()

    @property
    def _first_hosts(self):
        return [hosts[0] for hosts in self.mesh.values()]

    def _wants_stop(self, answering):
        directive = self._link.directive
        if directive.save:
            return True
        if directive.epoch > self._report.epoch:
            if set(self._select(answering)) != set(self.mesh):
                return True
            self._adopt(directive)
            self._stand_ins = set(self.mesh) - set(directive.slices)
        return False

    def _adopt(self, directive):
        self._progress.adopt(directive.epoch, resized=self._report.ahead, resizing_since=directive.resizing_since)

    def _snapshot(self):
        for host in self._first_hosts:
            host.snapshots = [*host.snapshots[-1:], self._step]

    def _checkpoint(self):
        if self._world.cluster.spec.checkpoint and self._world.checkpoints.commit(self.host.last_run, self._step):
            save = Transfer(kind="save", step=self._step, gigabytes=1, seconds=1, epoch=self._report.epoch)
            self._progress.apply(events.Transferred(transfer=save))

    def _pause(self):
        self._clock.note(self.host, f"pauses at step {self._step}")
        self._snapshot()
        if self._link.directive.save or self._entered.save:
            self._checkpoint()
        self._entered = None
        self._progress.apply(events.Entered(phase="paused"))

    def _take_step(self):
        history, run = self._world.history, self.host.last_run
        if fault := history.nan_at(self._step + 1, run):
            self._clock.note(self.host, f"has a NaN at step {self._step + 1}")
            self._entered = None
            self._progress.apply(events.Faulted(fault=fault))
            return
        self._step += 1
        history.commit(self._step, run, self._entered)
        self._progress.apply(events.Committed(step=self._step, loss=1.0, replayed=self._step <= self._entered.reached))
        if self._step % SNAPSHOT_EVERY == 0:
            self._snapshot()
        if history.script_ends:
            self._finish()

    def _finish(self):
        self._checkpoint()
        self._entered = None
        self._progress.apply(events.Entered(phase="returned"))
        self._progress.announce(finished=self._report.confirms_finish)
        self.host.after(0.5, self._world.cluster.end, self.host, 0)  # The SDK waits until the operator has heard.
