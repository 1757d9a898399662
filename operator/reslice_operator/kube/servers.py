"""The operator's two listeners: the channel over TLS, and probes and metrics in the clear."""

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
async def listening(kube: Kube, manager: Manager, settings: Settings) -> AsyncIterator[None]:
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(settings.tls_directory / "tls.crt", settings.tls_directory / "tls.key")
    channel = Channel(Authenticator(partial(_review, kube)), manager)
    sites = [
        (channel.application(), settings.channel_port, tls),
        (_monitoring(manager), settings.metrics_port, None),
    ]
    runners = []
    try:
        for application, port, context in sites:
            runners.append(web.AppRunner(application, access_log=None, shutdown_timeout=0.1))
            await runners[-1].setup()
            await web.TCPSite(runners[-1], settings.bind_address, port, ssl_context=context, backlog=4096).start()
        yield
    finally:
        for runner in runners:
            await runner.cleanup()
