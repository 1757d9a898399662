"""Turns the steps that a host's ranks print into its report. A host whose ranks print none reports no time."""

import threading
import time
from collections.abc import Callable

from reslice._host.control import events
from reslice._host.control.pace import Pace
from reslice._host.control.progress import Progress
from reslice._host.program.steps import Step
from reslice.protocol import MAX_LOSS_POINTS, Deadlines, EpochReport, Resumed


class Tracker:
    def __init__(self, progress: Progress, clock: Callable[[], float] = time.monotonic) -> None:
        self._progress, self._clock, self._lock = progress, clock, threading.Lock()
        self._pace = Pace()
        self._steps: dict[int, Step] = {}
        """The last that each rank has printed in this epoch."""
        self._losses: dict[int, float] = {}
        self._interval: int | None = None
        """The fewest steps between two lines. A program that logs every tenth step has resumed ten before its first."""
        self._reached = 0
        self._started_at = self._left_at = self._alive_at = clock()
        self.stepped_at: float | None = None
        self.steps_while_saving: int | None = None
        """None until the save signal."""

    def start(self, reached: int) -> None:
        with self._lock:
            # The controller hears of steps only with each heartbeat, so this host may know of later ones.
            self._reached, self._started_at = max(reached, self._progress.last_step), self._clock()
            self._progress.announce(phase="start")

    def begin_saving(self) -> None:
        with self._lock:
            self.steps_while_saving = 0
            if self._steps:
                self._progress.apply(events.Entered(phase="save"))

    def leave(self, epoch: int, *, abrupt: bool) -> None:
        with self._lock:
            if self._steps:
                self._left_at = self._clock()
            self._steps, self.steps_while_saving = {}, None
            self._progress.leave(epoch, abrupt=abrupt)

    def see(self, rank: int, step: Step | None) -> None:
        with self._lock:
            now, before = self._clock(), self._steps.get(rank)
            if step is None:
                self._alive_at = now
                return
            if before and step.number == before.number and step.loss in (None, before.loss):
                return
            if before and step.number > before.number and not step.from_bar:
                self._interval = min(step.number - before.number, self._interval or step.number)
            is_first = not self._steps
            self._steps[rank] = step
            newest = max(each.number for each in self._steps.values())
            resumed = self._resumed(step.number, now) if is_first else None
            if not is_first and newest != self._progress.last_step:
                self._pace.add_step(now - (self.stepped_at or now))
            if step.loss is not None:
                self._add_loss(step.number, step.loss)
            loss = self._progress.current.training.loss if step.loss is None else step.loss
            self._progress.apply(events.Committed(step=newest, loss=loss, replayed=newest <= self._reached))
            self.stepped_at = self._alive_at = now
            if self.steps_while_saving is not None:
                self.steps_while_saving += 1
                self._progress.apply(events.Entered(phase="save"))
            if resumed:
                self._progress.announce_training(resumed=resumed)

    def check(self, deadlines: Deadlines) -> None:
        """Only the operator can call it a hang, since another host's ranks may be the ones that print."""
        with self._lock:
            if not self._steps:
                return
            is_over = any(step.is_last for step in self._steps.values())  # What follows is the final save.
            limits = (
                [max(deadlines.step, deadlines.save)] if is_over else [deadlines.step, self._pace.deadline(deadlines)]
            )
            passed = [limit for limit in limits if limit and self._clock() - self._alive_at > limit]
            self._progress.announce_training(overdue=round(max(passed), 3) if passed else None)

    def _resumed(self, first: int, now: float) -> Resumed:
        last = self.stepped_at
        return Resumed(
            step=max(0, first - (self._interval or 1)),
            source="checkpoint",
            reached=self._progress.last_step,
            downtime=None if last is None else now - last,
            detect=0 if last is None else max(0, self._left_at - last),
            resume=now - self._started_at,
        )

    def _add_loss(self, step: int, loss: float) -> None:
        """The curve keeps its newest point, and others at a spacing that grows with the run."""
        points = [point for point in self._losses.items() if point[0] < step]
        if len(points) > 1 and points[-1][0] - points[-2][0] < (step - points[0][0]) / MAX_LOSS_POINTS:
            points.pop()
        points = [*(points[::2] if len(points) >= MAX_LOSS_POINTS else points), (step, loss)]
        self._losses = dict(points)
        self._progress.apply(events.Learned(facts=EpochReport(losses=tuple(points)), can_wait=True))
