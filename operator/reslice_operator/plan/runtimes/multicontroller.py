"""MultiController: every host runs the script and reports, and each slice is created and deleted by itself."""

from collections import Counter
from dataclasses import replace

from reslice.protocol import Fault
from reslice_operator.api.epoch import Saving, Starting
from reslice_operator.api.resize import LOSSES
from reslice_operator.api.status import Slice, Status
from reslice_operator.plan.actions import Action, Create, delete_all_but
from reslice_operator.plan.capacity import fleet
from reslice_operator.plan.epochs import faults, inquiries, outcome, restarts
from reslice_operator.plan.epochs.triggers import Trigger
from reslice_operator.plan.health import backoff, checks, links, slice_states
from reslice_operator.plan.health.hosts import Health
from reslice_operator.plan.inputs import PlanInputs
from reslice_operator.plan.runtimes.base import RuntimePolicy

RECOVERY_HEAD_START = 2.0
"""A replacement waits for the survivors' first step, but at most this long. It may start on their machines."""
_IN_TRANSIT_SECONDS = 0.5
"""A heartbeat that arrives within this time of a fault may have been sent before it, by a host that is now dead."""


class MultiControllerPolicy(RuntimePolicy):
    def has_script_finished(self, inputs: PlanInputs, status: Status) -> bool:
        leaders = inputs.reporting_hosts(status, status.members[:1])[:1]
        return any(heard.report.finished for heard in inputs.heard) or any(map(outcome.left_finished_note, leaders))

    def assess(self, inputs: PlanInputs, status: Status) -> tuple[Status, Trigger | None]:
        if why := outcome.why_it_cannot_start(inputs, status):
            return outcome.finish(inputs, status, "Failed", why), None
        before = slice_states.forget_deleted(inputs, status)
        healths = {s.name: slice_states.health_of(inputs, before, s) for s in before.slices if not s.ended}
        before, awaited = checks.review(inputs, before, healths)
        for record in before.slices:
            if record.name in awaited and record.fingerprint is None and healths[record.name].verdict == "ready":
                healths[record.name] = Health("starting", awaited[record.name])
        status, lost = slice_states.update(inputs, before, healths)
        if crashed := [s for s in lost if healths[s.name].crash and _counts_as_restart(inputs, before, s)]:
            status = restarts.count(inputs, status, healths[crashed[0].name].reason)
        status = status if status.finished else inquiries.follow(inputs, status, set(awaited))
        return (status, None) if status.finished else self.judge(inputs, status)

    def judge(self, inputs: PlanInputs, status: Status) -> tuple[Status, Trigger | None]:
        if not (reported := faults.reported(inputs, status)):
            return status, None
        host, fault = reported[0]
        return faults.judge(inputs, status, host, fault, no_member_lost=no_member_lost(inputs, status, fault))

    def restock(self, inputs: PlanInputs, status: Status) -> Status:
        status = fleet.release_drained(inputs, fleet.release_if_stopped(inputs, status))
        return _match_total(inputs, status) if fleet.wants_slices(inputs, status) else status

    def actions(self, inputs: PlanInputs, status: Status) -> list[Action]:
        wanted = [s for s in status.slices if not s.ended]
        wanted = [s for s in wanted if s.uid or not backoff.is_held_back(inputs, status, s.index)]
        avoid = backoff.places_to_avoid(status, inputs.now)
        missing = [Create(record.name, avoid=avoid) for record in wanted if record.uid is None]
        is_held = (until := self.holds_back_until(inputs, status)) is not None and inputs.now < until
        return [*delete_all_but(inputs, {record.name for record in wanted}), *(() if is_held else missing)]

    def holds_back_until(self, inputs: PlanInputs, status: Status) -> float | None:
        epoch = status.control.epoch
        if isinstance(epoch, Starting) and epoch.resize and epoch.resize.cause in LOSSES:
            return epoch.resize.time + RECOVERY_HEAD_START
        return None


def _counts_as_restart(inputs: PlanInputs, status: Status, record: Slice) -> bool:
    if status.control.epoch.has_stepped and record.name not in status.members:
        return False  # The same code is training on the members, so this slice's nodes are the likelier cause.
    created = min((host.created for host in inputs.hosts(status, record)), default=inputs.now)
    return created >= int(status.control.crashed_at or 0)  # One bug takes all slices down together, and counts once.


def no_member_lost(inputs: PlanInputs, status: Status, fault: Fault) -> bool:
    """Each host proves that it survived the fault by reporting a fault of its own, or by a heartbeat after it."""
    records = {record.name: record for record in status.slices}
    if not all(name in records and records[name].alive for name in status.members):
        return False
    if links.are_in_doubt(inputs):
        return False
    draining = any(records[name].state == "Draining" for name in status.members)
    if fault.kind != "error" and draining and not isinstance(status.control.epoch, Saving):
        return False
    heard = [host.heard for host in inputs.reporting_hosts(status, status.members)]
    fault_times = [h.fault_at if h and h.report.epoch == status.epoch else None for h in heard]
    proof_from = min(time for time in fault_times if time is not None)
    if fault.kind != "hang":  # A hang began a whole deadline before it was reported.
        proof_from += _IN_TRANSIT_SECONDS
    return all(h and (time is not None or h.at >= proof_from) for h, time in zip(heard, fault_times, strict=True))


def _match_total(inputs: PlanInputs, status: Status) -> Status:
    """A draining slice does not count, so that its replacement is on its way before it goes."""
    total, members = inputs.spec.slices.total, set(status.members)
    counted = [s for s in status.slices if not s.ended and (s.state != "Draining" or inputs.is_queued(status, s))]
    uses = Counter(record.index for record in counted)
    idle = [record for record in counted if record.name not in members]
    idle.sort(key=lambda record: (record.holds_state, -uses[record.index], record.healthy, -record.index))
    surplus = {s.name for s in idle[: max(0, len(counted) - total)] if not fleet.is_needed(status, s)}
    records = list(status.ending("Released", dict.fromkeys(surplus, "the job was scaled down")).slices)
    for index in sorted(set(range(total)) - set(uses))[: max(0, total - len(counted))]:
        name, status = fleet.take_name(inputs, status)
        records.append(fleet.new_slice(name, index))
    return replace(status, slices=tuple(sorted(records, key=lambda record: record.index)))
