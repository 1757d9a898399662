"""The head's side of the job: it follows the operator's epochs, probes slices, and watches its own loop."""

import os
import signal
import threading
import time
import traceback
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

import jax

from reslice._host.control import events
from reslice._host.control.channel import OPERATOR_TIMEOUT, TERMINATED, Channel
from reslice._host.dead_threads import report_dead_threads
from reslice._host.log import log
from reslice._host.settings import Settings
from reslice._host.stacks import stack_of
from reslice._jax.pathways.cleanup import CleanupWatchdog
from reslice._jax.pathways.exit_report import ExitReporter
from reslice._jax.pathways.probe import Prober
from reslice._jax.pathways.selection import rank, select, select_for_copy
from reslice.protocol import DRAIN_SECONDS, Directive, Fault, SizeLimit, replaced

_PROBE_SECONDS = 0.5
_TICK_SECONDS = 0.1
_DRAIN_TIMEOUT = DRAIN_SECONDS + 15
"""The operator ends a drain sooner than this, unless it is down."""
_EXIT_SECONDS = 10.0
_PHASE_SECONDS = 5.0
"""How long a `run.phase` may go on when the state is about to be lost. A pod on a spot node has 15 seconds in all."""
_STUCK_IN_CLEANUP = Fault(
    kind="hang", message="a `with` or `finally` block in main() does not end, even if interrupted"
)


