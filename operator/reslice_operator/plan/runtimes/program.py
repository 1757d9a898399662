"""Program: every host runs a command that knows nothing of Reslice, and that starts again from its own checkpoint."""

from dataclasses import replace
from typing import final

from reslice.protocol import Fault
from reslice_operator.api.control import Starts
from reslice_operator.api.epoch import Names, Starting
from reslice_operator.api.spec import Spec
from reslice_operator.api.status import Status, with_control
from reslice_operator.plan.actions import Action, Create, StopHost
from reslice_operator.plan.epochs import faults, progress, restarts
from reslice_operator.plan.epochs.outcome import finish
from reslice_operator.plan.epochs.triggers import Trigger
from reslice_operator.plan.health import backoff, evictions, stacks
from reslice_operator.plan.inputs import Member, PlanInputs
from reslice_operator.plan.runtimes.multicontroller import MultiControllerPolicy, no_member_lost

STARTS_IN_VAIN = 3
_ECHO_SECONDS = 3.0
"""How long an error that only tells of a lost peer waits for the error of the rank that caused it."""


@final
class ProgramPolicy(MultiControllerPolicy):
    has_sdk = False
    wraps_command = True

    def variables(self, spec: Spec) -> dict[str, str]:
        grace = (spec.template.spec.model_extra or {}).get("terminationGracePeriodSeconds")
        values = {
            "PROCESSES": spec.program.processes_per_host,
            "STEP_PATTERN": spec.program.step_pattern,
            "SAVE_SIGNAL": spec.program.save_signal,
            "GRACE_SECONDS": grace,
            "MAX_RESTARTS": spec.max_restarts,
            "GPUS": spec.shape.chips_per_host if spec.shape.kind == "gpu" else None,
        }
        return {f"RESLICE_PROGRAM_{name}": str(value) for name, value in values.items() if value is not None}

    def in_rank_order(self, status: Status, members: Names) -> Names:
        """A newcomer takes the place of a slice that has gone, so that the others keep their ranks."""
        before = status.members or (status.control.starts or Starts()).members
        kept = [name if name in members else None for name in (*before, *[None] * len(members))[: len(members)]]
        newcomers = (name for name in members if name not in kept)
        return tuple(name or next(newcomers) for name in kept)

    def has_script_finished(self, inputs: PlanInputs, status: Status) -> bool:
        reports = inputs.current_reports(status, status.members)
        return bool(reports) and all(report.finished for report in reports)

    def judge(self, inputs: PlanInputs, status: Status) -> tuple[Status, Trigger | None]:
        alive = {record.name for record in status.slices if record.alive}
        if status.control.checks.inquiry or not (status.members and alive.issuperset(status.members)):
            return status, None
        if (starts := status.control.starts or Starts()).epoch != status.epoch:
            return _start(inputs, status, starts), None
        if faults.reported(inputs, status):
            return _after_crash(inputs, status, starts)
        if why := _why_hung(inputs, status, starts):
            return _after_hang(inputs, status, starts, why)
        return status, None

    def restock(self, inputs: PlanInputs, status: Status) -> Status:
        """A slice that has left holds nothing that the next epoch needs."""
        slices = tuple(replace(s, holds_state=s.holds_state and s.name in status.members) for s in status.slices)
        return super().restock(inputs, replace(status, slices=slices))

    def actions(self, inputs: PlanInputs, status: Status) -> list[Action]:
        """A lost slice gets no grace period. Its ranks may still run, and would save over the next epoch's work."""
        lost = (host for record in status.slices if record.state == "Lost" for host in inputs.hosts(status, record))
        stops = [StopHost(host.name, host.uid) for host in lost if host.running and host.deadline is not None]
        # Before the first start, what fails is more likely the image. A pool is too much to give up for one node.
        is_sure = status.control.starts and not inputs.spec.shape.exclusive_topology
        bad = backoff.places_that_failed_twice(status, inputs.now) if is_sure else ()
        usual = super().actions(inputs, status)
        return [*(replace(each, exclude=bad) if isinstance(each, Create) else each for each in usual), *stops]


