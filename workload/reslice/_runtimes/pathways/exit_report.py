"""Reports how the script ended. The exit code of the head's container may be that of a shell around it."""

import atexit
import os
import sys
from typing import ClassVar

from reslice._control import events
from reslice._control.channel import Channel
from reslice._errors import fault_of

_FLUSH_SECONDS = 5.0


class ExitReporter:
    _latest: ClassVar["ExitReporter"]
    """If the script calls another elastic function, only the last one reports that it has finished."""

    def __init__(self, channel: Channel) -> None:
        self.forced_exit = False
        """The head has told the script to exit."""
        self.is_shutting_down = False
        """Python has begun to shut down."""
        self._channel, self._process = channel, os.getpid()
        self._earlier_error = _uncaught_error()
        ExitReporter._latest = self
        atexit.register(self._report)

    def _report(self) -> None:
        """What follows `main()` in the script is part of the job, so this waits for the end of the process."""
        self.is_shutting_down = True
        progress, error = self._channel.progress, _uncaught_error()
        if os.getpid() != self._process or self is not ExitReporter._latest:
            return
        if progress.current.phase != "returned" or self.forced_exit:
            return
        if error is not None and error is not self._earlier_error:
            progress.apply(events.Faulted(fault=fault_of(error)))
        else:
            progress.announce(finished=True)
        self._channel.flush(_FLUSH_SECONDS)


def _uncaught_error() -> BaseException | None:
    """Python records it before it calls `sys.excepthook`, which the script may have replaced."""
    error: BaseException | None = getattr(sys, "last_value", None)
    return error
