"""Goes back to an earlier state when a loss is not finite or replicas differ, and judges whether that repeats."""

from dataclasses import replace

from reslice._text import shorten
from reslice.protocol import Fault
from reslice_operator.api.epoch import Training
from reslice_operator.api.health import Corruption
from reslice_operator.api.status import Status
from reslice_operator.plan.epochs.outcome import finish
from reslice_operator.plan.epochs.triggers import Trigger
from reslice_operator.plan.health import evictions
from reslice_operator.plan.health.backoff import REMEMBERED_SECONDS
from reslice_operator.plan.inputs import Member, PlanInputs

_MAX_MESSAGE = 600


def after_non_finite_loss(inputs: PlanInputs, status: Status, fault: Fault) -> tuple[Status, Trigger | None]:
    earlier = status.control.nonfinite_step
    if earlier is not None and fault.step <= earlier:
        meaning = "It repeats, so the data or the model is the likely cause, and not a passing fault of a host"
        return finish(inputs, status, "Failed", f"{fault.message}, again after a rollback. {meaning}"), None
    notes = replace(status.control.health, nonfinite_size=len(status.members))
    status = replace(status, control=replace(status.control, nonfinite_step=fault.step, health=notes))
    # The loss of step n is computed from the state after step n - 1.
    return _roll_back(status, fault.step - 2), Trigger("NonFiniteLoss", fault.message)


def note_replay(status: Status) -> Status:
    """The loss of a step has been checked once the next is committed."""
    control = status.control
    has_passed = isinstance(control.epoch, Training) and status.step > (control.nonfinite_step or 0)
    return evictions.with_notes(status, replace(control.health, nonfinite_size=None)) if has_passed else status


def after_corruption(inputs: PlanInputs, status: Status, fault: Fault) -> tuple[Status, Trigger | None]:
    """The odd host's gradients have reached all the others by now, so evicting it would not be enough."""
    notes, members = status.control.health, inputs.members(status)
    odd = [members[rank] for rank in fault.ranks if rank < len(members)]
    culprits = list({member.slice.name: member for member in odd}.values())
    found = Corruption(
        time=inputs.now,
        epoch=status.epoch + 1,
        step=fault.step,
        leaves=fault.leaves,
        verdict="host" if culprits else "unknown",
        message=shorten(f"{fault.message}. {_blame(culprits, on_pathways=inputs.spec.on_pathways)}", _MAX_MESSAGE),
    )
    if notes.corruption and _repeats(notes.corruption, found):
        message = shorten(f"{fault.message} again, so the script is the likely cause", _MAX_MESSAGE)
        found, culprits = replace(found, verdict="script", message=message), []
        notes = replace(notes, tolerated_leaves=tuple(sorted({*notes.tolerated_leaves, *fault.leaves})))
    status = evictions.with_notes(status, replace(notes, corruption=found))
    for culprit in culprits if inputs.spec.health.corruption == "Evict" else ():
        reason = f"the replicas on {culprit.host} differ from the others"
        status = evictions.evict(inputs, status, culprit, "SliceCorrupt", reason, drill=False)
    return _roll_back(status, fault.step - 1), Trigger("SliceCorrupt", found.message)


def _blame(culprits: list[Member], *, on_pathways: bool) -> str:
    if culprits:
        names = (f"{member.host} of slice {member.slice.index}" for member in culprits)
        return f"The odd one out is {', and '.join(names)}"
    return "Pathways does not tell which pod has a device" if on_pathways else "There is no majority to name a host"


def _repeats(earlier: Corruption, found: Corruption) -> bool:
    """The same leaf differs in the replay, or soon after with nobody to blame either time."""
    if found.time - earlier.time >= REMEMBERED_SECONDS and found.step > earlier.step:
        return False
    is_same = found.step <= earlier.step or "host" not in (earlier.verdict, found.verdict)
    return is_same and not set(found.leaves).isdisjoint(earlier.leaves)


def _roll_back(status: Status, newest_step: int) -> Status:
    """Only the trainers know how far back they will go, so they may abandon the last checkpoint too."""
    control = replace(status.control, max_restore_step=max(0, newest_step), rollback_epoch=status.epoch + 1)
    return replace(status, checkpoint=None, control=control)
