"""Releases the slices that the job is done with, and names new ones."""

import base64
import hashlib

from reslice_operator.api.status import Slice, SliceState, Status, with_control
from reslice_operator.plan.epochs import revisions
from reslice_operator.plan.epochs.triggers import reason_to_stop
from reslice_operator.plan.health.groups import short_reason
from reslice_operator.plan.inputs import PlanInputs
from reslice_operator.plan.traits import RuntimeTraits


def group_name(job: str, uid: str, serial: int, traits: RuntimeTraits) -> str:
    """A name that this job, or an earlier one of the same name, has never used."""
    digest = hashlib.sha256(f"{uid}/{serial}".encode()).digest()
    return f"{job[: traits.name_length].rstrip('-')}-{base64.b32encode(digest).decode().lower()[:6]}"


def take_name(inputs: PlanInputs, status: Status) -> tuple[str, Status]:
    observed, serial = inputs.observed, status.control.serial
    name = group_name(observed.name, observed.uid, serial, inputs.traits)
    return name, with_control(status, serial=serial + 1)


def new_slice(name: str, index: int) -> Slice:
    return Slice(name=name, index=index, reason="it is being created")


def wants_slices(inputs: PlanInputs, status: Status) -> bool:
    return not (inputs.spec.suspend or status.failed_edit)


def is_needed(status: Status, record: Slice) -> bool:
    if record.name in status.members or record.name in status.control.epoch.handover:
        return True
    if not record.holds_state:
        return False
    if status.members:
        return True  # The new members may be fetching the state from it.
    saved = status.checkpoint is not None and status.checkpoint.step >= status.step
    has_replica = not status.control.fit.sharded and any(other.healthy and other.trained for other in status.slices)
    return not saved and not has_replica


def end_all(status: Status, state: SliceState, reason: str) -> Status:
    """Gives up every slice, and the controller if there is one. New ones follow, unless the job is suspended."""
    status = status.ending(state, {record.name: short_reason(reason) for record in status.slices if not record.ended})
    return with_control(status, controller=None, drain=None)


def release_if_stopped(inputs: PlanInputs, status: Status) -> Status:
    stop = reason_to_stop(inputs, status)
    if stop is None or status.members or status.control.epoch.handover or status.holds_only_copy:
        return status
    controller = inputs.controller(status)
    if controller and controller.queued and stop.cause == "SliceWarned":
        return status  # The queue took its hosts back. A new controller would lose its place there.
    return revisions.switch(inputs, end_all(status, "Released", stop.detail))


def release_drained(inputs: PlanInputs, status: Status) -> Status:
    def is_drained(record: Slice) -> bool:
        return record.state == "Draining" and not is_needed(status, record) and not inputs.is_queued(status, record)

    return status.ending("Released", {record.name: record.reason for record in status.slices if is_drained(record)})
