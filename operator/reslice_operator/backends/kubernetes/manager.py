"""Keeps one reconciler running per job, for as long as this replica leads and its cache is complete."""

import asyncio
import hmac
import logging
from collections.abc import Iterator

from reslice_operator.api.status import Status
from reslice_operator.backends.kubernetes.backend import KubernetesBackend
from reslice_operator.backends.kubernetes.cache import Cache
from reslice_operator.backends.kubernetes.client import TRAINING_JOBS, ApiError, Kube
from reslice_operator.backends.kubernetes.election import Election
from reslice_operator.backends.kubernetes.queueing import find_stuck
from reslice_operator.backends.kubernetes.resync import resync
from reslice_operator.backends.kubernetes.settings import Settings
from reslice_operator.control.backend import Job
from reslice_operator.control.channel.mailbox import Mailbox
from reslice_operator.control.environment import Endpoint
from reslice_operator.control.reconciler import Reconciler

_log = logging.getLogger(__name__)


class Manager:
    def __init__(self, kube: Kube, settings: Settings) -> None:
        self.cache = Cache(self._wake, settings.node_signals)
        self.listed = False
        self.serving = False
        self._kube, self._settings = kube, settings
        self._endpoint = Endpoint(settings.url, (settings.tls_directory / "ca.crt").read_text())
        self._key = (settings.tls_directory / "peer.key").read_bytes()
        self._running: dict[str, tuple[Reconciler, asyncio.Task[None]]] = {}

    def mailbox_of(self, uid: str) -> Mailbox | None:
        return self._running[uid][0].mailbox if uid in self._running else None

    def statuses(self) -> Iterator[tuple[Job, Status]]:
        return (reconciler.latest for reconciler, _ in self._running.values() if reconciler.latest)

    async def run(self) -> None:
        # Planning on half a listing would make every slice look lost.
        while not await self._resync():
            await asyncio.sleep(1)
        self.listed = True
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._lead())
            tasks.create_task(self._follow_queues())
            while True:
                await asyncio.sleep(self._settings.resync_seconds)
                await self._resync()

    async def _resync(self) -> bool:
        try:
            await resync(self._kube, self.cache, self._settings.watch_namespace)
        except ApiError as error:
            _log.warning("cannot list the cluster: %s", error)
            return False
        return True

    async def _follow_queues(self) -> None:
        while True:
            await asyncio.sleep(self._settings.progress_seconds)
            try:
                self.cache.stuck = await find_stuck(self._kube, self.cache) if self.serving else {}
            except ApiError as error:
                _log.warning("cannot list Kueue's Workloads: %s", error)

    async def _lead(self) -> None:
        settings = self._settings
        election = Election(self._kube, settings.namespace, settings.lease, settings.pod_name, settings.lease_seconds)
        try:
            while True:
                await election.campaign()
                self._serve(election.leading)
                await asyncio.sleep(min(1.0, settings.lease_seconds / 5))
        finally:
            self._serve(False)
            await election.resign()

    def _serve(self, serving: bool) -> None:
        if serving == self.serving:
            return
        self.serving = serving
        _log.info("leading" if serving else "no longer leading")
        self.stop()
        for uid in list(self.cache.entries[TRAINING_JOBS]):
            self._wake(uid)

    def stop(self) -> None:
        for _, task in self._running.values():
            task.cancel()
        self._running.clear()

    def _wake(self, uid: str, urgent: bool = True) -> None:
        body = self.cache.training_job(uid)
        if body is None:
            if uid in self._running:
                self._running.pop(uid)[1].cancel()
        elif uid in self._running:
            self._running[uid][0].wake(urgent=urgent)
        elif self.serving:
            # It is derived, not stored, so that every replica and every restart gives a job the same secret.
            secret = hmac.new(self._key, uid.encode(), "sha256").hexdigest()
            backend = KubernetesBackend(body, self._kube, self.cache, self._endpoint)
            reconciler = Reconciler(backend, secret, self._settings.progress_seconds)
            self._running[uid] = reconciler, asyncio.create_task(reconciler.run())
