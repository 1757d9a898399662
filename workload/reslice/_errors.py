"""The SDK's exceptions."""

import sysconfig
import traceback
from pathlib import Path

from reslice._text import shorten
from reslice.protocol import Fault

_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), str(Path(__file__).parent))
_SUMMARY_LENGTH = 300


class ResliceError(Exception):
    """Training cannot continue because of the script, its state or its storage. The message says what to do."""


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
    return Fault(kind="error", message=clipped(describe(error)))


def describe(error: BaseException) -> str:
    """A summary line, then the traceback. The summary comes first because long messages are cut in the middle."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    place = "".join(f" at {Path(frame.filename).name}:{frame.lineno}" for frame in (own or frames)[-1:])
    summary = shorten(str(error).partition("\n")[0], _SUMMARY_LENGTH)
    return f"{type(error).__name__}{place}: {summary}\n{''.join(traceback.format_exception(error))}"


def clipped(text: str) -> str:
    """Makes the text valid UTF-8 and short enough for a report."""
    return shorten(text.encode(errors="backslashreplace").decode())
