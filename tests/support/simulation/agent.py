"""Drives the real state machine of one agent, and performs its effects on the models, as `AgentLoop` does on a host."""

import math
import signal
from collections import deque
from contextlib import suppress

from reslice._host import assignment
from reslice._host.agent.machine import effects, inputs, transitions
from reslice._host.agent.machine.state import Agent
from reslice._host.checks.checker import Checker
from reslice._host.control.events import Event
from reslice._host.peers.connection import PeerError
from reslice._host.peers.rendezvous import Rendezvous
from reslice.protocol import Address
from tests.support.simulation.checks import Suite
from tests.support.simulation.host import Thread
from tests.support.simulation.invariants import Invariant, require
from tests.support.simulation.link import Link
from tests.support.simulation.peers import Leader
from tests.support.simulation.trainer import Trainer

_TICK_SECONDS = 0.5
_KILL_SECONDS = 0.03


class AgentDriver:
    def __init__(self, world, host):
        self._world, self._clock, self._host = world, world.clock, host
        self.state, self.rendezvous, self.children = Agent(), Rendezvous(), {}
        self.address = Address(host=host.pod.uid, port=1)
        self.failing_starts = 0
        """JAX will fail to start on this host so many times."""
        self._inputs, self._busy = deque(), False
        host.link = Link(world, host, self._read_link)
        host.link.progress.announce(address=self.address)
        self._suite = Suite(world, host)
        self._checker = Checker(self._suite, host.link.progress, lambda: self._clock.now)
        self._tick()

    def on_sigterm(self):
        self.put(inputs.Signalled(signal.SIGTERM))

    def on_death(self):
        self.rendezvous.advance(math.inf)  # Whoever waits on this host finds the connection closed.
        for child in self.children.values():
            child.exit(-signal.SIGKILL)

    def _tick(self):
        self.put(inputs.Tick())
        self._host.after(_TICK_SECONDS, self._tick)

    def _read_link(self):
        link = self._host.link
        self.put(inputs.Dismissed() if link.dismissed else inputs.DirectiveReceived(link.directive))

    def put(self, happened):
        self._inputs.append(happened)
        if not self._busy:
            self._busy = True
            Thread(self._host, self._loop())

    def _loop(self):
        while self._inputs:
            self.state, todo = transitions.transition(self.state, self._inputs.popleft(), self._clock.now)
            self._checker.follow(self.state.directive)
            is_shared = self._suite.holds_devices and self.state.trainer
            require(not is_shared, Invariant.FREE_DEVICES, f"both have those of {self._host}")
            for effect in todo:
                if isinstance(effect, Event):
                    self._host.link.progress.apply(effect)
                elif isinstance(effect, effects.LeaderEffect):
                    self._ask_leader(effect)
                elif isinstance(effect, effects.ChildEffect):
                    yield from self._perform_on_child(effect)
                else:
                    yield from self._perform_on_host(effect)
        self._busy = False

    def _perform_on_child(self, effect):
        match effect:
            case effects.StartStandby(number):
                self.children[number] = Trainer(self._world, self._host, number)
            case effects.Assign(number, directive, attempt):
                self.children[number].assign(directive, attempt)
            case (
                effects.Send(order=assignment.Order(stack_request=str()))
                | effects.SignalChild(number=assignment.DUMP_SIGNAL)
            ):
                pass  # A modelled trainer has no stack, so its agent answers for it.
            case effects.EndChild(number, grace):
                if (child := self.children.get(number)) and child.alive:
                    yield _KILL_SECONDS  # Until then it may still commit a step.
                    child.exit(-signal.SIGTERM if grace else -signal.SIGKILL)
                self.children.pop(number, None)
            case _:
                raise NotImplementedError(effect)

    def _perform_on_host(self, effect):
        progress = self._host.link.progress
        match effect:
            case effects.EnterEpoch(epoch, abrupt):
                progress.leave(epoch, abrupt=abrupt)
                self.rendezvous.advance(epoch)
            case effects.CheckDeadline(deadlines, handover):
                progress.check_deadline(deadlines, handover=handover)
                if fault := progress.current.training.fault:
                    self._clock.note(self._host, f"reports a hang: {fault.message}")
                    self.put(inputs.DeadlineMissed(progress.current.epoch))
            case effects.ClearSnapshots():
                if self._host.snapshots:
                    self._clock.note(self._host, "clears its snapshots")
                self._host.snapshots = []
            case effects.Sleep(seconds):
                yield seconds
            case effects.Log(_, message):
                self._clock.note(self._host, message)
            case effects.Exit(code):
                self._clock.note(self._host, f"exits with code {code}")
                self._world.cluster.end(self._host, code)
            case _:  # The modelled trainers load no executables, so there are none to reject.
                raise NotImplementedError(effect)

    def _ask_leader(self, effect):
        match effect:
            case effects.AskIfUnderWay(directive):
                Thread(self._host, self._ask_if_under_way(directive))
            case effects.RaiseFlags(directive, flags):
                Thread(self._host, self._raise_flags(directive, flags))
            case effects.ProposeStartFailure(directive, attempt, failures):
                Thread(self._host, self._propose_start_failure(directive, attempt, failures))
            case effects.WatchStart(directive, attempt):
                Thread(self._host, self._watch_start(directive, attempt))
            case _:
                raise NotImplementedError(effect)

    def _leader(self, directive):
        return Leader(self._world.workload, directive, directive.deadlines.heartbeat)

    def _ask_if_under_way(self, directive):
        try:
            under_way = yield from self._leader(directive).propose("under way", False)
        except PeerError:
            under_way = False
        self.put(inputs.UnderWayAnswered(directive.epoch, under_way))

    def _raise_flags(self, directive, flags):
        while self.state.epoch == directive.epoch:
            with suppress(PeerError):
                for flag in flags:
                    yield from Leader(self._world.workload, directive).propose(flag, True)
                return
            yield 1.0

    def _propose_start_failure(self, directive, attempt, failures):
        try:
            first = yield from self._leader(directive).propose(f"failure {attempt}", (directive.rank, failures))
            self.put(inputs.StartFailureAnswered(directive.epoch, attempt, first))
        except PeerError:
            self.put(inputs.StartFailureAnswered(directive.epoch, attempt, None))

    def _watch_start(self, directive, attempt):
        yield 1.0
        while self.state.is_joining(directive.epoch, attempt):
            with suppress(PeerError):
                if first := (yield from self._leader(directive).proposal(f"failure {attempt}")):
                    self.put(inputs.StartFailureAnswered(directive.epoch, attempt, first))
                    return
            yield 1.0
