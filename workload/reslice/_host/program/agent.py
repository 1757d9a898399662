"""Obeys the directive: ends the old epoch's ranks, waits until every member has, and starts the new epoch's."""

import os
import queue
import signal
import socket
import tempfile
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from reslice._host.agent.processes import adopt_orphans, reap
from reslice._host.checks.checker import Checker
from reslice._host.checks.suite import Suite
from reslice._host.control.channel import OPERATOR_TIMEOUT, TERMINATED, Channel
from reslice._host.log import ensure_visible, log
from reslice._host.program import variables
from reslice._host.program.output import Console, RankOutput
from reslice._host.program.processes import is_running, kill_descendants
from reslice._host.program.ranks import Ranks
from reslice._host.program.settings import ProgramSettings
from reslice._host.program.stacks import stacks_of
from reslice._host.program.standby import MARKER
from reslice._host.program.starter import Standby, python_of
from reslice._host.program.steps import StepReader
from reslice._host.program.tracker import Tracker
from reslice._host.settings import Settings
from reslice._host.threads import in_background
from reslice.protocol import Address, Directive, Fault

_TICK_SECONDS = 0.1
_DEATH_SECONDS = 60.0
"""A process that hangs in a driver is slow to die, and keeps its device meanwhile."""
_OUTPUT_SECONDS = 2.0
_DEAF_SECONDS, _DEAF_STEPS = 30.0, 3
"""A program that is still taking steps this long after the save signal, and has taken so many, is not going to stop."""


