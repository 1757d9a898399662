"""One job's serial loop: observe, plan, store the status, and only then publish and act."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass

from pydantic import ValidationError

from reslice_operator.api.model import Json, first_problem, format_time, parse_time
from reslice_operator.api.spec import Spec
from reslice_operator.api.status import Status
from reslice_operator.channel.mailbox import Mailbox
from reslice_operator.kube import effects
from reslice_operator.kube.cache import Cache
from reslice_operator.kube.client import TRAINING_JOBS, ApiError, Kube
from reslice_operator.manifests.trainer import Endpoint, Owner, queue_labels
from reslice_operator.metrics import JobStatus
from reslice_operator.plan.actions import Action, Create
from reslice_operator.plan.events import Event
from reslice_operator.plan.observed import Observed
from reslice_operator.plan.planner import Plan, plan

_log = logging.getLogger(__name__)
_RETRY = 1.0
_SOON = 0.5
_REPEAT_AFTER = 3.0
"""The cache shows an action's effect only after a moment. Until then the planner asks for it again."""


@dataclass(frozen=True)
class Services:
    kube: Kube
    cache: Cache
    endpoint: Endpoint
    progress_seconds: float


@dataclass(frozen=True)
class _Stored:
    body: Json
    owner: Owner
    spec: Spec
    status: Status


def owner_of(body: Json) -> Owner:
    metadata = body["metadata"]
    created = parse_time(metadata["creationTimestamp"])
    return Owner(metadata["name"], metadata["namespace"], metadata["uid"], created, queue_labels(metadata))


class Reconciler:
    def __init__(self, uid: str, secret: str, services: Services) -> None:
        self._uid, self._services = uid, services
        self._woken = asyncio.Event()
        self._soon: asyncio.TimerHandle | None = None
        self.mailbox = Mailbox(secret, self.wake, time.time())
        self.latest: JobStatus | None = None
        self._stored: _Stored | None = None
        self._refusal: str | None = None
        self._complaint: str | None = None
        self._tried: dict[Action, float] = {}
        self._chores: set[asyncio.Task[None]] = set()

    def wake(self, *, urgent: bool = True) -> None:
        """Replacing a slice changes a dozen objects, which need not each be a write of the status."""
        if urgent:
            self._woken.set()
        elif self._soon is None:
            self._soon = asyncio.get_running_loop().call_later(_SOON, self._woken.set)

    async def run(self) -> None:
        while (body := self._services.cache.training_job(self._uid)) is not None:
            self._woken.clear()
            if self._soon:
                self._soon.cancel()
                self._soon = None
            wake_at = await self._attempt(body)
            with suppress(TimeoutError):
                async with asyncio.timeout(None if wake_at is None else max(0.0, wake_at - time.time())):
                    await self._woken.wait()

    async def _attempt(self, body: Json) -> float | None:
        """Whatever goes wrong stays with this job."""
        owner = owner_of(body)
        try:
            return None if "deletionTimestamp" in body["metadata"] else await self._reconcile(body)
        except ValidationError as error:
            await self._reject(owner, first_problem(error))
            return None
        except ApiError as error:
            _log.warning("%s/%s: %s", owner.namespace, owner.name, error)
        except Exception:
            _log.exception("%s/%s cannot be reconciled", owner.namespace, owner.name)
        return time.time() + _RETRY

    async def _reconcile(self, body: Json) -> float | None:
        stored = self._parse(body)
        owner = stored.owner
        jobsets, pods = self._services.cache.holdings(owner.uid, owner.namespace, self.mailbox.heard)
        observed = Observed(
            name=owner.name,
            uid=owner.uid,
            generation=body["metadata"]["generation"],
            created=owner.created,
            jobsets=jobsets,
            pods=pods,
            listening_since=self.mailbox.listening_since,
            refusal=self._refusal,
        )
        now = time.time()
        decided = plan(stored.spec, observed, stored.status, now, progress_seconds=self._services.progress_seconds)
        self._tried = {action: at for action, at in self._tried.items() if now - at < _REPEAT_AFTER}
        actions = [action for action in decided.actions if action not in self._tried]
        if not await self._commit(stored, decided, confirm=bool(actions)):
            return now
        self.mailbox.publish(decided.orders, stored.spec.timeouts.deadlines)
        self.latest = JobStatus(owner.namespace, owner.name, decided.live)
        if not any(isinstance(action, Create) for action in decided.actions):
            self._refusal = None
        if actions or decided.events:  # A slow request must not hold up the job's next epoch.
            self._tried |= dict.fromkeys(actions, now)
            chore = asyncio.create_task(self._act(stored, decided, actions))
            self._chores.add(chore)
            chore.add_done_callback(self._chores.discard)
        return min(decided.wake_at or float("inf"), now + _REPEAT_AFTER) if decided.actions else decided.wake_at

    def _parse(self, body: Json) -> _Stored:
        if self._stored is None or self._stored.body is not body:
            spec, status = Spec.model_validate(body["spec"]), Status.model_validate(body.get("status", {}))
            self._stored = _Stored(body, owner_of(body), spec, status)
        return self._stored

    async def _commit(self, stored: _Stored, decided: Plan, *, confirm: bool) -> bool:
        """Whether the plan was made from the job as it really is, and is now stored."""
        kube, cache, metadata = self._services.kube, self._services.cache, stored.body["metadata"]
        path = TRAINING_JOBS.path(metadata["namespace"], metadata["name"])
        if decided.status is not stored.status:
            try:
                body = await kube.request("PUT", f"{path}/status", stored.body | {"status": decided.status.to_json()})
            except ApiError as error:
                if error.status not in (404, 409):
                    raise
            else:
                cache.put(TRAINING_JOBS, body)
                return True
        elif not confirm:
            return True
        fresh = await kube.get(path)
        if fresh is None or fresh["metadata"]["uid"] != self._uid:
            cache.drop(TRAINING_JOBS, self._uid)
            return False
        cache.put(TRAINING_JOBS, fresh)
        return decided.status is stored.status and fresh["metadata"]["resourceVersion"] == metadata["resourceVersion"]

    async def _act(self, stored: _Stored, decided: Plan, actions: list[Action]) -> None:
        kube = self._services.kube
        for action in actions:
            try:
                await effects.perform(kube, action, stored.spec, stored.owner, self._services.endpoint)
            except ApiError as error:
                _log.warning("%s/%s: %s failed: %s", stored.owner.namespace, stored.owner.name, action, error)
                if isinstance(action, Create) and error.status:
                    # The message names the JobSet, and each slice's has another name.
                    self._refusal = str(error).replace(action.name, stored.owner.name)[:1000]
                    self.wake()
        for event in decided.events:
            await effects.announce(kube, stored.owner, event, decided.status)

    async def _reject(self, owner: Owner, problem: str) -> None:
        """The CRD and this operator disagree about the resource. It is left alone, with a condition."""
        if problem == self._complaint:
            return
        self._complaint = problem
        message = f"the operator cannot read this job: {problem}"
        await effects.announce(self._services.kube, owner, Event("Unreadable", message, warning=True), Status())
        condition = {"type": "Degraded", "status": "True", "reason": "Unreadable", "message": message}
        since = {"lastTransitionTime": format_time(int(time.time()))}
        patch = {"status": {"message": message, "conditions": [condition | since]}}
        with suppress(ApiError):
            await self._services.kube.request(
                "PATCH", f"{TRAINING_JOBS.path(owner.namespace, owner.name)}/status", patch
            )
