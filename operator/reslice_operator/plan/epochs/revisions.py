"""Carries a job through an edit of what its hosts run. The old hosts checkpoint and go before a new one is created."""

from dataclasses import replace

from reslice_operator.api.control import Fit, Revision
from reslice_operator.api.status import Status, with_control
from reslice_operator.plan.epochs.transitions import begin
from reslice_operator.plan.inputs import PlanInputs


def _of_spec(inputs: PlanInputs) -> Revision | None:
    if (checkpoint := inputs.spec.checkpoint) is None:
        return None
    resume_from = checkpoint.resume_from.digest() if checkpoint.resume_from else None
    digest, launch = inputs.revision_digest, inputs.observed.requests.launch
    return Revision(digest=digest, directory=checkpoint.directory, resume_from=resume_from, launch=launch)


def update(inputs: PlanInputs, status: Status) -> Status:
    revision = status.control.revision
    if revision is None:
        first = _of_spec(inputs)
        if first and status.epoch and not status.slices:  # The launcher has begun afresh, after earlier revisions.
            first = replace(first, epoch=status.epoch + 1)
        return with_control(status, revision=first)
    if revision.failure and revision.failed_spec != inputs.spec.digest():
        revision = replace(revision, failure=None, failed_spec=None)
    if any(heard.report.save for heard in inputs.heard_of_revision(status)):
        revision = replace(revision, moved_from=None)
    # The launcher suspends a job for a requeue too, so where there is one, only it knows what the user has done.
    launch = inputs.observed.requests.launch
    if launch != revision.launch or (launch is None and status.phase == "Suspended"):
        revision = replace(revision, launch=launch, epoch=status.epoch + 1)
    return with_control(status, revision=revision)


def switch(inputs: PlanInputs, status: Status) -> Status:
    """Called when no host is left. What was learned about the old script need not hold for the new one."""
    old, new = status.control.revision, _of_spec(inputs)
    if old is None or new is None or old.digest == new.digest:
        return status
    last_saved_in = old.moved_from or old.directory
    rewinding = new.resume_from is not None and (old.rewinding or new.resume_from != old.resume_from)
    new = replace(
        new,
        epoch=status.epoch + 1,
        on_trial=True,
        rewinding=rewinding,
        moved_from=None if last_saved_in == new.directory else last_saved_in,
    )
    control = status.control
    status = with_control(
        replace(status, restarts_excused=status.restarts or None),
        revision=new,
        fit=Fit(),
        nonfinite=None,
        kills=None,
        save_error=None,
        crashed_at=None,
        health=replace(control.health, offences=(), corruption=None if rewinding else control.health.corruption),
    )
    if not rewinding:
        return status
    if resize := control.epoch.resize:  # The old hosts have trained on since it began.
        status = with_control(status, epoch=replace(control.epoch, resize=replace(resize, step=status.step)))
    status = with_control(status, rollback=replace(control.rollback, ceiling=None))
    return replace(status, checkpoint=None, snapshot=None)


def wait_after_failure(inputs: PlanInputs, status: Status) -> Status:
    """Takes back the failure of a revision on trial. Nothing is lost, since it began from a checkpoint."""
    revision = status.control.revision
    assert revision is not None
    status = with_control(status, revision=replace(revision, failure=status.message, failed_spec=inputs.spec.digest()))
    status = replace(status, phase="Waiting", finished_at=None, restarts_excused=status.restarts or None)
    return with_control(replace(status, epoch=status.epoch + 1), epoch=begin(status.control.epoch, (), None))


def pass_trial(status: Status) -> Status:
    revision = status.control.revision
    if revision is None:
        return status
    status = replace(status, reached_step=status.step) if revision.rewinding else status
    return with_control(status, revision=replace(revision, on_trial=False, rewinding=False))