class Head:
    def __init__(self, settings: Settings) -> None:
        self._changed = threading.Event()
        self.channel = Channel(settings, self._changed.set)
        self.progress = self.channel.progress
        self.cleanup = CleanupWatchdog()
        self.mesh: tuple[int, ...] = ()
        self._exit_reporter = ExitReporter(self.channel)
        self._prober = Prober({})
        self._reporting = threading.Lock()
        self._closed = threading.Event()
        self._epoch = 0
        """The last epoch that the loop ran in. A copy before a drain does not count."""
        self._holders: set[int] = set()
        """The slices that have the newest snapshot."""
        self._holders_needed = 1
        self._size_limits: tuple[SizeLimit, ...] = ()
        self._is_copy = False
        """The loop was last entered only to copy the state before a drain."""
        self._paused_at_step: int | None = None
        self._terminated_at: float | None = None
        self._unhurried_at = time.monotonic()
        """When a `run.phase` was last not in the way of a drain."""
        self.was_told_to_exit = False
        self._loop_thread = threading.get_ident()
        report_dead_threads(self._crash)
        if threading.current_thread() is threading.main_thread():
            self._script_handler = signal.signal(signal.SIGTERM, self._on_sigterm)
        self.progress.announce_expendable(0)
        self.channel.start()
        threading.Thread(target=self._watch, name="reslice-watchdog", daemon=True).start()

    def _on_sigterm(self, *_: object) -> None:
        self._terminated_at = self._terminated_at or time.monotonic()

    def is_blameless(self, error: BaseException) -> bool:
        """Whether the script ends because its pod does. Inside `main`, it may have set a SIGTERM handler of its own."""
        handler = getattr(signal.getsignal(signal.SIGTERM), "__code__", None)
        in_handler = any(frame.f_code is handler for frame, _ in traceback.walk_tb(error.__traceback__))
        return self.was_told_to_exit or self._terminated_at is not None or in_handler

    def _crash(self, message: str) -> NoReturn:
        self.progress.apply(events.Faulted(fault=Fault(kind="crash", message=message)))
        self.channel.flush(5)
        os._exit(1)

    def _exit(self) -> NoReturn:
        """The script's own SIGTERM handler runs now that the state is safe, but cannot change the exit code."""
        self.was_told_to_exit = True
        self.channel.flush(1)
        if self._terminated_at and callable(self._script_handler):
            with suppress(SystemExit):
                self._script_handler(signal.SIGTERM, None)
        raise SystemExit(TERMINATED)

    @property
    def must_exit(self) -> bool:
        directive = self.channel.directive
        overdue = self._terminated_at is not None and time.monotonic() - self._terminated_at > OPERATOR_TIMEOUT
        return overdue or self.channel.dismissed or bool(directive and directive.ended)

    def attach(self, slices: Mapping[int, Sequence[jax.Device]]) -> None:
        self._prober = Prober(slices)
        self._probe(slices)
        self.progress.announce(ready=True)
        threading.Thread(target=self._probe_idle_slices, name="reslice-prober", daemon=True).start()

    def close(self) -> None:
        """`main` has been left for good."""
        self._closed.set()
        self._prober.close(1)
        self.channel.flush(5)
        self._exit_reporter.watch_for_exit()

    def emit(self, event: events.Event) -> None:
        if isinstance(event, events.Restored):
            self._holders, self._paused_at_step = set(self.mesh), None
        elif isinstance(event, events.Entered) and event.phase == "paused":
            self._paused_at_step = self.progress.current.training.step
        elif isinstance(event, events.Learned):
            if (limits := event.facts.size_limits) is not None:
                self._size_limits = limits
            if (protection := event.facts.protection) and protection.reason != "Copying":
                self._holders_needed = len(self.mesh) - protection.slices
        self.progress.apply(event)

    def _probe(self, indexes: Collection[int]) -> set[int]:
        answering = self._prober.probe(indexes, self.channel.deadlines)
        with self._reporting:
            silent = self._prober.slices.keys() - self._prober.answering
            self._holders.difference_update(silent)
            self.progress.announce_probe(
                unresponsive=tuple(sorted(silent)), mesh_broken=not silent.isdisjoint(self.mesh)
            )
        return answering

    def _ranked(self, directive: Directive) -> list[int]:
        answering = self._probe(self._prober.slices)
        return rank(directive, answering, self._holders, self._prober.lost_at)

    def is_mesh_healthy(self) -> bool:
        return self._probe(self.mesh) == set(self.mesh)

    def _probe_idle_slices(self) -> None:
        while not self._closed.wait(_PROBE_SECONDS):
            self._probe(self._prober.slices.keys() - self._prober.busy)

    def _watch(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            self.progress.announce(terminating=self._terminated_at is not None)
            self.progress.check_deadline(self.channel.deadlines, handover=False)
            self._answer_stack_request()
            self._break_off_phase_if_late()
            if self.cleanup.watch():
                self.progress.apply(events.Faulted(fault=_STUCK_IN_CLEANUP))
            # A loop that hangs, has not begun or is over never comes to the boundary at which it would exit.
            report = self.progress.current
            stuck = not report.ready or (report.training.fault is not None and report.training.fault.kind == "hang")
            stuck |= report.phase == "user" and report.training.step is None
            if self.must_exit and (stuck or (report.phase == "returned" and self._terminated_at)):
                self._force_exit()

    def _break_off_phase_if_late(self) -> None:
        """A phase may take as long as it likes if the snapshot with which it began survives what is about to go."""
        directive, now = self.channel.directive, time.monotonic()
        is_at_risk = self._terminated_at or (directive and directive.head.draining > self._expendable)
        if not (is_at_risk and self.progress.current.phase == "user" and self._holders):
            self._unhurried_at = now
        elif now - self._unhurried_at > _PHASE_SECONDS:
            self.cleanup.break_off()

    @property
    def _expendable(self) -> int:
        return max(0, len(self._holders) - self._holders_needed)

    def _answer_stack_request(self) -> None:
        directive, answered = self.channel.directive, [stack.request for stack in self.progress.current.stacks]
        if directive and (request := directive.checks.stack_request) and request not in answered:
            self.progress.apply(events.StackTaken(stack=stack_of(self._loop_thread, request, waiting=False)))

    def _force_exit(self) -> NoReturn:
        if not self._exit_reporter.is_shutting_down:
            self._exit_reporter.forced_exit = self.was_told_to_exit = True
            self.cleanup.exit(TERMINATED)
        time.sleep(_EXIT_SECONDS)
        os._exit(TERMINATED)

    def wants_stop(self) -> bool:
        """Asked at each step boundary. An epoch that the slices in use can serve needs no stop."""
        directive = self.channel.directive
        assert directive is not None
        if directive.save or self.must_exit:
            return True
        if directive.epoch == self._epoch:
            return False
        if directive.head.draining or select(directive, self._ranked(directive), self._size_limits) != self.mesh:
            return True
        self._epoch = directive.epoch
        self.progress.adopt(
            directive.epoch, resized=self.progress.current.training.ahead, resizing_since=directive.head.resizing_since
        )
        return False

    def wait_for_epoch(self, *, lost: bool) -> Directive:
        """Waits until there is something to run on, sets `mesh` to it, and enters that epoch."""
        self._probe(self.mesh)  # Once they have answered, they have no steps queued.
        self._prober.busy = frozenset()
        since = paused_since = time.monotonic()
        while True:
            self._changed.clear()
            if self.must_exit:
                self._exit()
            directive = self.channel.directive
            operator_is_late = lost and time.monotonic() - since > OPERATOR_TIMEOUT
            if directive and (directive.epoch > self._epoch or operator_is_late):
                with self._reporting:  # Or a probe could report the old mesh as broken in the new epoch.
                    self.mesh = ()
                if directive.epoch > self.progress.current.epoch:
                    paused_since = time.monotonic()
                if directive.epoch > self.progress.current.epoch or self.progress.current.phase != "idle":
                    abrupt = lost or not (directive.graceful or directive.epoch == self.progress.current.epoch)
                    self.progress.leave(directive.epoch, abrupt=abrupt)
                ranked = self._ranked(directive)
                overdue = bool(directive.slices) and time.monotonic() - paused_since > _DRAIN_TIMEOUT
                if directive.head.draining and not directive.save and not overdue:
                    if mesh := self._prepare_for_drain(directive, ranked):
                        return self._enter(replaced(directive, save=True), mesh, is_copy=True)
                elif mesh := select(directive, ranked, self._size_limits):
                    if directive.epoch == self._epoch:
                        self.progress.announce_training(ahead=True)
                        log.warning("the operator has not answered; continuing with slices %s", list(mesh))
                    self._epoch = directive.epoch
                    return self._enter(directive, mesh)
            self._changed.wait(_TICK_SECONDS)

    def _prepare_for_drain(self, directive: Directive, ranked: list[int]) -> tuple[int, ...]:
        """Reports how many slices can go at no cost. If that is too few, returns a mesh to copy the state to.

        Which slices belong to the warned Jobs is unknown until they have gone, so any slice may be one of them.
        """
        save = self.progress.current.save
        checkpointed = self._paused_at_step in (directive.history.checkpoint_step, save.step if save else 0)
        expendable = len(self._prober.slices) if checkpointed or not self._holders else self._expendable
        self.progress.announce_expendable(expendable)
        mesh = () if expendable >= directive.head.draining else select_for_copy(directive, ranked, self._size_limits)
        # A state that is sharded across slices may still not survive the drain. Another copy would not change that.
        return () if self._is_copy and set(mesh) == self._holders else mesh

    def _enter(self, directive: Directive, mesh: tuple[int, ...], *, is_copy: bool = False) -> Directive:
        self.mesh, self._prober.busy, self._is_copy = mesh, frozenset(mesh), is_copy
        reached = max(directive.history.reached, self.progress.last_step)
        self.progress.announce_expendable(0)
        self.progress.apply(events.Entered(phase="join", first_start=not reached))
        return replaced(directive, history=replaced(directive.history, reached=reached))
