"""The numbers of slices that a job may train on."""

from reslice_operator.api.control import Control
from reslice_operator.api.spec import Slices
from reslice_operator.api.wording import counted


def state_misfit(control: Control, size: int) -> str | None:
    """Why the state does not fit this many slices, if it does not."""
    limits = (*control.fit.size_limits, control.fit.only_size)
    reasons = (limit.reason for limit in limits if limit and size not in limit.sizes)
    return next((f"the state does not fit {counted(size, 'slice')}: {reason}" for reason in reasons), None)


def misfit(control: Control, size: int) -> str | None:
    """Why the script cannot train on this many slices, if it cannot."""
    if control.fit.divides and control.fit.divides % size:
        return f"the batch does not divide over {size} slices; try pad=True"
    if size <= control.fit.too_few:
        return f"the devices ran out of memory on {counted(control.fit.too_few, 'slice')}"
    return state_misfit(control, size)


def usable_sizes(slices: Slices, control: Control) -> tuple[int, ...]:
    return tuple(size for size in slices.allowed if not misfit(control, size))
