"""Puts a job's failure off for one last epoch, in which the survivors checkpoint the last good step."""

from collections.abc import Callable
from dataclasses import replace

from reslice.protocol.text import shorten
from reslice_operator.api.control import Failing
from reslice_operator.api.epoch import Saving
from reslice_operator.api.status import Status
from reslice_operator.plan.epochs import faults
from reslice_operator.plan.epochs.advance import advance
from reslice_operator.plan.epochs.outcome import finish
from reslice_operator.plan.epochs.triggers import Trigger
from reslice_operator.plan.inputs import PlanInputs

Assess = Callable[[PlanInputs, Status], tuple[Status, Trigger | None]]
_MAX_PROBLEM = 200
_NO_HOLDER = "no slice that held them is left"


def begin(inputs: PlanInputs, failed: Status) -> Status:
    """Takes the failure back, if there are steps to save and hosts that can save them."""
    if not (inputs.spec.checkpoint and failed.control.size):
        return failed
    failing = Failing(message=failed.message, step=failed.step, since=inputs.now)
    is_saved = failed.checkpoint is not None and failed.checkpoint.step >= failed.step
    if is_saved or any(heard.report.finished for heard in inputs.heard):
        return _fail(inputs, failed, failing)
    if failed.control.controller and any(fault.kind == "error" for _, fault in faults.reported(inputs, failed)):
        return _fail(inputs, failed, failing, failed.control.save_error)  # The head has tried by itself, and exits.
    status = replace(failed, phase="Resizing", finished_at=None, control=replace(failed.control, failing=failing))
    status = advance(inputs, status, (), Trigger("Crash", failing.message), None)
    return status if isinstance(status.control.epoch, Saving) else _fail(inputs, failed, failing, _NO_HOLDER)


def follow(inputs: PlanInputs, status: Status, failing: Failing, assess: Assess) -> Status:
    """Nothing is restarted or replaced any more. If a slice is lost, the others try again without it."""
    reports = inputs.current_reports(status, status.members)
    if reports and all(report.phase == "paused" for report in reports):
        problem = next((report.training.save_error for report in reports if report.training.save_error), None)
        # A step that was restored from a checkpoint is not saved again, so no save may have been reported.
        return _fail(inputs, status, failing, problem, saved=None if problem else reports[0].training.step)
    limit = inputs.deadlines.start + inputs.deadlines.save
    if inputs.waited_since(failing.since) > limit:
        return _fail(inputs, status, failing, f"that took more than {limit:g} s")
    status, _ = assess(inputs, status)
    if status.finished:
        return _fail(inputs, status, failing, status.message)
    status = advance(inputs, status, (), None, None)
    return status if isinstance(status.control.epoch, Saving) else _fail(inputs, status, failing, _NO_HOLDER)


def _fail(
    inputs: PlanInputs, status: Status, failing: Failing, problem: str | None = None, saved: int | None = None
) -> Status:
    if saved is None and status.checkpoint:
        saved = status.checkpoint.step
    lines = [failing.message.rstrip(), *([] if saved is None else [f"Step {saved} is saved."])]
    if problem and (saved is None or saved < failing.step):
        lines.append(f"The last steps could not be saved: {shorten(problem.splitlines()[0], _MAX_PROBLEM)}")
    status = replace(status, step=failing.step, control=replace(status.control, failing=None))
    return finish(inputs, status, "Failed", "\n".join(lines))