def _start(inputs: PlanInputs, status: Status, starts: Starts) -> Status:
    """A host enters an epoch only when the last one's processes are gone. Once all have, they are told the leader."""
    is_ending = any(record.state == "Draining" and record.name in status.members for record in status.slices)
    if is_ending or status.control.epoch.handover or not inputs.current_reports(status, status.members):
        return status
    furthest = max(status.step, starts.furthest if starts.in_vain else 0)
    starts = replace(
        starts, count=starts.count + 1, epoch=status.epoch, time=inputs.now, members=status.members, furthest=furthest
    )
    status = with_control(status, starts=starts)
    return status if status.reached_step else progress.resume(inputs, status, [])  # It may never print a step.


def _after_crash(inputs: PlanInputs, status: Status, starts: Starts) -> tuple[Status, Trigger | None]:
    if not (failed := faults.of_members(inputs, status)):
        return status, None
    first, fault = min(failed, key=lambda pair: (pair[1].kind == "link", pair[1].at))
    heard_at = first.host.heard and first.host.heard.fault_at
    is_echo = fault.kind == "link"
    if not no_member_lost(inputs, status, fault) or (is_echo and inputs.now - (heard_at or 0) < _ECHO_SECONDS):
        return status, None
    is_common = any(member.slice != first.slice and _gist(other) == _gist(fault) for member, other in failed)
    trigger = Trigger("Crash", f"{first.host}: {fault.message}")
    return _restart(inputs, status, starts, trigger, None if is_echo or is_common else first)


def _gist(fault: Fault) -> list[str]:
    """Its first line, without `rank N`."""
    return fault.message.partition("\n")[0].split()[2:]


def _why_hung(inputs: PlanInputs, status: Status, starts: Starts) -> str | None:
    deadlines, reports = inputs.deadlines, inputs.current_reports(status, status.members)
    stepping = [report.training for report in reports if report.training.step is not None]
    if stepping and all((training.overdue or 0) >= deadlines.step for training in stepping):
        return f"no step was printed for {max(each.overdue or 0 for each in stepping):g} s, after step {status.step}"
    limit = max(deadlines.step, deadlines.compile)
    if reports and isinstance(status.control.epoch, Starting) and inputs.now - starts.time > limit:
        return f"the program printed no step within {limit:g} s of starting again"
    return None


def _after_hang(inputs: PlanInputs, status: Status, starts: Starts, why: str) -> tuple[Status, Trigger | None]:
    """A restart ends the ranks, so it waits for their stacks. A host that is not heard meanwhile is lost, not hung."""
    status, members = stacks.update(inputs, status, hung=True), inputs.members(status)
    found = status.control.health.stacks
    if not found or found.groups is None or stacks.hang_request(status) not in status.control.health.asked:
        return status, None
    if not members or not all(member.host.heard and member.host.heard.at >= found.asked_at for member in members):
        return status, None
    culprit = None if found.culprit is None else members[found.culprit]
    return _restart(inputs, status, starts, Trigger("Hang", f"{why}. {found.summary}"), culprit)


def _restart(
    inputs: PlanInputs, status: Status, starts: Starts, trigger: Trigger, culprit: Member | None
) -> tuple[Status, Trigger | None]:
    step = max((report.training.step or 0 for report in inputs.current_reports(status, status.members)), default=0)
    # A program may print no steps, or count them afresh in each pass. Then only time shows that it has got on.
    has_lasted = inputs.now - starts.time > restarts.REFILL_SECONDS and (not step or step != starts.furthest)
    in_vain = 0 if step > starts.furthest or has_lasted else starts.in_vain + (not inputs.is_hang_drilled(status))
    status = with_control(status, starts=replace(starts, in_vain=in_vain))
    if in_vain >= STARTS_IN_VAIN:
        if culprit and (node := culprit.host.node):
            replaced = {each.node for each in evictions.recent(status, inputs.now) if each.rank == culprit.rank}
            status = evictions.acquit(status, ("Crash", "Hang"), replaced - {node.name})
        how_far = f"got no further than step {starts.furthest}" if starts.furthest else "failed before printing a step"
        return finish(inputs, status, "Failed", f"{trigger.detail}\nGiving up: {in_vain} starts {how_far}."), None
    return faults.charge(inputs, status, trigger, culprit), trigger
