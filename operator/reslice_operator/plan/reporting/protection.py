"""The condition Protected: whether the state would survive in memory if a slice were lost now."""

from reslice_operator.api.status import Status
from reslice_operator.api.wording import counted
from reslice_operator.plan.inputs import PlanInputs

Fact = tuple[bool | None, str, str]
"""Whether a condition holds, or None if that is unknown, with its reason and its message."""
_UNPROTECTED = {
    "Copying": "the first snapshot on these slices is still being copied",
    "OneSlice": "there is no other slice to keep a copy of the state",
    "NoSnapshots": "the state is sharded across slices and has no snapshots; see the Event ShardedAcrossSlices",
}


def protection(inputs: PlanInputs, status: Status) -> Fact | None:
    """None for a job that has yet to report on it."""
    before = next((c for c in status.conditions if c.type == "Protected"), None)
    if not status.finished:
        for host in inputs.reporting_hosts(status, status.members[:1])[:1]:
            report = host.heard.report if host.heard else None
            if report and report.epoch == status.epoch and (found := report.training.protection):
                if found.slices:
                    return True, found.reason, f"the state survives the loss of any {counted(found.slices, 'slice')}"
                return False, found.reason, _UNPROTECTED.get(found.reason, "")
            if report is None and before and status.phase == "Running":  # The operator has just restarted.
                return {"True": True, "False": False}.get(before.status), before.reason, before.message
    return (None, status.phase, "") if before else None
