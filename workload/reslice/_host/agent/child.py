"""A child of the agent: the user's own command line again, first as a standby and then as the trainer."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path

from reslice._host.agent.machine import inputs
from reslice._host.agent.processes import ProcessTree, oom_kills
from reslice._host.assignment import DESCRIPTORS, READY, Assignment, Order
from reslice._host.log import log

_KILL_TIMEOUT = 60.0
_DEFAULT_ENVIRONMENT = {
    "PYTHONUNBUFFERED": "1",  # A resize ends a trainer with SIGKILL.
    "PYTHONHASHSEED": "0",  # Or sets would be in another order on each host, and in each epoch.
}
# The kernel kills the child when the agent dies, however it dies. preexec_fn is unsafe beside threads.
_DIE_WITH_PARENT = (
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 9); "
    "os.getppid() == int(sys.argv[1]) and os.execv(sys.argv[2], sys.argv[2:])"
)


class Child:
    """Start it from the main thread: it is tied to the life of the thread that starts it."""

    def __init__(
        self,
        number: int,
        command: Sequence[str],
        directory: Path,
        slots: Sequence[int],
        notify: Callable[[inputs.Input], None],
    ) -> None:
        """`slots` are the descriptors of the snapshot slots. `notify` is called from other threads."""
        self._number, self._notify = number, notify
        self._has_exited, self._oom_kills = False, oom_kills()
        self._link, theirs = Pipe()
        descriptors = [theirs.fileno(), *slots]
        with theirs:
            self._tree = ProcessTree(
                [sys.executable, "-IS", "-c", _DIE_WITH_PARENT, str(os.getpid()), *command],
                {**_DEFAULT_ENVIRONMENT, **os.environ, DESCRIPTORS: ",".join(map(str, descriptors))},
                cwd=directory,
                pass_fds=descriptors,
            )
        self._process, self.pid = self._tree.leader, self._tree.leader.pid
        self._listener = threading.Thread(target=self._listen, name="reslice-listener", daemon=True)
        self._reaper = threading.Thread(target=self._reap, name="reslice-reaper", daemon=True)
        self._listener.start()
        self._reaper.start()

    def _listen(self) -> None:
        with suppress(OSError, EOFError):
            while True:
                sent = self._link.recv()
                self._notify(
                    inputs.StandbyReady(self._number) if sent == READY else inputs.TrainerEvent(self._number, sent)
                )

    def _reap(self) -> None:
        code = self._process.wait()
        with suppress(OSError), socket.socket(fileno=os.dup(self._link.fileno())) as link:
            link.shutdown(socket.SHUT_RD)  # A forked data loader may still hold the other end.
        self._listener.join()
        self._link.close()
        self._has_exited = True
        out_of_memory = code == -signal.SIGKILL and oom_kills() > self._oom_kills
        self._notify(inputs.ChildExited(self._number, code, out_of_memory))
        self._tree.end()

    def send(self, message: Assignment | Order) -> None:
        with suppress(OSError):  # If the child has died, `_reap` reports that.
            self._link.send(message)

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def end(self, grace: float = 0) -> None:
        """Returns when it and all that it started are gone: the accelerators are free, and nothing writes to a slot."""
        if grace:
            self._process.terminate()
            self._reaper.join(grace)
        if not self._has_exited:
            self._tree.kill()
            self._process.kill()
        self._reaper.join(_KILL_TIMEOUT)
        if self._reaper.is_alive():  # A driver or a mount is stuck. Giving up the pod gets the slice replaced.
            log.error("giving up this host, because the trainer is still alive after SIGKILL")
            os._exit(128 + signal.SIGKILL)
