"""Turns a training loop's events into its `Report`: how far it is, where its time goes, and whether it has hung.

There is no I/O here, and time comes only from the given clock, so a simulation can drive this code.
"""

import threading
import time
from collections.abc import Callable

from reslice._host.control import events
from reslice._host.control.pace import Pace
from reslice.protocol import Activity, Deadlines, EpochReport, Fault, Phase, Report, Rescue, Resumed, replaced

_EPOCHS_KEPT = 8
_NOTICES_KEPT = 8
_ACTIVITIES: dict[Phase, Activity] = {
    "compile": "compiling",
    "save": "saving",
    "user": "evaluating",
    "paused": "restoring",
    "returned": "evaluating",
}


class Progress:
    def __init__(self, job: str, send_now: Callable[[], None], clock: Callable[[], float] = time.monotonic) -> None:
        """`send_now` is called after a change that should not wait for the next heartbeat."""
        self._send_now, self._clock = send_now, clock
        self._lock = threading.RLock()
        self.current = Report(job=job)
        self._pace = Pace()
        self._entered = events.Entered(phase="idle")
        self._entered_at = self._accounted_until = self._main_entered_at = self._snapshot_at = clock()
        self._open_step_seconds = 0.0
        """Time in a step that is not committed yet. It may turn out to be productive, replayed or lost."""
        self._overhead = 0.0
        """It is taken out of the next steps, since the totals never decrease."""
        self._spent: dict[int, dict[Activity, float]] = {}
        self._restored: events.Restored | None = None
        """The restore that the next commit will report as `Report.resumed`."""
        self.last_step = 0
        """The last step that this host committed, in any epoch."""
        self._committed_at: float | None = None
        self._rewind: tuple[int, int] | None = None
        self.rescue: Rescue | None = None
        """It is kept until the first commit of a later epoch, which reports it."""
        self._detect_seconds: float | None = None
        self._first_start = False
        self._idle_until_joined = False
        """An idle host that joins in a planned resize waits while the others train, so that wait is not downtime."""

    def report(self) -> Report:
        """The next report to send. Each has a higher sequence number than the one before."""
        with self._lock:
            spent = {epoch: {a: round(s, 3) for a, s in parts.items()} for epoch, parts in self._spent.items()}
            self.current = replaced(self.current, sequence=self.current.sequence + 1)
            now = self._clock()
            stalled = now - (self._main_entered_at if self._committed_at is None else self._committed_at)
            training = replaced(self.current.training, snapshot_age=now - self._snapshot_at)
            return replaced(self.current, spent=spent, training=training, stalled=stalled)

    def announce(self, **changes: object) -> None:
        """Changes the report and has it sent at once, unless it already has these values."""
        with self._lock:
            changed = replaced(self.current, **changes)
            if changed != self.current:
                self.current = changed
                self._send_now()

    def announce_training(self, **changes: object) -> None:
        with self._lock:
            self.announce(training=replaced(self.current.training, **changes))

    def announce_probe(self, *, unresponsive: tuple[int, ...], mesh_broken: bool) -> None:
        with self._lock:
            training = replaced(self.current.training, mesh_broken=mesh_broken)
            self.announce(probe=replaced(self.current.probe, unresponsive=unresponsive), training=training)

    def announce_expendable(self, slices: int) -> None:
        with self._lock:
            self.announce(probe=replaced(self.current.probe, expendable=slices))

    def _set(self, **changes: object) -> None:
        """Changes the epoch's facts, which then wait for the next heartbeat."""
        self.current = replaced(self.current, training=replaced(self.current.training, **changes))

    def leave(self, epoch: int, *, abrupt: bool) -> None:
        """Records that the loop has stopped, if there was one, and that the job has moved on to `epoch`."""
        with self._lock:
            self._idle_until_joined = self.current.phase == "idle" and not abrupt
            self._enter(events.Entered(phase="idle"))
            self._account("detecting" if abrupt else "productive", self._open_step_seconds)
            self._open_step_seconds = 0.0
            if self._detect_seconds is None and self._committed_at is not None:
                self._detect_seconds = self._clock() - self._committed_at if abrupt else 0.0
            self.announce(epoch=epoch, training=EpochReport(broke_off=self.current.training.fault is not None))

    def adopt(self, epoch: int, *, resized: bool, resizing_since: int | None = None) -> None:
        """Moves to `epoch` without stopping, because the loop already runs on the right slices.

        `resized` means that the loop resized by itself, before the operator knew of the failure. If the operator
        still waits for the end of an earlier resize, `resumed` is kept so that it learns what that resize cost.
        """
        with self._lock:
            resumed = self.current.training.resumed
            if resumed and resized:
                resumed = replaced(resumed, ahead=True)
            elif resumed and not (resizing_since and resizing_since <= self.current.epoch):
                resumed = Resumed(step=self.current.training.step or 0, source=None, downtime=0)
            self.announce(epoch=epoch, training=replaced(self.current.training, resumed=resumed, ahead=False))

    def apply(self, event: events.Event) -> None:
        with self._lock:
            match event:
                case events.Committed():
                    self._commit(event)
                case events.Entered():
                    self._enter(event)
                case events.Announced():
                    self.announce(**{event.flag: event.value})
                case events.Restored():
                    # If another resize comes before the first step, it restores a snapshot of the checkpoint that
                    # was just loaded. The job has still rewound to a checkpoint, so that source is kept.
                    if self._restored != events.Restored(step=event.step, source="checkpoint"):
                        self._restored = event
                    if event.source == "checkpoint":
                        self._rewind = self.current.epoch, event.step
                    self._set(step=event.step)
                case events.Learned(facts=facts):
                    change = self._set if event.can_wait else self.announce_training
                    change(**{name: getattr(facts, name) for name in facts.model_fields_set})
                case events.Transferred(transfer=transfer) if transfer.kind == "snapshot":
                    self._snapshot_at = self._clock()
                    self._set(snapshot=transfer)
                case events.Transferred(transfer=transfer) if transfer.kind == "save":
                    self.announce(save=transfer, training=replaced(self.current.training, save_error=None))
                case events.RescueEnded():
                    self.rescue = event.rescue
                case events.Timed(timing=timing) if self._pace.is_news(timing, self._clock()):
                    self.announce_training(timing=timing, timing_changes=self.current.training.timing_changes + 1)
                case events.Timed():
                    self._set(timing=event.timing)
                case events.StackTaken():
                    self.announce(stacks=(event.stack,))
                case events.Noticed() if event.notice not in self.current.notices:
                    self.announce(notices=(*self.current.notices, event.notice)[-_NOTICES_KEPT:])
                case events.Faulted() if self.current.training.fault is None:
                    self.announce_training(fault=event.fault)

    def check_deadline(self, deadlines: Deadlines, *, handover: bool) -> None:
        """Reports a hang if the phase is overdue. With `handover`, joining waits for the old epoch without limit."""
        with self._lock:
            phase, now = self._entered.phase, self._clock()
            if handover and phase == "join":
                self._entered_at = now
            limit = {
                "join": deadlines.start,
                "start": deadlines.start,
                "restore": deadlines.start,
                "compile": deadlines.compile,
                "step": deadlines.step if self.current.training.resumed else max(deadlines.step, deadlines.compile),
                "save": deadlines.save,
                "user": self._entered.timeout,
            }.get(phase)
            if phase == "step" and self.current.training.resumed:
                learned = self._pace.deadline(deadlines)
                if learned is not None and now - self._entered_at > learned:
                    self.announce_training(overdue=round(learned, 3))
            if limit is not None and now - self._entered_at > limit:
                what = f"run.phase({self._entered.name!r})" if phase == "user" else f"the {phase} phase"
                message = f"{what} took more than {limit:g} s, after step {self.current.training.step or 0}"
                self.apply(events.Faulted(fault=Fault(kind="hang", message=message)))

    def _enter(self, entered: events.Entered) -> None:
        now, previous = self._clock(), self._entered.phase
        elapsed = now - self._accounted_until
        if previous == "step":
            self._open_step_seconds += elapsed
        elif previous == "user" and self.current.training.step is None:  # Before the restore, nothing is produced.
            self._account("starting" if self._first_start else "restoring", elapsed)
        elif previous != "idle" and not (previous == "join" and self._idle_until_joined):
            self._account(_ACTIVITIES.get(previous, "starting" if self._first_start else "restoring"), elapsed)
        if previous == "compile" and self.current.training.resumed:
            self._set(recompile_seconds=round(self.current.training.recompile_seconds + elapsed, 3))
        if self.current.training.overdue is not None:
            self.announce_training(overdue=None)
        if entered.phase == "join":
            self._first_start = entered.first_start
        if entered.phase == "start":
            self._main_entered_at = now
        self._entered, self._entered_at, self._accounted_until = entered, now, now
        if entered.phase in ("paused", "returned") or previous == "returned":
            self.announce(phase=entered.phase)
        elif entered.phase != previous:
            self.current = replaced(self.current, phase=entered.phase)

    def _account(self, activity: Activity, seconds: float) -> None:
        if seconds > 0:
            parts = self._spent.setdefault(self.current.epoch, {})
            parts[activity] = parts.get(activity, 0) + seconds
            if len(self._spent) > _EPOCHS_KEPT:
                del self._spent[min(self._spent)]

    def _commit(self, event: events.Committed) -> None:
        # A commit inside `run.phase` leaves the loop in that phase.
        self._enter(self._entered if self._entered.phase in ("user", "step") else events.Entered(phase="step"))
        if self.current.training.resumed:  # An epoch's first step may have compiled.
            self._pace.add_step(self._open_step_seconds)
        overhead = min(self._overhead + event.overhead, self._open_step_seconds)
        self._overhead += event.overhead - overhead
        self._account("overhead", overhead)
        self._account("replayed" if event.replayed else "productive", self._open_step_seconds - overhead)
        self._open_step_seconds, now = 0.0, self._entered_at
        (self.announce_training if event.is_news else self._set)(step=event.step, loss=event.loss)
        if self.current.training.resumed is None and self._restored:
            resumed = Resumed(
                step=self._restored.step,
                source=self._restored.source,
                reached=self.last_step,
                downtime=None if self._committed_at is None else now - self._committed_at,
                detect=self._detect_seconds or 0,
                resume=now - self._main_entered_at,
                rewind=self._rewind,
                rescue=self.rescue,
            )
            self.rescue = None
            self.announce_training(resumed=resumed)
        self.last_step, self._committed_at = event.step, now
        self._detect_seconds = self._restored = None
