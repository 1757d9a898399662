"""The operator's two listeners: the channel over TLS, and probes and metrics in the clear."""

import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest

from reslice.protocol import AUDIENCE
from reslice_operator.api.model import Json
from reslice_operator.channel.identity import Authenticator
from reslice_operator.channel.server import Channel
from reslice_operator.kube.client import TOKEN_REVIEWS, ApiError, Kube
from reslice_operator.kube.manager import Manager
from reslice_operator.metrics import JobCollector
from reslice_operator.settings import Settings

_ACCEPTS_PER_TURN = 8
"""libuv accepts one connection per descriptor in each turn of the loop, and a busy operator turns slowly."""
_BACKLOG = 256
"""Short, or the operator would spend itself on handshakes with pods that have tired of waiting."""


async def _review(kube: Kube, token: str) -> Json | None:
    try:
        review = await kube.request("POST", TOKEN_REVIEWS.path(), {"spec": {"token": token, "audiences": [AUDIENCE]}})
    except ApiError:
        return None
    return dict(review["status"])


def _monitoring(manager: Manager) -> web.Application:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(JobCollector(manager.statuses))

    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def ready(_: web.Request) -> web.Response:
        return web.Response(text="ok") if manager.listed else web.Response(status=503, text="still listing")

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    application = web.Application()
    application.add_routes([web.get("/healthz", alive), web.get("/readyz", ready), web.get("/metrics", metrics)])
    return application


@asynccontextmanager
async def serving(
    application: web.Application, address: str, port: int, tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with socket.create_server((address, port), family=family) as listener:
            for _ in range(_ACCEPTS_PER_TURN):
                await web.SockSite(runner, listener.dup(), ssl_context=tls, backlog=_BACKLOG).start()
        yield
    finally:
        await runner.cleanup()


@asynccontextmanager
async def listening(kube: Kube, manager: Manager, settings: Settings) -> AsyncIterator[None]:
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(settings.tls_directory / "tls.crt", settings.tls_directory / "tls.key")
    tls.num_tickets = 0  # No pod resumes a session.
    channel = Channel(Authenticator(partial(_review, kube)), manager)
    address = settings.bind_address
    async with (
        serving(channel.application(), address, settings.channel_port, tls),
        serving(_monitoring(manager), address, settings.metrics_port),
    ):
        yield
