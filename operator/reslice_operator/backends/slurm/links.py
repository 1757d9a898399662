"""The controller's connections to the node managers."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from aiohttp import WSMsgType, web

from reslice.protocol import MAX_REPORT_BYTES, Deadlines
from reslice_operator.backends.local.credentials import Credentials
from reslice_operator.backends.slurm.messages import NodeReport, Order, node_identity

FIRST_CONTACT_SECONDS = 120.0
"""A thousand nodes may all be importing Python from one file server."""


@dataclass
class Link:
    order: Order
    socket: web.WebSocketResponse | None = None
    report: NodeReport | None = None
    heard_at: float = 0

    @property
    def is_closed(self) -> bool:
        """A manager never closes its connection, so it has died."""
        return self.report is not None and self.socket is None


class Links:
    def __init__(self, nodes: Sequence[str], credentials: Credentials, on_change: Callable[[], None]) -> None:
        self.deadlines = Deadlines()
        self._links = {node: Link(Order()) for node in nodes}
        self._nodes = {node_identity(node): node for node in nodes}
        self._credentials, self._on_change = credentials, on_change
        self._began = self._listening_since = self._last_heard = time.time()
        self._sending: set[asyncio.Task[None]] = set()

    def __getitem__(self, node: str) -> Link:
        return self._links[node]

    def is_absent(self, node: str, now: float) -> bool:
        link = self._links[node]
        return link.is_closed or (link.report is None and now - self._began > FIRST_CONTACT_SECONDS)

    def is_unreachable(self, node: str, now: float) -> bool:
        """Silence is measured against the other nodes, so that a controller that stood still blames nobody."""
        link = self._links[node]
        silence = self._last_heard - max(link.heard_at, self._listening_since)
        return self.is_absent(node, now) or (link.report is not None and silence > self.deadlines.heartbeat)

    def give(self, orders: Mapping[str, Order]) -> None:
        for node, order in orders.items():
            link = self._links[node]
            if order != link.order:
                link.order = order
                self._sending.add(task := asyncio.create_task(self._send(link)))
                task.add_done_callback(self._sending.discard)

    async def _send(self, link: Link) -> None:
        if link.socket is not None:
            with suppress(ConnectionError):
                await link.socket.send_json(link.order.to_json())

    async def serve(self, request: web.Request) -> web.WebSocketResponse:
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if (node := self._nodes.get(await self._credentials.host_of(token) or "")) is None:
            raise web.HTTPUnauthorized(text="a node manager's own token is needed")
        link, socket = self._links[node], web.WebSocketResponse(max_msg_size=MAX_REPORT_BYTES, compress=False)
        await socket.prepare(request)
        link.socket = socket
        try:
            async for message in socket:
                if message.type == WSMsgType.TEXT and link.socket is socket:
                    self.receive(node, NodeReport.adapter().validate_json(message.data), time.time())
                    await self._send(link)
        finally:
            if link.socket is socket:
                link.socket = None
                self._on_change()
        return socket

    def receive(self, node: str, report: NodeReport, now: float) -> None:
        link = self._links[node]
        if now - self._last_heard > self.deadlines.heartbeat / 2:
            self._listening_since = now
        is_news = report != link.report or now - link.heard_at > self.deadlines.heartbeat
        link.report, link.heard_at, self._last_heard = report, now, now
        if is_news:
            self._on_change()
