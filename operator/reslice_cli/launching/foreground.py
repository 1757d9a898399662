"""Stays in the foreground while a launched job runs, and turns Ctrl-C into a checkpoint."""

import queue
import signal
import time
from contextlib import suppress

from reslice_cli import CliError
from reslice_cli.launching.following import Follower, say
from reslice_operator.api.status import Status
from reslice_operator.backends.local.launcher import Launcher
from reslice_operator.backends.local.stopping import is_stop_refused

_RETRY_SECONDS = 30.0
_MAX_CONTROLLER_ERRORS = 3


def _catch_signals() -> "queue.SimpleQueue[int]":
    received: queue.SimpleQueue[int] = queue.SimpleQueue()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup must keep its meaning.
            signal.signal(number, lambda number, _: received.put(number))
    return received


def run(launcher: Launcher) -> int:
    """Returns the exit code."""
    directory = launcher.directory
    signals, follower, status = _catch_signals(), Follower(directory), directory.status()
    stopped_by, stop_generation, errors, retry_at = signal.SIGTERM.value, None, 0, 0.0
    with launcher:
        while (code := launcher.controller_exit_code()) != 0:
            if code is not None:
                errors += code > 0
                if errors >= _MAX_CONTROLLER_ERRORS:
                    raise CliError(f"the controller keeps failing; see {directory.controller_log}")
                if code != -signal.SIGTERM:  # Slurm sends that to every process, even one that is still starting.
                    say("The controller has died. A new one continues from the stored status.")
                launcher.start_controller()
            reason = launcher.tend(status, stopping=stop_generation is not None)
            if reason and time.monotonic() > retry_at:
                say(f"Checkpointing, then stopping, because {reason}.")
                stop_generation = directory.edit({"suspend": True})
            with suppress(queue.Empty):
                stopped_by = signals.get(timeout=launcher.poll_seconds)
                if stop_generation is None:
                    hint = " Press Ctrl-C again to stop at once, without a checkpoint." * (stopped_by == signal.SIGINT)
                    say(f"Checkpointing, then stopping.{hint}")
                    stop_generation = directory.edit({"suspend": True})
                elif stopped_by == signal.SIGINT:
                    break
            status = follower.show_news()
            if stop_generation and is_stop_refused(status, stop_generation):
                say("The checkpoint failed, so training goes on. Press Ctrl-C to try again, or twice to stop anyway.")
                directory.edit({"suspend": False})
                stop_generation, retry_at = None, time.monotonic() + _RETRY_SECONDS
    return _conclude(follower.show_news(), stopped_by)


def _conclude(status: Status, stopped_by: int) -> int:
    if status.finished:
        say(f"{status.phase} at step {status.step}: {status.message}")
        return int(status.phase == "Failed")
    when = f"at step {status.step}" + ("" if status.phase == "Suspended" else " or a little later")
    if status.checkpoint:
        say(f"Stopped {when}. The last checkpoint is of step {status.checkpoint.step}. The same command continues.")
    else:
        say(f"Stopped {when}. This job has made no checkpoint, so the same command begins where it began.")
    return 128 + stopped_by
