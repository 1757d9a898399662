"""Watches a training loop from outside: its report, where its time goes, and whether it has hung."""

import threading
import time
from collections.abc import Callable
from typing import Any

from reslice._control import events
from reslice.protocol import Activity, Deadlines, Fault, Phase, Report, Resumed

_EPOCHS_KEPT = 8
_NOTICES_KEPT = 8
_ACTIVITIES: dict[Phase, Activity] = {
    "compile": "compiling",
    "save": "saving",
    "user": "productive",
    "paused": "restoring",
    "returned": "productive",
}


class Progress:
    def __init__(self, job: str, news: Callable[[], None], clock: Callable[[], float] = time.monotonic) -> None:
        """`news` is called when the operator should hear at once."""
        self._news, self._clock = news, clock
        self._lock = threading.RLock()
        self.current = Report(job=job, confirms_finish=True)
        self._entered = events.Entered(phase="idle")
        self._entered_at = self._booked_to = self._in_main_at = self._snapshot_at = clock()
        self._unbooked_step = 0.0
        self._spent: dict[int, dict[Activity, float]] = {}
        self._restored: events.Restored | None = None
        self._last_commit: tuple[int, float] | None = None
        self._rewind: tuple[int, int] | None = None
        self._detect: float | None = None
        self._first_start = self._idle_until_joined = False

    @property
    def last_step(self) -> int:
        """The last step that this host committed, in any epoch."""
        return self._last_commit[0] if self._last_commit else 0

    def report(self) -> Report:
        with self._lock:
            spent = {epoch: {a: round(s, 3) for a, s in parts.items()} for epoch, parts in self._spent.items()}
            changes = {"sequence": self.current.sequence + 1}
            self.current = self.current.model_copy(update=changes)
            age = self._clock() - self._snapshot_at
            stalled = self._clock() - (self._last_commit[1] if self._last_commit else self._in_main_at)
            return self.current.model_copy(update={"spent": spent, "snapshot_age": age, "stalled": stalled})

    def announce(self, **changes: Any) -> None:
        with self._lock:
            if any(getattr(self.current, name) != value for name, value in changes.items()):
                self._set(**changes)
                self._news()

    def _set(self, **changes: Any) -> None:
        self.current = self.current.model_copy(update=changes)

    def leave(self, epoch: int, *, abrupt: bool) -> None:
        """The loop has stopped, if there was one, and the job is at `epoch`."""
        with self._lock:
            self._idle_until_joined = self.current.phase == "idle" and not abrupt
            self._enter(events.Entered(phase="idle"))
            self._book("detecting" if abrupt else "productive", self._unbooked_step)
            self._unbooked_step = 0.0
            if self._detect is None and self._last_commit:
                self._detect = self._clock() - self._last_commit[1] if abrupt else 0.0
            self._set(broke_off=self.current.fault is not None, ahead=False, mesh_broken=False)
            self.announce(epoch=epoch, step=None, resumed=None, fault=None, save_error=None, losses=(), snapshot=None)

    def begin(self, *, first_start: bool) -> None:
        """This host is a member of the current epoch."""
        with self._lock:
            self._first_start = first_start
            self._enter(events.Entered(phase="join"))

    def adopt(self, epoch: int, *, resized: bool, resizing_since: int | None = None) -> None:
        """The loop is running on the right slices already. `resized` if it got there ahead of the operator.

        If the resize that brought it there is still open, the operator has yet to hear what that cost.
        """
        with self._lock:
            resumed = self.current.resumed
            if resumed and resized:
                resumed = resumed.model_copy(update={"ahead": True})
            elif resumed and not (resizing_since and resizing_since <= self.current.epoch):
                resumed = Resumed(step=self.current.step or 0, source=None, downtime=0)
            self.announce(epoch=epoch, resumed=resumed, ahead=False)

    def apply(self, event: events.Event) -> None:
        with self._lock:
            match event:
                case events.Committed():
                    self._commit(event)
                case events.Entered():
                    self._enter(event)
                case events.Restored():
                    # A second epoch before any step restores the first one's copy, but the rewind stands.
                    if self._restored != events.Restored(step=event.step, source="checkpoint"):
                        self._restored = event
                    if event.source == "checkpoint":
                        self._rewind = self.current.epoch, event.step
                    self._set(step=event.step)
                case events.LossCurve():
                    self._set(losses=event.points)
                case events.SizeConstraint():
                    self.announce(divides=event.must_divide)
                case events.Transferred(transfer=transfer) if transfer.kind == "snapshot":
                    self._snapshot_at = self._clock()
                    self._set(snapshot=transfer)
                case events.Transferred(transfer=transfer) if transfer.kind == "save":
                    self.announce(save=transfer, save_error=None)
                case events.Transferred(transfer=transfer):
                    self._set(load=transfer)
                case events.SaveFailed():
                    self.announce(save_error=event.message)
                case events.Noticed() if event.notice not in self.current.notices:
                    self.announce(notices=(*self.current.notices, event.notice)[-_NOTICES_KEPT:])
                case events.Faulted() if self.current.fault is None:
                    self.announce(fault=event.fault)

    def check_deadline(self, deadlines: Deadlines, *, handover: bool) -> None:
        """Reports a hang if the phase has run over. Joining takes as long as the old epoch's `handover`."""
        with self._lock:
            phase, now = self._entered.phase, self._clock()
            if handover and phase == "join":
                self._entered_at = now
            limit = {
                "join": deadlines.start,
                "start": deadlines.start,
                "restore": deadlines.start,
                "compile": deadlines.compile,
                "step": deadlines.step if self.current.resumed else max(deadlines.step, deadlines.compile),
                "save": deadlines.save,
                "user": self._entered.timeout,
            }.get(phase)
            if limit is not None and now - self._entered_at > limit:
                what = f"run.phase({self._entered.name!r})" if phase == "user" else f"the {phase} phase"
                message = f"{what} took more than {limit:g} s, after step {self.current.step or 0}"
                self.apply(events.Faulted(fault=Fault(kind="hang", message=message)))

    def _enter(self, entered: events.Entered) -> None:
        now, phase = self._clock(), self._entered.phase
        elapsed = now - self._booked_to
        if phase == "step":
            self._unbooked_step += elapsed  # Whether it was worth anything shows at the commit.
        elif phase != "idle" and not (phase == "join" and self._idle_until_joined):
            self._book(_ACTIVITIES.get(phase, "starting" if self._first_start else "restoring"), elapsed)
        if entered.phase == "start":
            self._in_main_at = now
        self._entered, self._entered_at, self._booked_to = entered, now, now
        if entered.phase in ("paused", "returned") or phase == "returned":
            self.announce(phase=entered.phase)
        elif entered.phase != phase:
            self._set(phase=entered.phase)

    def _book(self, activity: Activity, seconds: float) -> None:
        if seconds > 0:
            parts = self._spent.setdefault(self.current.epoch, {})
            parts[activity] = parts.get(activity, 0) + seconds
            if len(self._spent) > _EPOCHS_KEPT:
                del self._spent[min(self._spent)]

    def _commit(self, event: events.Committed) -> None:
        # A commit inside `run.phase` leaves the loop in that phase.
        self._enter(self._entered if self._entered.phase in ("user", "step") else events.Entered(phase="step"))
        self._book("replayed" if event.replayed else "productive", self._unbooked_step)
        self._unbooked_step, now = 0.0, self._entered_at
        self._set(step=event.step, loss=event.loss)
        if self.current.resumed is None and self._restored:
            resumed = Resumed(
                step=self._restored.step,
                source=self._restored.source,
                reached=self.last_step,
                downtime=now - self._last_commit[1] if self._last_commit else None,
                detect=self._detect or 0,
                resume=now - self._in_main_at,
                rewind=self._rewind,
            )
            self.announce(resumed=resumed)
        self._last_commit, self._detect, self._restored = (event.step, now), None, None
