"""One job's control loop: observe, plan, store the status, and only then publish directives and act."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from reslice_operator.api.health import Verdict
from reslice_operator.api.model import Json
from reslice_operator.api.status import Status
from reslice_operator.control.backend import Backend, BackendError, Job, Refused
from reslice_operator.control.channel.mailbox import Mailbox
from reslice_operator.control.node_list import NodeList
from reslice_operator.plan.actions import Action, Create
from reslice_operator.plan.observed import Obstacle
from reslice_operator.plan.planner import Plan, plan
from reslice_operator.plan.reporting.events import Event

_log = logging.getLogger(__name__)
_RETRY_SECONDS = 1.0
_BATCH_SECONDS = 0.5
_REPEAT_SECONDS = 3.0
"""A backend shows an action's effect only after a moment. Until then, the planner asks for it again."""


class Reconciler:
    def __init__(self, backend: Backend, secret: str, progress_seconds: float) -> None:
        self.mailbox = Mailbox(secret, self.wake, time.time())
        self.latest: tuple[Job, Status] | None = None
        """The job as it was last observed, and its status with the progress that has not been stored yet."""
        self._backend, self._progress_seconds = backend, progress_seconds
        self._bad_nodes = NodeList(backend.bad_nodes)
        self._woken = asyncio.Event()
        self._batch: asyncio.TimerHandle | None = None
        self._refusal: Obstacle | None = None
        self._tried: dict[Action, float] = {}
        self._acting: set[asyncio.Task[None]] = set()

    def wake(self, *, urgent: bool = True) -> None:
        """Changes that are not urgent are batched, because replacing one slice makes a dozen of them."""
        if urgent:
            self._woken.set()
        elif self._batch is None:
            self._batch = asyncio.get_running_loop().call_later(_BATCH_SECONDS, self._woken.set)

    async def run(self) -> None:
        """Runs until it is cancelled."""
        while True:
            self._woken.clear()
            if self._batch:
                self._batch.cancel()
                self._batch = None
            wake_at = await self._attempt()
            with suppress(TimeoutError):
                async with asyncio.timeout(None if wake_at is None else max(0.0, wake_at - time.time())):
                    await self._woken.wait()

    async def finish_acting(self) -> None:
        """Waits for the actions and Events of the plans so far."""
        await asyncio.gather(*self._acting)

    async def _attempt(self) -> float | None:
        """Returns when to run again. No error gets out, so that one job cannot stop the others."""
        job = None
        try:
            job = await self._backend.load()
            return await self._reconcile(job) if job else None
        except BackendError as error:
            _log.warning("%s", error, extra={"fields": _log_fields(job)})
        except Exception:
            _log.exception("the job cannot be reconciled", extra={"fields": _log_fields(job)})
        return time.time() + _RETRY_SECONDS

    async def _reconcile(self, job: Job) -> float | None:
        now = time.time()
        groups, hosts = self._backend.observe(job, self.mailbox.heard, now)
        observed = replace(
            job,
            groups=groups,
            hosts=hosts,
            listening_since=self.mailbox.listening_since,
            refusal=self._refusal,
            other_versions=self.mailbox.other_versions,
            bad_nodes=self._bad_nodes.names,
        )
        decided = plan(job.spec, observed, job.status, now, progress_seconds=self._progress_seconds)
        self._tried = {action: at for action, at in self._tried.items() if now - at < _REPEAT_SECONDS}
        actions = [action for action in decided.actions if action not in self._tried]
        if decided.status is not job.status:
            if not await self._backend.store(decided.status):
                return now
        elif actions and not await self._backend.is_current():
            return now

        self.mailbox.publish(decided.directives, job.spec.timeouts.deadlines)
        is_first, self.latest = self.latest is None and not job.status.finished, (observed, decided.live)
        verdicts = self._bad_nodes.take_news(decided.status.control.health.verdicts, now)
        if not any(isinstance(action, Create) for action in decided.actions):
            self._refusal = None
        # In the background, so that a slow request does not delay the next epoch.
        if actions or decided.events or verdicts or is_first:
            self._tried |= dict.fromkeys(actions, now)
            task = asyncio.create_task(self._act(job, decided, actions, verdicts, is_first=is_first))
            self._acting.add(task)
            task.add_done_callback(self._acting.discard)
        return min(decided.wake_at or float("inf"), now + _REPEAT_SECONDS) if decided.actions else decided.wake_at

    async def _act(
        self, job: Job, decided: Plan, actions: list[Action], verdicts: list[Verdict], *, is_first: bool
    ) -> None:
        listing = asyncio.create_task(self._bad_nodes.write(job, verdicts))
        if is_first:
            await self._bad_nodes.refresh()
        for action in actions:
            try:
                wanted = await self._bad_nodes.avoided_by(action) if isinstance(action, Create) else action
                await self._backend.perform(job, wanted)
            except BackendError as error:
                _log.warning("%s failed: %s", action, error, extra={"fields": _log_fields(job)})
                if isinstance(error, Refused):
                    self._refusal = error.obstacle
                    self.wake()
        await self._announce(job, decided.status, decided.events)
        await self._announce(job, decided.status, await listing)

    async def _announce(self, job: Job, status: Status, events: Sequence[Event]) -> None:
        for event in events:
            _log_event(job, event, status)
            await self._backend.announce(event)


def _log_fields(job: Job | None) -> Json:
    return {"namespace": job.namespace, "job": job.name} if job else {}


def _log_event(job: Job, event: Event, status: Status) -> None:
    fields = _log_fields(job) | {"reason": event.reason, "epoch": status.epoch, "step": status.step}
    if event.reason in ("Resized", "Succeeded", "Failed"):
        fields["goodput"] = status.goodput.to_json()
    if event.reason == "Resized":
        fields["resize"] = status.resizes[-1].to_json()
    _log.log(logging.WARNING if event.warning else logging.INFO, "%s", event.message, extra={"fields": fields})
