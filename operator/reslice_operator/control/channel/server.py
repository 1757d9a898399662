"""The one route of the channel, and everything that it refuses."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn
from weakref import WeakKeyDictionary

from aiohttp import web
from pydantic import ValidationError

from reslice.protocol import DELETED_HEADER, MAX_REPORT_BYTES, SYNC_PATH, VERSION, Greeting, Poll, Report
from reslice_operator.api.model import first_problem
from reslice_operator.control.channel.mailbox import Mailbox
from reslice_operator.control.channel.pacer import Pacer
from reslice_operator.control.channel.throttle import Throttle

REQUESTS_PER_SECOND = 50
REQUEST_BURST = 100

Authenticate = Callable[[str], Awaitable[str | None]]
"""From a bearer token to the UID of its host, or None if it is not valid. The backend provides it."""


class Unavailable(Exception):
    """The token cannot be checked right now."""


def _retry_elsewhere(text: str) -> NoReturn:
    refusal = web.HTTPServiceUnavailable(text=text)
    refusal.force_close()  # The next connection may reach the replica that leads.
    raise refusal


def _parse(body: bytes) -> Poll | Greeting:
    try:
        return Poll.model_validate_json(body)
    except ValidationError as error:
        with suppress(ValidationError):
            if (greeting := Greeting.model_validate_json(body)).version != VERSION:
                return greeting
        raise web.HTTPBadRequest(text=first_problem(error)) from None


class Channel:
    def __init__(
        self,
        authenticate: Authenticate,
        mailbox_of: Callable[[str], Mailbox | None],
        was_deleted: Callable[[str], bool] = lambda _: False,
        is_serving: Callable[[], bool] = lambda: True,
    ) -> None:
        """Jobs are known by UID. The defaults suit a launched job, which is never deleted and has one controller."""
        self._host_of, self._mailbox_of, self._pacer = authenticate, mailbox_of, Pacer()
        self._was_deleted, self._is_serving = was_deleted, is_serving
        self._throttles: WeakKeyDictionary[Mailbox, dict[str, Throttle]] = WeakKeyDictionary()

    def application(self) -> web.Application:
        application = web.Application(client_max_size=MAX_REPORT_BYTES)
        application.router.add_post(SYNC_PATH, self._sync)
        return application

    async def _sync(self, request: web.Request) -> web.Response:
        if not self._is_serving():
            _retry_elsewhere("this replica is not leading, or has not listed the cluster yet")
        host = await self._authenticate(request)
        poll = _parse(await request.read())
        job = poll.job if isinstance(poll, Greeting) else poll.report.job
        # 410 makes a host exit, so it is sent only for a deletion that was seen. A replica may merely be behind.
        if self._was_deleted(job):
            raise web.HTTPGone(text="the job has been deleted", headers={DELETED_HEADER: "true"})
        mailbox = self._mailbox_of(job)
        if mailbox is None:
            _retry_elsewhere("this replica knows no such job")
        if isinstance(poll, Greeting):
            mailbox.receive_other_version(host, poll)
            await asyncio.sleep(mailbox.deadlines.beat)  # A host that is refused comes back at once, with a handshake.
            raise web.HTTPBadRequest(text=f"the operator speaks protocol version {VERSION}; see the job's status")
        self._authorize(mailbox, host, poll.report)
        self._throttle(mailbox, host)
        mailbox.receive(host, poll.report, time.time())
        await mailbox.wait(host, poll.seen, self._pacer)
        self._authorize(mailbox, host, poll.report)
        return web.Response(text=mailbox.answer(host).model_dump_json(), content_type="application/json")

    async def _authenticate(self, request: web.Request) -> str:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        try:
            host = await self._host_of(token) if scheme == "Bearer" and token else None
        except Unavailable:
            _retry_elsewhere("the token cannot be checked right now")
        if host is None:
            raise web.HTTPUnauthorized(text="a host's own token for the audience reslice.dev is needed")
        return host

    def _authorize(self, mailbox: Mailbox, host: str, report: Report) -> None:
        directives = mailbox.directives
        if directives is None:
            _retry_elsewhere("the job has not been planned yet")
        if host in directives.dropped:
            raise web.HTTPGone(text=f"this host's slice belongs to an old epoch; the job is at {directives.epoch}")
        if host not in directives.admitted:
            raise web.HTTPForbidden(text="this host does not belong to that job")
        if report.epoch > directives.epoch:
            raise web.HTTPConflict(text=f"epoch {report.epoch} does not exist; the job is at {directives.epoch}")
        earlier = mailbox.heard.get(host)
        if earlier and report.sequence > earlier.report.sequence and report.epoch < earlier.report.epoch:
            raise web.HTTPConflict(text=f"epoch {report.epoch} is old; this host was at {earlier.report.epoch}")

    def _throttle(self, mailbox: Mailbox, host: str) -> None:
        throttles = self._throttles.setdefault(mailbox, {})
        if host not in throttles:
            for gone in throttles.keys() - mailbox.heard.keys():
                del throttles[gone]
            throttles[host] = Throttle(REQUESTS_PER_SECOND, REQUEST_BURST)
        if not throttles[host].allows():
            raise web.HTTPTooManyRequests(text=f"at most {REQUESTS_PER_SECOND} requests a second")
