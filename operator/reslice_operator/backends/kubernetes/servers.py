"""The operator's two listeners: the channel over TLS, and probes and metrics in the clear."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest

from reslice.protocol import AUDIENCE
from reslice_operator.api.model import Json
from reslice_operator.backends.kubernetes.client import TOKEN_REVIEWS, ApiError, Kube
from reslice_operator.backends.kubernetes.identity import TokenReviewer
from reslice_operator.backends.kubernetes.manager import Manager
from reslice_operator.backends.kubernetes.settings import Settings
from reslice_operator.control.channel.server import Channel
from reslice_operator.control.listener import serving, tls_context
from reslice_operator.metrics import JobCollector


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
    tls = tls_context(settings.tls_directory / "tls.crt", settings.tls_directory / "tls.key")
    reviewer = TokenReviewer(partial(_review, kube))
    channel = Channel(reviewer.pod_of, manager.mailbox_of, manager.cache.was_deleted, lambda: manager.serving)
    address = settings.bind_address
    async with (
        serving(channel.application(), address, settings.channel_port, tls),
        serving(_monitoring(manager), address, settings.metrics_port),
    ):
        yield
