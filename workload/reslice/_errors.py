"""The SDK's exceptions."""

import traceback

from reslice.protocol import MAX_TEXT, Fault


class ResliceError(Exception):
    """The script, its state or its storage is not fit to go on. The message says what to do."""


class NonFiniteLoss(ResliceError):
    def __init__(self, step: int, loss: float) -> None:
        super().__init__(f"the loss of step {step} is {loss}")
        self.step = step


class IndivisibleBatch(ResliceError):
    """The batch cannot be split over this many slices. The operator answers with a smaller epoch."""


def fault_of(error: BaseException) -> Fault:
    if isinstance(error, NonFiniteLoss):
        return Fault(kind="nonfinite", message=str(error), step=error.step)
    if isinstance(error, IndivisibleBatch):
        return Fault(kind="indivisible", message=str(error))
    return Fault(kind="error", message=clipped("".join(traceback.format_exception(error))))


def clipped(text: str) -> str:
    """Text that fits a report: its end, where a traceback has the cause."""
    return text.encode(errors="backslashreplace").decode()[-MAX_TEXT:]
