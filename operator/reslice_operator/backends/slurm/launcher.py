"""The launcher inside an allocation: it keeps a manager on each node, and knows when the job must leave."""

import os
import shutil
import signal
import time
from contextlib import suppress
from typing import IO, Self

from reslice_operator.api.spec import Spec
from reslice_operator.api.status import Status
from reslice_operator.backends.local.command import Command
from reslice_operator.backends.local.directory import JobDirectory
from reslice_operator.backends.local.launcher import Launcher
from reslice_operator.backends.slurm import commands, network
from reslice_operator.backends.slurm.allocation import Allocation, Layout, saved_step, scratch
from reslice_operator.backends.slurm.commands import SlurmJob
from reslice_operator.backends.slurm.steps import OwnNode, Steps
from reslice_operator.backends.slurm.task import Task
from reslice_operator.control.backend import BackendError
from reslice_operator.plan.sizes import usable_sizes

_ASK_SECONDS = 60.0
_TOUCH_SECONDS = 2.0
_MAX_MARGIN_SECONDS = 300.0
_OVERTIME_SECONDS = 15.0
"""Half of the default `KillWait`, for which a job outlives its time limit."""


def address_for(job: SlurmJob, interface: str | None) -> str:
    """By default the job uses the network by which Slurm reaches its nodes."""
    if interface:
        return network.interface_address(interface)
    own = os.environ.get("SLURMD_NODENAME", job.batch_host)
    other = next((node for node in job.nodes if node != own), job.nodes[0])
    if job.is_shown:
        return network.address_toward(commands.node_address(other))
    with suppress(BackendError):  # A node's name need not be a host name.
        return network.address_toward(other)
    return network.address_toward(os.environ.get("SLURM_LAUNCH_NODE_IPADDR", "127.0.0.1"))


def gpu_options(job: SlurmJob) -> list[str]:
    """By itself, a step asks for all of the job's `--gpus`, however few its nodes, or for one `--gpus-per-task`."""
    if len(job.gpu_shares) > 1:
        raise BackendError("the allocation's nodes have different numbers of GPUs; ask for them with --gpus-per-node")
    return [f"--gres=gpu:{count}" for count in job.gpu_shares if count]


def reason_to_leave(job: SlurmJob, nodes_needed: int, now: float) -> str | None:
    """What Slurm itself has to say."""
    if job.is_preempted:
        return "the job is being preempted"
    if job.ends and now > job.ends - min(_MAX_MARGIN_SECONDS, (job.ends - job.started) / 4):
        return "the time limit is near"
    if job.is_running and len(job.nodes) < nodes_needed:
        return f"the allocation has {len(job.nodes)} of the {nodes_needed} nodes that the job needs"
    return None


def seconds_to_leave(job: SlurmJob, spec: Spec, now: float) -> float:
    """A warning comes early so that a long save can finish. But a job that is stuck must still be requeued."""
    most = max(Command.of(spec).stop_seconds, spec.timeouts.step_seconds + spec.timeouts.save_seconds)
    return most if job.ends is None or job.is_preempted else min(most, max(0, job.ends - now) + _OVERTIME_SECONDS)


class SlurmLauncher(Launcher):
    controller_module = f"{__package__}.controller"
    poll_seconds = 0.25
    second_sigterm_kills = False
    """Slurm sends one when a preemption's grace time begins and one when it ends, and then kills the job itself."""

    def __init__(
        self, directory: JobDirectory, lock: IO[bytes], job_id: str, interface: str | None, task: Task | None = None
    ) -> None:
        self._job_id, self._interface, self._task = job_id, interface, task
        self.job, self._asked_at = self._show_job(), time.time()
        super().__init__(directory, lock, address_for(self.job, interface))
        self._steps = (
            OwnNode(directory) if task else Steps(directory, gpu_options(self.job), single=commands.isolates_steps())
        )
        self._warned = False
        self._touched_at = 0.0
        self._short_since: float | None = None
        self.left_because: str | None = None

    def _show_job(self) -> SlurmJob:
        return self._task.show_job() if self._task else commands.show_job(self._job_id)

    def _prepare(self, port: int) -> None:
        directory, status = self.directory, self.status
        earlier = Allocation.read(directory)
        self.allocation = Allocation(
            job_id=self._job_id,
            restarts=self.job.restarts,
            step=self._task.step if self._task else None,
            began=time.time(),
            nodes=self.job.nodes,
            batch_host=self.job.batch_host,
            host=self._address,
            port=port,
            interface=self._interface,
            saved_step=saved_step(status),
            fruitless=earlier.fruitless_by(status) if earlier and earlier.job_id == self._job_id else 0,
        )
        if self._task:  # A task that is waiting to join must not take an earlier command's for its own.
            directory.allocation_file.unlink(missing_ok=True)
        for stale in (directory.slices, scratch(directory)):
            shutil.rmtree(stale, ignore_errors=True)
            stale.mkdir(exist_ok=True)
        directory.sign_of_life.touch()
        self.allocation.write(directory)

    def __enter__(self) -> Self:
        signal.signal(signal.SIGUSR1, lambda *_: setattr(self, "_warned", True))
        super().__enter__()
        self._steps.start(self.job.nodes)
        return self

    def ask_slurm(self) -> None:
        self._asked_at = time.time()
        with suppress(commands.SlurmError):  # The job outlasts a Slurm controller that is away.
            self.job = self._show_job()

    def seconds_to_leave(self) -> float:
        return seconds_to_leave(self.job, self.spec, time.time())

    def tend(self, *, stopping: bool) -> str | None:
        status, now = self.status, time.time()
        if now - self._touched_at > _TOUCH_SECONDS:
            if Allocation.read(self.directory) not in (None, self.allocation):
                raise BackendError("the job has gone on in another allocation")
            self._touched_at = now
            with suppress(OSError):
                self.directory.sign_of_life.touch()
        if stopping or status.finished:
            return None
        layout = Layout.read(self.directory)
        due = self._steps.due(layout.absent, now)
        if due or now - self._asked_at > _ASK_SECONDS:
            self.ask_slurm()
        self.left_because = self._reason_to_leave(status, layout, now)
        if self.left_because is None and (ours := [node for node in due if node in self.job.nodes]):
            self._steps.start(ours)
        elif self._steps.have_all_ended and not (layout.absent or status.epoch):
            raise BackendError("srun has ended before the job began; its output above says why")
        return self.left_because

    def _reason_to_leave(self, status: Status, layout: Layout, now: float) -> str | None:
        spec = self.spec
        needed = min(usable_sizes(spec.slices, status.control), default=spec.slices.min) * spec.shape.hosts
        if reason := reason_to_leave(self.job, needed, now):
            return reason
        if self._warned or layout.warned:
            return "the job got SIGUSR1"
        if layout.usable is None or layout.usable >= needed:
            self._short_since = None
        elif self._short_since is None:
            self._short_since = now
        elif now - self._short_since > 2 * spec.timeouts.heartbeat_seconds:  # A node may yet come back.
            return f"{layout.usable} of the {needed} nodes that the job needs are healthy"
        return None

    def _dismiss_hosts(self) -> None:
        with suppress(OSError):
            if Allocation.read(self.directory) == self.allocation:
                self.directory.sign_of_life.unlink()

    def _end_hosts(self) -> None:
        self._dismiss_hosts()
        self._steps.end()
