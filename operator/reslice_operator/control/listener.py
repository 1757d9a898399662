"""Serves an aiohttp application to thousands of hosts that may all connect at once."""

import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web

_ACCEPTS_PER_TURN = 8
"""libuv accepts one connection per descriptor in each turn of the loop, and a busy loop turns slowly."""
_BACKLOG = 256
"""It is short, or time would go to handshakes with hosts that have already given up waiting."""


def tls_context(certificate: Path, key: Path) -> ssl.SSLContext:
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate, key)
    tls.num_tickets = 0  # No host resumes a session.
    return tls


@asynccontextmanager
async def serving(
    application: web.Application, address: str, port: int, tls: ssl.SSLContext | None = None
) -> AsyncIterator[int]:
    """Yields the port, which the system chooses if `port` is 0."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((address, port), family=family) as listener:
        async with serving_on(application, listener, tls):
            yield listener.getsockname()[1]


@asynccontextmanager
async def serving_on(
    application: web.Application, listener: socket.socket, tls: ssl.SSLContext | None
) -> AsyncIterator[None]:
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        for _ in range(_ACCEPTS_PER_TURN):
            await web.SockSite(runner, listener.dup(), ssl_context=tls, backlog=_BACKLOG).start()
        yield
    finally:
        await runner.cleanup()
