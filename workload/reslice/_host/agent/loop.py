"""Feeds the state machine with inputs, and performs its effects. It decides nothing.

The agent never starts a JAX backend, so nothing that kills a trainer can kill it.
"""

import os
import queue
import resource
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, assert_never

from reslice._host.agent.child import Child
from reslice._host.agent.leader_requests import ask_leader
from reslice._host.agent.machine import effects, inputs
from reslice._host.agent.machine.state import Agent
from reslice._host.agent.machine.transitions import transition
from reslice._host.agent.processes import adopt_orphans, reap
from reslice._host.assignment import Assignment
from reslice._host.checks.checker import Checker
from reslice._host.checks.suite import Suite
from reslice._host.command import own_command
from reslice._host.control.channel import Channel
from reslice._host.control.events import Event
from reslice._host.dead_threads import report_dead_threads
from reslice._host.log import log
from reslice._host.peers.server import PeerServer
from reslice._host.peers.slots import RESCUE_SLOTS, SnapshotSlot
from reslice._host.settings import Settings

_TICK_SECONDS = 0.1
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


class AgentLoop:
    def __init__(self, settings: Settings, command: list[str], directory: Path) -> None:
        report_dead_threads(_give_up)
        adopt_orphans()
        self._command, self._directory = command, directory
        self._inputs: queue.SimpleQueue[inputs.Input | None] = queue.SimpleQueue()
        """None means that the channel has changed. This kind of queue is safe to use in a signal handler."""
        self._channel = Channel(settings, lambda: self._inputs.put(None))
        # Each copy may have a base, which holds its frozen leaves. A slot that is not in use has no memory.
        slots = 2 * settings.snapshot_copies * (1 + settings.snapshot_redundancy) + RESCUE_SLOTS
        self._slots = [SnapshotSlot() for _ in range(slots)]
        self._server = PeerServer(settings.pod_ip, self._slots, lambda: self._channel.secret, settings.socket_directory)
        self._checker = Checker(Suite(settings, sys.executable, directory), self._channel.progress)
        self._agent = Agent()
        self._children: dict[int, Child] = {}
        self._tick_at = 0.0

    def wait_for_first_standby(self) -> None:
        """A script that ends before it calls `main` ends this host in the same way, as if it had been run directly."""
        self._start_standby(1)
        first = self._inputs.get()
        if isinstance(first, inputs.ChildExited):
            sys.exit(first.code if first.code >= 0 else 128 - first.code)
        self._inputs.put(inputs.Tick())  # So that the state machine asks for its first standby before it hears of it.
        self._inputs.put(first)

    def _start_standby(self, child: int) -> None:
        if child not in self._children:
            slots = [slot.descriptor for slot in self._slots]
            self._children[child] = Child(child, self._command, self._directory, slots, self._inputs.put)

    def run(self) -> NoReturn:
        _raise_file_limit()
        for number in _SIGNALS:
            signal.signal(number, lambda received, _: self._inputs.put(inputs.Signalled(received)))
        self._channel.progress.announce(address=self._server.address)
        self._channel.start()
        while True:
            for happened in self._next_inputs():
                self._agent, todo = transition(self._agent, happened, time.monotonic())
                self._checker.follow(self._agent.directive)  # First, as a trainer may be about to take the devices.
                for effect in todo:
                    self._perform(effect)

    def _next_inputs(self) -> list[inputs.Input]:
        """A tick comes after the inputs that are waiting, so that no deadline is judged on an outdated report."""
        found: list[inputs.Input] = []
        with suppress(queue.Empty):
            happened = self._inputs.get(timeout=max(0, self._tick_at - time.monotonic()))
            found += [happened] if happened else self._read_channel()
        now = time.monotonic()
        if now >= self._tick_at and (self._inputs.empty() or now >= self._tick_at + _TICK_SECONDS):
            self._tick_at = now + _TICK_SECONDS
            reap([child.pid for child in self._children.values()])
            found.append(inputs.Tick())
        return found

    def _read_channel(self) -> list[inputs.Input]:
        """Takes only the latest directive. Entering an epoch that is already over would use up the standby."""
        directive = self._channel.directive
        found: list[inputs.Input] = [inputs.DirectiveReceived(directive)] if directive else []
        return [*found, inputs.Dismissed(self._channel.saves_before_exit)] if self._channel.dismissed else found

    def _perform(self, effect: effects.Effect) -> None:
        progress = self._channel.progress
        match effect:
            case Event():
                progress.apply(effect)
            case effects.AskIfUnderWay() | effects.RaiseFlags() | effects.WatchStart() | effects.ProposeStartFailure():
                ask_leader(effect, lambda: self._agent, self._inputs.put)
            case effects.Send(child) | effects.SignalChild(child) | effects.EndChild(child) if (
                child not in self._children
            ):
                pass  # It has been ended, and its exit is still among the inputs.
            case effects.StartStandby(child):
                self._start_standby(child)
            case effects.Assign(child, directive, attempt):
                rescue, agent = progress.rescue, self._server.address
                step = rescue.step if rescue else None
                self._children[child].send(
                    Assignment(directive=directive, agent=agent, attempt=attempt, rescued_step=step)
                )
            case effects.Send(child, order):
                self._children[child].send(order)
            case effects.SignalChild(child, number):
                self._children[child].send_signal(number)
            case effects.EndChild(child, grace):
                self._children.pop(child).end(grace)
            case effects.EnterEpoch(epoch, abrupt):
                progress.leave(epoch, abrupt=abrupt)
                self._server.rendezvous.advance(epoch)
            case effects.CheckDeadline(deadlines, handover):
                progress.check_deadline(deadlines, handover=handover)
                if progress.current.training.fault:
                    self._inputs.put(inputs.DeadlineMissed(progress.current.epoch))
            case effects.RejectExecutables(keys):
                self._server.executables.reject(keys)
            case effects.ClearSnapshots():
                for slot in self._slots:
                    slot.clear()
            case effects.Sleep(seconds):
                time.sleep(seconds)
            case effects.Log(level, message):
                log.log(level, "%s", message)
            case effects.Exit(code):
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(code)  # What follows `main()` in the script is for the trainer to run, so never return to it.
            case _:
                assert_never(effect)


def _give_up(message: str) -> NoReturn:
    """A new trainer would have the same agent, so the pod ends, and the operator reports its last output."""
    log.error("giving up this host, because %s", message.partition("\n")[0])
    os._exit(1)


def _raise_file_limit() -> None:
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # Every host connects to the leader, and a container's limit may be 1,024 files.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))


def serve(settings: Settings) -> NoReturn:
    AgentLoop(settings, *own_command()).run()
