"""Performs the effects that change this host's report to the operator."""

from typing import assert_never

from reslice._host.agent.machine import effects, inputs
from reslice._host.control.events import Event
from reslice._host.control.progress import Progress


def perform_on_report(progress: Progress, effect: effects.ReportEffect) -> inputs.Input | None:
    """Returns the effect's answer, if it has one."""
    match effect:
        case Event():
            progress.apply(effect)
        case effects.ReportEpoch(epoch, abrupt):
            progress.leave(epoch, abrupt=abrupt)
        case effects.ReportJoining(first_start):
            progress.begin(first_start=first_start)
        case effects.Announce(flag, value):
            progress.announce(**{flag: value})
        case effects.CheckDeadline(deadlines, handover):
            progress.check_deadline(deadlines, handover=handover)
            if progress.current.training.fault:
                return inputs.DeadlineMissed(progress.current.epoch)
        case _:
            assert_never(effect)
    return None
