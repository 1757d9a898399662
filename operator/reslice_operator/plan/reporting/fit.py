"""Tells the user which of the sizes that they allow the script cannot use, and why."""

from reslice.protocol import Notice
from reslice.protocol.text import shorten
from reslice_operator.api.status import Status
from reslice_operator.api.wording import counted
from reslice_operator.plan.inputs import PlanInputs
from reslice_operator.plan.sizes import misfit, state_misfit


def why_no_size(inputs: PlanInputs, status: Status) -> str:
    control, allowed = status.control, inputs.spec.slices.allowed
    dividing = [size for size in allowed if not control.fit.divides or control.fit.divides % size == 0]
    if not dividing:
        return "no allowed number of slices divides the batch; pass pad=True to run.batches"
    reason = state_misfit(control, dividing[-1]) or misfit(control, dividing[-1])
    return f"the script can use no size that spec.slices allows; {reason}"


def notices(inputs: PlanInputs, status: Status) -> list[Notice]:
    """Warns before any failure that the job would wait for slices sooner than `min` says."""
    usable, fewest = inputs.sizes(status), min(inputs.spec.slices.allowed, default=0)
    if not usable or usable[0] == fewest:
        return []
    message = (
        f"spec.slices allows {counted(fewest, 'slice')}, but the job will wait if it has fewer than {usable[0]},"
        f" because {misfit(status.control, fewest)}"
    )
    return [Notice(reason="MinUnreachable", message=shorten(message))]
