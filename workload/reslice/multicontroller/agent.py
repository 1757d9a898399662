"""The pod's first process. It never starts a JAX backend, so nothing that kills a trainer can kill it."""

import os
import queue
import resource
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

from reslice import _events as events
from reslice._channel import OPERATOR_PATIENCE, TERMINATED, Channel
from reslice._log import log
from reslice._settings import Settings
from reslice.multicontroller.board import DRAIN, SAVE, BoardClient
from reslice.multicontroller.child import Child, Release
from reslice.multicontroller.early_backend import refuse_early_backend
from reslice.multicontroller.server import PeerServer
from reslice.multicontroller.slots import Slot
from reslice.multicontroller.wire import PeerError
from reslice.protocol import Directive, Fault

_TICK = 0.1
_FORWARDED = (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_FAREWELL_PATIENCE = 60.0
_STANDBY_DELAY = 10.0
"""A new standby's imports compete with recovery, so they wait for the first step, but at most this long."""
_MOST_STANDBY_FAILURES = 3
_EXIT_GRACE = 1.0
_FLAG_RETRY_SECONDS = 1.0


class Agent:
    def __init__(self, settings: Settings) -> None:
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()  # Safe to use from a signal handler.
        self._channel = Channel(settings, self._wake)
        self._progress = self._channel.progress
        self._slots = [Slot() for _ in range(settings.snapshot_copies)]
        self._server = PeerServer(settings.pod_ip, self._slots, self._secret)
        self._standby: Child | None = None
        self._trainer: Child | None = None
        self._running: Directive | None = None
        """The directive of the epoch that this host is a member of."""
        self._flags: set[str] = set()
        self._under_way = self._unfit = False
        self._released_at = 0.0
        self._standby_failures = 0
        self._exit_code = 1
        self._terminated_at: float | None = None
        self._finished_at: float | None = None

    def _wake(self) -> None:
        self._wakes.put(None)

    def _secret(self) -> str:
        return self._channel.directive.secret if self._channel.directive else ""

    def run(self) -> NoReturn:
        signal.signal(signal.SIGTERM, self._on_sigterm)
        for number in _FORWARDED:
            signal.signal(number, self._forward)
        self._progress.announce(address=self._server.address)
        self._channel.start()
        while True:
            directive = self._channel.directive
            self._tend_trainer()
            self._exit_if_done(directive)
            if directive and self._finished_at is None:
                self._follow(directive)
            self._tend_standby()
            with suppress(queue.Empty):
                self._wakes.get(timeout=_TICK)

    def _forward(self, number: int, _: object) -> None:
        if self._trainer:
            self._trainer.send_signal(number)

    def _on_sigterm(self, *_: object) -> None:
        self._terminated_at = self._terminated_at or time.monotonic()
        self._wake()

    def _hear(self, event: events.Event) -> None:
        self._progress.apply(event)
        if isinstance(event, events.Faulted):
            self._exit_code = event.exit_code
        self._unfit |= isinstance(event, events.HostUnfit)
        if isinstance(event, events.Faulted) or (isinstance(event, events.Entered) and event.phase == "paused"):
            self._wake()

    def _must_drain(self) -> bool:
        """Whether the trainer may have steps that no snapshot holds. If not, it will never commit one."""
        report, running = self._progress.current, self._running
        if running is None or self._trainer is None or report.fault or report.phase == "paused":
            return False
        if report.resumed or report.phase == "returned":
            return True
        if not self._under_way:
            with suppress(PeerError):  # Then the leader is lost or has moved on, and nobody can be drained.
                self._under_way = BoardClient(running, running.deadlines.heartbeat).is_under_way(proposed=False)
        return self._under_way

    def _follow(self, directive: Directive) -> None:
        progress = self._progress
        progress.announce(terminating=self._terminated_at is not None)
        if directive.epoch > progress.current.epoch:
            if directive.graceful and self._must_drain():
                self._drain(save=directive.save)
            else:
                self._enter(directive)
        elif directive.save or (self._terminated_at and time.monotonic() - self._terminated_at > OPERATOR_PATIENCE):
            self._drain(save=True)

        if self._running and not self._released_at and self._standby and self._standby.ready:
            self._trainer, self._standby, self._released_at = self._standby, None, time.monotonic()
            self._trainer.release(Release(directive=self._running, agent=self._server.address))
        if self._running is None and not directive.holds_state:
            for slot in self._slots:  # They would be stale by the time that this host joins again.
                slot.clear()
        progress.check_deadline(directive.deadlines, handover=directive.graceful)

    def _enter(self, directive: Directive) -> None:
        progress = self._progress
        if self._trainer:
            self._trainer.end(_EXIT_GRACE if self._terminated_at else 0)
        progress.leave(directive.epoch, abrupt=not directive.graceful and progress.current.phase != "paused")
        self._server.board.advance(directive.epoch)
        self._trainer, self._running, self._released_at = None, None, 0.0
        self._flags, self._under_way = set(), False
        if directive.rank is not None:
            reached = max(directive.reached, progress.last_step)
            self._running = directive.model_copy(update={"reached": reached})
            progress.begin(first_start=not reached)

    def _drain(self, *, save: bool) -> None:
        flags = [flag for flag in ([SAVE, DRAIN] if save else [DRAIN]) if flag not in self._flags]
        if self._running and flags:
            log.debug("draining epoch %d", self._running.epoch)
            self._flags.update(flags)
            threading.Thread(target=self._raise_flags, args=(self._running, flags), daemon=True).start()

    def _raise_flags(self, directive: Directive, flags: list[str]) -> None:
        raised = self._flags
        try:
            BoardClient(directive).raise_flags(*flags)
        except PeerError:  # If the leader is lost, the epoch ends by itself. If not, it must still hear of this.
            time.sleep(_FLAG_RETRY_SECONDS)
            raised.difference_update(flags)

    def _tend_trainer(self) -> None:
        if self._trainer is None or (code := self._trainer.exit_code) is None:
            return
        self._trainer, self._exit_code = None, 128 - code if code < 0 else code
        report = self._progress.current
        if code == 0 and report.phase == "returned":
            leader = self._running is not None and self._running.rank == 0
            self._finished_at = time.monotonic() if leader else None
            self._progress.apply(events.Entered(phase="idle"))
            self._progress.announce(finished=leader)
        elif code >= 0:
            message = f"the script exited with code {code}" + ("" if code else " before main() had returned")
            self._progress.apply(events.Faulted(fault=Fault(kind="error", message=message)))
        elif not (code == -signal.SIGTERM and self._terminated_at):
            time.sleep(0.05)  # If the whole pod is being killed, this is no crash, and must not be reported.
            fault = Fault(kind="crash", message=f"the trainer was killed by signal {-code} ({signal.strsignal(-code)})")
            self._progress.apply(events.Faulted(fault=fault))

    def _tend_standby(self) -> None:
        standby, report = self._standby, self._progress.current
        if standby and (code := standby.exit_code) is not None:
            self._standby_failures = 0 if standby.ready else self._standby_failures + 1
            log.warning("the standby exited with code %d", code)
            if self._standby_failures >= _MOST_STANDBY_FAILURES:
                self._exit(code if code > 0 else 1)
            standby = self._standby = None
        recovering = self._trainer is not None and not (report.resumed or report.fault or report.phase == "paused")
        if standby is None and not (recovering and time.monotonic() - self._released_at < _STANDBY_DELAY):
            self._standby = Child([slot.descriptor for slot in self._slots], self._hear, self._wake)
        self._progress.announce(ready=standby is not None and standby.ready)

    def _exit_if_done(self, directive: Directive | None) -> None:
        if directive and directive.ended:
            self._exit(0 if directive.succeeded else self._exit_code or 1)
        if self._unfit:
            self._exit(1)
        if self._finished_at and (self._channel.dismissed or time.monotonic() - self._finished_at > _FAREWELL_PATIENCE):
            self._exit(0)
        if self._channel.dismissed or (self._terminated_at and directive is None):
            self._exit(TERMINATED)

    def _exit(self, code: int) -> NoReturn:
        """Not by returning or raising: what follows `main()` in the script is the trainer's to run."""
        if self._standby:
            self._standby.end()
        if self._trainer:
            self._trainer.end(_EXIT_GRACE)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


def serve(settings: Settings) -> NoReturn:
    refuse_early_backend()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # Every host connects to the leader, and a container may start with room for 1,024.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    Agent(settings).run()
