"""The one route of the channel, and everything that it refuses."""

import time
from typing import NoReturn, Protocol
from weakref import WeakKeyDictionary

from aiohttp import web
from pydantic import ValidationError

from reslice.protocol import MAX_REPORT_BYTES, SYNC_PATH, Poll, Report
from reslice_operator.api.model import first_problem
from reslice_operator.channel.identity import Authenticator, Throttle, Unavailable
from reslice_operator.channel.mailbox import Mailbox
from reslice_operator.channel.pacer import Pacer

REQUESTS_PER_SECOND = 50
REQUEST_BURST = 100


def _retry_elsewhere(text: str) -> NoReturn:
    refusal = web.HTTPServiceUnavailable(text=text)
    refusal.force_close()  # The next connection may reach the replica that leads.
    raise refusal


class Jobs(Protocol):
    serving: bool

    def mailbox_of(self, uid: str) -> Mailbox | None: ...

    def was_deleted(self, uid: str) -> bool: ...


class Channel:
    def __init__(self, authenticator: Authenticator, jobs: Jobs) -> None:
        self._authenticator, self._jobs, self._pacer = authenticator, jobs, Pacer()
        self._throttles: WeakKeyDictionary[Mailbox, dict[str, Throttle]] = WeakKeyDictionary()

    def application(self) -> web.Application:
        application = web.Application(client_max_size=MAX_REPORT_BYTES)
        application.router.add_post(SYNC_PATH, self._sync)
        return application

    async def _sync(self, request: web.Request) -> web.Response:
        if not self._jobs.serving:
            _retry_elsewhere("this replica is not leading, or has not listed the cluster yet")
        pod = await self._authenticate(request)
        try:
            poll = Poll.model_validate_json(await request.read())
        except ValidationError as error:
            raise web.HTTPBadRequest(text=first_problem(error)) from None
        # 410 makes a pod exit, so it takes having seen the deletion. A replica may merely be behind.
        if self._jobs.was_deleted(poll.report.job):
            raise web.HTTPGone(text="the job has been deleted")
        mailbox = self._jobs.mailbox_of(poll.report.job)
        if mailbox is None:
            _retry_elsewhere("this replica knows no such job")
        self._authorize(mailbox, pod, poll.report)
        self._throttle(mailbox, pod)
        mailbox.receive(pod, poll.report, time.time())
        await mailbox.wait(pod, poll.seen, self._pacer)
        self._authorize(mailbox, pod, poll.report)
        return web.Response(text=mailbox.answer(pod).model_dump_json(), content_type="application/json")

    async def _authenticate(self, request: web.Request) -> str:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        try:
            pod = await self._authenticator.pod_of(token) if scheme == "Bearer" and token else None
        except Unavailable:
            _retry_elsewhere("the token cannot be checked right now")
        if pod is None:
            raise web.HTTPUnauthorized(text="a pod's ServiceAccount token for the audience reslice.dev is needed")
        return pod

    def _authorize(self, mailbox: Mailbox, pod: str, report: Report) -> None:
        orders = mailbox.orders
        if orders is None:
            _retry_elsewhere("the job has not been planned yet")
        if pod in orders.dropped:
            raise web.HTTPGone(text=f"this pod's slice belongs to an old epoch; the job is at {orders.epoch}")
        if pod not in orders.admitted:
            raise web.HTTPForbidden(text="this pod is not a host of that job")
        if report.epoch > orders.epoch:
            raise web.HTTPConflict(text=f"epoch {report.epoch} does not exist; the job is at {orders.epoch}")
        earlier = mailbox.heard.get(pod)
        if earlier and report.sequence > earlier.report.sequence and report.epoch < earlier.report.epoch:
            raise web.HTTPConflict(text=f"epoch {report.epoch} is old; this pod was at {earlier.report.epoch}")

    def _throttle(self, mailbox: Mailbox, pod: str) -> None:
        throttles = self._throttles.setdefault(mailbox, {})
        if pod not in throttles:
            for gone in throttles.keys() - mailbox.heard.keys():
                del throttles[gone]
            throttles[pod] = Throttle(REQUESTS_PER_SECOND, REQUEST_BURST)
        if not throttles[pod].allows():
            raise web.HTTPTooManyRequests(text=f"at most {REQUESTS_PER_SECOND} requests a second")
