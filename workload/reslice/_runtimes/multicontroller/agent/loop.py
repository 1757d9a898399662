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

from reslice._control import events
from reslice._control.channel import OPERATOR_PATIENCE, TERMINATED, Channel
from reslice._errors import clipped
from reslice._log import log
from reslice._runtimes.multicontroller.agent.child import Child
from reslice._runtimes.multicontroller.agent.early_backend import refuse_early_backend
from reslice._runtimes.multicontroller.agent.processes import adopt_orphans, reap_orphans
from reslice._runtimes.multicontroller.agent.starting import StartAttempt
from reslice._runtimes.multicontroller.assignment import Assignment
from reslice._runtimes.multicontroller.peers.buffers import SnapshotBuffer
from reslice._runtimes.multicontroller.peers.connection import PeerError
from reslice._runtimes.multicontroller.peers.rendezvous import DRAIN, SAVE, RendezvousClient
from reslice._runtimes.multicontroller.peers.server import PeerServer
from reslice._settings import Settings
from reslice.protocol import Directive, Fault, Notice

_TICK = 0.1
_FORWARDED = (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_FAREWELL_PATIENCE = 60.0
_STANDBY_DELAY = 10.0
"""A new standby's imports compete with recovery, so they wait for the first step, but at most this long."""
_MOST_STANDBY_FAILURES = 3
_EXIT_GRACE = 1.0
_FLAG_RETRY_SECONDS = 1.0
UNWIND_SECONDS = 10.0
"""How long a script may clean up at a planned resize. A pod on a spot node has 15 seconds in all."""


class Agent:
    def __init__(self, settings: Settings) -> None:
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()  # Safe to use from a signal handler.
        self._channel = Channel(settings, self._wake)
        self._progress = self._channel.progress
        self._slots = [SnapshotBuffer() for _ in range(settings.snapshot_copies)]
        self._server = PeerServer(settings.pod_ip, self._slots, self._secret)
        self._standby: Child | None = None
        self._trainer: Child | None = None
        self._running: Directive | None = None
        """The directive of the epoch that this host is a member of."""
        self._attempt: StartAttempt | None = None
        """Set while the trainer joins the others."""
        self._attempts = self._start_failures = 0
        self._unwind_by: float | None = None
        self._untried_executables: set[str] = set()
        """The kept executables that the trainer has loaded since its last commit."""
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
        adopt_orphans()
        self._progress.announce(address=self._server.address)
        self._channel.start()
        while True:
            directive = self._channel.directive
            self._tend_trainer()
            self._tend_start()
            self._exit_if_done(directive)
            if directive and self._finished_at is None:
                self._follow(directive)
            self._tend_standby()
            reap_orphans([child.pid for child in (self._trainer, self._standby) if child])
            with suppress(queue.Empty):
                self._wakes.get(timeout=_TICK)

    def _forward(self, number: int, _: object) -> None:
        if self._trainer:
            self._trainer.send_signal(number)

    def _on_sigterm(self, *_: object) -> None:
        self._terminated_at = self._terminated_at or time.monotonic()
        self._wake()

    def _hear(self, event: events.Event) -> None:
        match event:
            case events.Committed():
                self._untried_executables.clear()
            case events.TryingExecutable():
                self._untried_executables.add(event.key)
            case events.StartFailed() if self._attempt:
                self._attempt.fail(event.message)
            case events.Entered(phase="start") if attempt := self._attempt:
                self._attempt, self._start_failures = None, 0
                attempt.close()
            case events.Unwinding():
                self._unwind_by = time.monotonic() + UNWIND_SECONDS
                self._progress.apply(events.Entered(phase="save"))
            case events.Faulted():
                self._exit_code = event.exit_code
            case events.HostUnfit():
                self._unfit = True
        self._progress.apply(event)
        if isinstance(event, events.Faulted) or (isinstance(event, events.Entered) and event.phase == "paused"):
            self._wake()

    def _must_drain(self) -> bool:
        """Whether the trainer may have steps that no snapshot holds. If not, it will never commit one."""
        report, running = self._progress.current, self._running
        if running is None or self._trainer is None or report.fault or report.phase == "paused":
            return False
        if report.resumed or report.phase == "returned" or self._unwind_by:
            return True
        if not self._under_way:
            with suppress(PeerError):  # Then the leader is lost or has moved on, and nobody can be drained.
                self._under_way = RendezvousClient(running, running.deadlines.heartbeat).is_under_way(proposed=False)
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
            self._attempt = StartAttempt(self._running, self._attempts, self._start_failures, self._wake)
            self._trainer.release(
                Assignment(directive=self._running, agent=self._server.address, attempt=self._attempts)
            )
        if self._running is None and not directive.holds_state:
            for slot in self._slots:  # They would be stale by the time that this host joins again.
                slot.clear()
        if self._unwind_by is None:
            progress.check_deadline(directive.deadlines, handover=directive.graceful)

    def _enter(self, directive: Directive) -> None:
        progress = self._progress
        if self._trainer:
            self._trainer.end(_EXIT_GRACE if self._terminated_at else 0)
        if self._attempt:
            self._attempt.close()
        # With the same members, the fault was not the loss of one, so the executable is the next suspect.
        if progress.current.fault and self._running and directive.slices == self._running.slices:
            self._server.reject_executables(self._untried_executables)
        self._untried_executables.clear()
        self._attempt, self._attempts, self._unwind_by = None, 0, None
        progress.leave(directive.epoch, abrupt=not directive.graceful and progress.current.phase != "paused")
        self._server.rendezvous.advance(directive.epoch)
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
            RendezvousClient(directive).raise_flags(*flags)
        except PeerError:  # If the leader is lost, the epoch ends by itself. If not, it must still hear of this.
            time.sleep(_FLAG_RETRY_SECONDS)
            raised.difference_update(flags)

    def _tend_trainer(self) -> None:
        trainer = self._trainer
        if (
            trainer
            and self._unwind_by
            and self._progress.current.phase != "paused"
            and time.monotonic() > self._unwind_by
        ):
            message = f"the script was ended because it took more than {UNWIND_SECONDS:g} s to clean up for a resize"
            log.warning("%s", message)
            self._progress.apply(events.Noticed(notice=Notice(reason="CleanupFailed", message=message)))
            trainer.end()
        if trainer and trainer.exit_code is not None:
            self._judge_exit(trainer.exit_code)
            trainer.end()  # Its workers may still have the accelerators open.
            self._trainer = None

    def _judge_exit(self, code: int) -> None:
        self._exit_code = 128 - code if code < 0 else code
        report = self._progress.current
        if self._unwind_by:  # The state is safe, however the cleanup has ended.
            self._progress.apply(events.Entered(phase="paused"))
        elif code == 0 and report.phase == "returned":
            leader = self._running is not None and self._running.rank == 0
            self._finished_at = time.monotonic() if leader else None
            self._progress.apply(events.Entered(phase="idle"))
            self._progress.announce(finished=leader)
        elif code >= 0:
            message = f"the script exited with code {code}" + ("" if code else " before main() had returned")
            message += f", after step {report.step}" if report.step is not None and report.phase != "returned" else ""
            self._progress.apply(events.Faulted(fault=Fault(kind="error", message=message)))
        elif self._attempt and -code in (signal.SIGABRT, signal.SIGSEGV):  # So XLA and libtpu answer a failed start.
            self._attempt.fail(f"the trainer was killed by signal {-code} ({signal.strsignal(-code)})")
        elif not (code == -signal.SIGTERM and self._terminated_at):
            time.sleep(0.05)  # If the whole pod is being killed, this is no crash, and must not be reported.
            fault = Fault(kind="crash", message=f"the trainer was killed by signal {-code} ({signal.strsignal(-code)})")
            self._progress.apply(events.Faulted(fault=fault))

    def _tend_start(self) -> None:
        attempt = self._attempt
        if attempt is None or attempt.outcome is None:
            return
        self._attempt, self._start_failures = None, attempt.failures
        if attempt.outcome == "unfit":
            log.error("giving up this host, because JAX failed to start %d times: %s", attempt.failures, attempt.error)
            self._unfit = True
        elif attempt.outcome == "leader lost":
            message = clipped(f"lost touch with the leader while JAX started: {attempt.error}")
            self._progress.apply(events.Faulted(fault=Fault(kind="link", message=message)))
        else:
            log.warning("trying again to start JAX: %s", attempt.error or "it failed on another host")
            if self._trainer:
                self._trainer.end()
            self._trainer, self._released_at, self._attempts = None, 0.0, attempt.number + 1

    def _tend_standby(self) -> None:
        standby, report = self._standby, self._progress.current
        if standby and (code := standby.exit_code) is not None:
            self._standby_failures = 0 if standby.ready else self._standby_failures + 1
            log.warning("the standby exited with code %d", code)
            if self._standby_failures >= _MOST_STANDBY_FAILURES:
                self._exit(code if code > 0 else 1)
            standby.end()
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
