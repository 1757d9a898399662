"""A launched job is stopped by suspending it. These tell how that has turned out, as of one generation of its spec."""

from reslice_operator.api.status import Status


def has_stopped(status: Status, generation: int) -> bool:
    return status.finished or (status.observed_generation == generation and status.phase == "Suspended")


def is_stop_refused(status: Status, generation: int) -> bool:
    """The checkpoint failed, so the planner keeps the slices that hold the state."""
    return status.observed_generation == generation and status.phase == "Waiting" and bool(status.control.save_error)
