"""Starts the node managers as steps of the allocation, and starts one again on a node that has lost its own."""

import math
import subprocess
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress

from reslice_operator.backends.local.directory import JobDirectory

_OPTIONS = (
    "--job-name=reslice",
    "--ntasks-per-node=1",
    # The step goes on without a node that fails, and without a task that ends.
    "--no-kill",
    "--kill-on-bad-exit=0",
    "--wait=0",
    # Each task has all of its node, even beside an earlier step.
    "--whole",
    "--overlap",
    "--cpu-bind=none",
    "--mpi=none",
    "--export=ALL",
    "--input=none",
)
_STEPS = 4
_FIRST_WAIT_SECONDS = 2.0
"""Slurm may be about to take the node away, and its dead processes are still being cleaned up."""
_MAX_WAIT_SECONDS = 300.0
_EXIT_SECONDS = 3.0


class Steps:
    def __init__(self, directory: JobDirectory) -> None:
        self._directory = directory
        self._running: list[subprocess.Popen[bytes]] = []
        self._tries: dict[str, tuple[float, float]] = {}
        """For each absent node, when to try next, and how long to wait after that."""

    @property
    def have_all_ended(self) -> bool:
        self._running = [srun for srun in self._running if srun.poll() is None]
        return not self._running

    def start(self, nodes: Sequence[str]) -> None:
        """A step dies with its srun. So there are several, and one's death leaves others that hold the state."""
        size = math.ceil(len(nodes) / _STEPS)
        for first in range(0, len(nodes), size):
            self._start_step(nodes[first : first + size])

    def _start_step(self, nodes: Sequence[str]) -> None:
        where = f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", f"--nodelist={','.join(nodes)}"
        task = sys.executable, "-P", "-m", f"{__package__}.node_manager", str(self._directory.root)
        command = ["srun", *_OPTIONS, *where, *task]
        self._running.append(subprocess.Popen(command, stdout=sys.stderr, start_new_session=True))

    def due(self, absent: Collection[str], now: float) -> list[str]:
        """The nodes to try now. Each try doubles the wait for the next."""
        self._tries = {
            node: self._tries.get(node, (now + _FIRST_WAIT_SECONDS, 2 * _FIRST_WAIT_SECONDS)) for node in absent
        }
        due = {node: wait for node, (at, wait) in self._tries.items() if at <= now}
        self._tries |= {node: (now + wait, min(2 * wait, _MAX_WAIT_SECONDS)) for node, wait in due.items()}
        return list(due)

    def end(self) -> None:
        """The managers end by themselves. If one does not, srun passes SIGTERM on to it as SIGKILL."""
        for _ in range(2):
            with suppress(subprocess.TimeoutExpired):
                for srun in self._running:
                    srun.wait(_EXIT_SECONDS)
            for srun in self._running:
                srun.terminate()
