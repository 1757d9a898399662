"""Goes back to an earlier state when a loss is not finite or replicas differ, and judges whether that repeats."""

from dataclasses import replace

from reslice.protocol import Fault
from reslice.protocol.text import shorten
from reslice_operator.api.control import NonFinite, Rollback
from reslice_operator.api.epoch import Training
from reslice_operator.api.health import Corruption
from reslice_operator.api.status import Status, with_control
from reslice_operator.plan.epochs import inquiries
from reslice_operator.plan.epochs.outcome import finish
from reslice_operator.plan.epochs.triggers import Trigger
from reslice_operator.plan.health import evictions
from reslice_operator.plan.health.backoff import REMEMBERED_SECONDS
from reslice_operator.plan.inputs import Member, PlanInputs

_MAX_MESSAGE = 600


def after_non_finite_loss(inputs: PlanInputs, status: Status, fault: Fault) -> tuple[Status, Trigger | None]:
    earlier, found = status.control.nonfinite, NonFinite(step=fault.step, size=len(status.members), noticed=status.step)
    # The loss of step n is computed from the state after step n - 1. A job that fails must not save that one either.
    status = _roll_back(status, fault.step - 2)
    if earlier is not None and fault.step <= earlier.step:
        meaning = "It repeats, so the data or the model is the likely cause, and not a passing fault of a host"
        return finish(inputs, status, "Failed", f"{fault.message}, again after a rollback. {meaning}"), None
    status = with_control(status, nonfinite=found)
    return status, Trigger("NonFiniteLoss", fault.message)


def note_replay(status: Status) -> Status:
    """The loss of a step has been checked once the next is committed."""
    control, found = status.control, status.control.nonfinite
    if found and isinstance(control.epoch, Training) and status.step > max(found.step, found.noticed):
        return with_control(status, nonfinite=None)
    return status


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
        message=shorten(f"{fault.message}. {_blame(inputs, culprits)}", _MAX_MESSAGE),
    )
    evicted = culprits if inputs.spec.health.corruption == "Evict" else []
    status = _roll_back(with_control(status, health=replace(notes, corruption=found)), fault.step - 1)
    if notes.corruption and _repeats(status, notes.corruption, found, evicts=bool(evicted)):
        causes = "the script gives each host its own value, or a host computes wrongly and has not been replaced"
        return finish(inputs, status, "Failed", f"{found.message}. A rollback has not cured it: either {causes}"), None
    for culprit in culprits:
        reason = f"the replicas on {culprit.host} differ from the others at step {fault.step}"
        status = evictions.convict(inputs, status, culprit.host, "SliceCorrupt", reason, evicts=bool(evicted))
    if not culprits and inputs.spec.health.corruption == "Evict" and inquiries.is_possible(inputs, status):
        status = inquiries.begin(inputs, status)
    return status, Trigger("SliceCorrupt", found.message)


def _blame(inputs: PlanInputs, culprits: list[Member]) -> str:
    if culprits:
        names = (f"{member.host} of slice {member.slice.index}" for member in culprits)
        return f"The odd one out is {', and '.join(names)}"
    if inputs.traits.has_controller:
        return "Pathways does not tell which pod has a device"
    return "There is no majority to name a host"


def _repeats(status: Status, earlier: Corruption, found: Corruption, *, evicts: bool) -> bool:
    """Replicas differ in the replay too, or the same leaf does soon after with nobody to blame either time."""
    is_same_leaf = not set(found.leaves).isdisjoint(earlier.leaves)
    if found.step <= earlier.step:
        return is_same_leaf or not evicts
    is_soon = found.time - earlier.time < REMEMBERED_SECONDS
    verdicts = status.control.health.verdicts  # A tie has a host to blame if the checks that followed it found one.
    is_settled = any(v.cause == "CheckFailed" and v.rank is not None and v.time >= earlier.time for v in verdicts)
    return is_same_leaf and is_soon and not is_settled and "host" not in (earlier.verdict, found.verdict)


def _roll_back(status: Status, newest_step: int) -> Status:
    """Only the trainers know how far back they will go, so they may abandon the last checkpoint too."""
    control = replace(status.control, rollback=Rollback(epoch=status.epoch + 1, ceiling=max(0, newest_step)))
    return replace(status, checkpoint=None, control=control)
