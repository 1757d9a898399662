"""Runs one host's command as a container would: when it ends, so does everything that it started.

It outlives the controller, and leaves the exit code in a file for the next one. It is run as a script, with only the
standard library, so that it starts in a few milliseconds.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

STOP = signal.SIGTERM
"""Is passed on to the command, which is killed when its grace period is over."""
KILL = signal.SIGALRM

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_descendants() -> None:
    """Call `adopt_orphans` first. Children in this process's own session, such as a shell's `tee`, are spared."""
    while children := _children_in_other_sessions():
        for child in children:
            with suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)
        for child in children:
            with suppress(ChildProcessError):
                os.waitpid(child, 0)


def _children_in_other_sessions() -> list[int]:
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):
            _, parent, _, session, *_ = (process / "stat").read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid() and int(session) != os.getsid(0):
                found.append(int(process.name))
    return found


def _publish(path: Path, number: int) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(str(number))
    partial.replace(path)


def _run(directory: Path, grace: int, lifeline: int, command: list[str]) -> int:
    try:
        process = subprocess.Popen(
            command, start_new_session=True, preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        )
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127

    def stop(*_: object) -> None:
        signal.signal(STOP, signal.SIG_IGN)  # A repeated request must not extend the grace period.
        os.kill(process.pid, signal.SIGTERM)
        signal.alarm(max(1, grace))

    def stop_when_abandoned() -> None:
        os.read(lifeline, 1)  # Returns when both the launcher and the controller are gone.
        signal.pthread_kill(threading.main_thread().ident or 0, STOP)

    signal.signal(STOP, stop)
    signal.signal(KILL, lambda *_: os.kill(process.pid, signal.SIGKILL))
    threading.Thread(target=stop_when_abandoned, daemon=True).start()
    _publish(directory / "supervisor-pid", os.getpid())
    _publish(directory / "pid", process.pid)
    # The command is left unreaped, so that its ID cannot go to another process while the handlers may still use it.
    while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)) and ended.si_pid != process.pid:
        os.waitpid(ended.si_pid, 0)
    for number in (STOP, KILL):
        signal.signal(number, signal.SIG_IGN)
    code = process.wait()
    return 128 - code if code < 0 else code


def main() -> None:
    directory, grace, lifeline, *command = sys.argv[1:]
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # Slurm sends its warning to every process.
    adopt_orphans()
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        # Hosts share the cores. gloo's I/O thread would preempt the holder of a lock and then spin on it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    code = _run(Path(directory), int(grace), int(lifeline), command)
    kill_descendants()
    _publish(Path(directory) / "exit-code", code)


if __name__ == "__main__":
    main()
