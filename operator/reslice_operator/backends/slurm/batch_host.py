"""Requeues a job whose batch host is lost. With `--no-kill`, Slurm would end the job, or leave it running idle."""

import time
from contextlib import suppress

from reslice_operator.backends.local.directory import JobDirectory
from reslice_operator.backends.slurm import commands
from reslice_operator.backends.slurm.allocation import Allocation
from reslice_operator.plan.reporting.events import Event

_WATCHERS = 3
"""Only so many nodes watch, or a thousand would ask Slurm at once."""
_CHECK_SECONDS = 5.0
_STILL_CHECKS = 12
"""A launcher that has not touched its file through this many checks is frozen or dead."""


class BatchHostWatch:
    def __init__(self, directory: JobDirectory, allocation: Allocation, node: str) -> None:
        self._directory, self._allocation = directory, allocation
        others = [each for each in allocation.nodes if each != allocation.batch_host]
        self._watches = allocation.batch_host is not None and node in others[-_WATCHERS:]
        self._checked_at = 0.0
        self._touched: float | None = None
        self._still = 0

    def is_due(self, *, controller_answers: bool, urgent: bool) -> bool:
        if controller_answers:
            self._still = 0
        wait = 1.0 if urgent else _CHECK_SECONDS
        return self._watches and not controller_answers and time.monotonic() - self._checked_at >= wait

    def check(self) -> None:
        """The launcher's file tells a lost batch host from a broken network between it and this node."""
        self._checked_at, allocation = time.monotonic(), self._allocation
        touched = self._directory.last_sign_of_life()
        self._still, self._touched = self._still + 1 if touched == self._touched else 0, touched
        if touched is None or allocation.batch_host is None:
            return  # The launcher has left in good order.
        with suppress(commands.SlurmError):
            job = commands.show_job(allocation.job_id)
            if job.restarts != allocation.restarts or not job.can_requeue:
                return
            is_lost = commands.is_down(allocation.batch_host) or (job.is_running and self._still >= _STILL_CHECKS)
            if is_lost and allocation.may_requeue(self._directory.status()):
                commands.requeue(job)
                why = f"the batch host {allocation.batch_host} is lost"  # The job's output went with it.
                self._directory.add_event(Event("Requeued", why, warning=True), time.time())