class Agent:
    def __init__(self, settings: Settings, program: ProgramSettings, command: Sequence[str]) -> None:
        self._settings, self._program, self._command = settings, program, command
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        """This kind of queue is safe to use in a signal handler."""
        self._channel = Channel(settings, lambda: self._wake.put(None))
        self._progress = self._channel.progress
        self._tracker, self._console = Tracker(self._progress), Console(1)
        self._checker = Checker(Suite(settings, python_of(command), Path.cwd()), self._progress)
        self._id = uuid.uuid4().hex
        self._port = socket.socket()
        self._ranks: Ranks | None = None
        self._terminated_at: float | None = None
        self._stack_request: str | None = None

    def run(self) -> NoReturn:
        ensure_visible(self._settings.log_level, self._console)
        adopt_orphans()
        signal.signal(signal.SIGCHLD, lambda *_: self._wake.put(None))
        # Slurm signals every process. The ranks may then save and exit with 0 before the agent has asked them to.
        for number in {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.Signals[self._program.save_signal]}:
            signal.signal(number, self._terminate)
        self._standby = self._new_standby()
        self._progress.announce(address=self._reserve_port())
        self._channel.start()
        while True:
            with suppress(queue.Empty):
                self._wake.get(timeout=_TICK_SECONDS)
            self._note_exits()
            # Not beside ranks, because their end would be its end too.
            if not self._ranks and self._standby.done() and not is_running(self._standby.result().process):
                self._standby = self._new_standby()
            self._obey(self._channel.directive)

    def _terminate(self, *_: object) -> None:
        self._terminated_at = self._terminated_at or time.monotonic()
        self._wake.put(None)

    def _new_standby(self) -> Future[Standby]:
        environment = variables.host_variables(os.environ, self._program, self._settings.job_uid)
        environment[MARKER] = self._id
        varying, preload = variables.varying_names(self._program), self._program.preload
        future = in_background(lambda: Standby.prepare(self._command, environment, varying, preload=preload))
        future.add_done_callback(lambda _: self._wake.put(None))
        return future

    def _note_exits(self) -> None:
        codes = reap()
        if self._ranks:
            self._ranks.note_exits(codes)

    def _obey(self, directive: Directive | None) -> None:
        channel, report = self._channel, self._progress.current
        if directive and directive.ended:
            self._exit(0 if directive.succeeded else 1)
        if channel.dismissed:
            if not channel.job_deleted:  # Others have this host's ranks by now, so it must not save.
                self._exit(TERMINATED)
            self._terminate()
        self._progress.announce(ready=report.ready or self._standby.done(), terminating=bool(self._terminated_at))
        self._checker.follow(directive)
        if directive and directive.epoch > report.epoch:
            if not directive.graceful or report.training.fault or self._has_saved():
                self._enter(directive)
        elif self._terminated_at:
            self._leave(self._terminated_at, directive)
        elif directive and self._ranks:
            self._watch(self._ranks, directive)
        elif directive and directive.rank is not None and directive.leader and self._standby.done():
            self._start(directive, directive.rank, directive.leader)

    def _leave(self, since: float, directive: Directive | None) -> None:
        """The operator's next epoch has all ranks save at once. If this host left before they had, they would not."""
        is_alone = self._channel.dismissed or time.monotonic() - since > OPERATOR_TIMEOUT
        is_awaited = directive and directive.graceful and not self._channel.dismissed
        if (is_alone and self._has_saved()) if self._ranks else not is_awaited:
            self._exit(TERMINATED)

    def _has_saved(self) -> bool:
        """Sends the save signal once, and returns whether there is nothing more to wait for."""
        if (ranks := self._ranks) is None:
            return True
        if ranks.signalled_at is None:
            log.info("sending %s, for the program to save and exit", self._program.save_signal)
            self._tracker.begin_saving()
            ranks.ask_to_save(signal.Signals[self._program.save_signal])
            return ranks.have_ended
        stated, steps = self._program.grace_seconds, self._tracker.steps_while_saving or 0
        is_late = time.monotonic() - ranks.signalled_at > (self._channel.deadlines.save if stated is None else stated)
        is_deaf = steps >= _DEAF_STEPS and (self._tracker.stepped_at or 0) - ranks.signalled_at > _DEAF_SECONDS
        if not ranks.have_ended and (is_late or (is_deaf and stated is None)):
            log.warning("the program has not exited after %s, so it is killed", self._program.save_signal)
            return True
        return ranks.have_ended

    def _enter(self, directive: Directive) -> None:
        if self._ranks and not self._end_ranks():
            log.error("giving up this host: a process is still there %g s after SIGKILL", _DEATH_SECONDS)
            self._exit(TERMINATED)
        # The address changes before the epoch does, so the operator never gives out the last epoch's port.
        self._progress.announce(address=self._reserve_port(), finished=False)
        self._tracker.leave(directive.epoch, abrupt=not directive.graceful)

    def _end_ranks(self) -> bool:
        ranks, self._ranks, deadline = self._ranks, None, time.monotonic() + _DEATH_SECONDS
        while kill_descendants(self._standby.result().process.pid):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.005)
            reap()
        if ranks:
            ranks.wait_for_output(_OUTPUT_SECONDS)
        return True

    def _reserve_port(self) -> Address:
        """It stays bound until the ranks start, so that nothing else takes it meanwhile."""
        host = self._settings.pod_ip
        self._port.close()
        self._port = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._port.bind(("", 0))
        return Address(host=host, port=self._port.getsockname()[1])

    def _start(self, directive: Directive, host: int, leader: Address) -> None:
        slices, program = len(directive.slices), self._program
        hosts = slices * directive.hosts_per_slice
        place = variables.Place(host, hosts, slices, leader.host, leader.port, directive.history.restarts)
        shared = variables.tpu_variables(place) if self._settings.accelerator_kind == "tpu" else {}
        log.info("epoch %d: starting the program as host %d of %d", directive.epoch, host, hosts)
        self._port.close()
        self._tracker.start(directive.history.reached)
        self._ranks = Ranks()
        try:
            for local in range(program.processes):
                error_file = _scratch_directory(self._settings) / f"error-{self._id}-{local}.json"
                own = shared | variables.rank_variables(place, local, program, str(error_file))
                self._ranks.start(self._standby.result(), self._command, own, error_file, self._follow)
        except OSError as error:
            self._progress.announce_training(fault=Fault(kind="crash", message=f"a rank cannot be started: {error}"))

    def _follow(self, rank: int, pipe: int) -> RankOutput:
        reader = StepReader(self._program.step_pattern)
        return RankOutput(rank, pipe, self._program.logs, self._console, reader, self._tracker.see)

    def _watch(self, ranks: Ranks, directive: Directive) -> None:
        """After a failure the other ranks live on until the next epoch, since one of them may yet tell its cause."""
        fault = ranks.fault or self._progress.current.training.fault
        self._progress.announce_training(fault=fault)
        self._progress.announce(finished=ranks.have_ended and not fault and ranks.signalled_at is None)
        self._tracker.check(directive.deadlines)
        ranks.hold(directive.checks.delay > 0)
        if (request := directive.checks.stack_request) and request != self._stack_request:
            self._stack_request = request
            in_background(lambda: self._progress.announce(stacks=stacks_of(ranks.trainers(), request)))

    def _exit(self, code: int) -> NoReturn:
        if self._ranks:
            self._end_ranks()
        kill_descendants(None)
        self._console.wait(_OUTPUT_SECONDS)
        os._exit(code)


def _scratch_directory(settings: Settings) -> Path:
    """A launched host has a directory of its own. A container may have a read-only root, but has /dev/shm even then."""
    writable = (path for path in (settings.token_path.parent, Path("/dev/shm")) if os.access(path, os.W_OK))
    return next(writable, None) or Path(tempfile.gettempdir())
