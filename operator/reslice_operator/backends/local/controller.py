"""The process that runs the control loop and the channel for one launched job. The launcher restarts it if it dies."""

import asyncio
import math
import os
import shutil
import socket
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from reslice_operator import logs
from reslice_operator.backends.local.backend import LocalBackend
from reslice_operator.backends.local.command import Command
from reslice_operator.backends.local.credentials import Credentials
from reslice_operator.backends.local.directory import JobDirectory
from reslice_operator.backends.local.stopping import has_stopped, is_stop_refused
from reslice_operator.backends.local.stored import DirectoryBackend, read_job
from reslice_operator.control.environment import Endpoint
from reslice_operator.control.reconciler import Reconciler

if TYPE_CHECKING:
    from aiohttp.web import RouteDef

_PROGRESS_SECONDS = 1.0


@dataclass(frozen=True)
class Inheritance:
    """What a controller gets from its launcher."""

    directory: JobDirectory
    credentials: Credentials
    listener: socket.socket
    lifeline: int
    lock: int
    launcher: int


Served = tuple[DirectoryBackend, Sequence["RouteDef"]]
"""A backend, and the routes that it serves beside the channel."""
MakeBackend = Callable[[Inheritance, Callable[[], None]], Served]
"""Its second argument wakes the planner, from any thread."""


def _local_backend(given: Inheritance, wake: Callable[[], None]) -> Served:
    endpoint = Endpoint(f"https://127.0.0.1:{given.listener.getsockname()[1]}", given.credentials.ca.read_text())
    return LocalBackend(given.directory, endpoint, given.lifeline, given.lock, wake), []


async def control(given: Inheritance, make_backend: MakeBackend) -> None:
    logs.configure("INFO")
    loop, directory, credentials = asyncio.get_running_loop(), given.directory, given.credentials

    def wake() -> None:
        loop.call_soon_threadsafe(lambda: reconciler.wake())

    backend, routes = make_backend(given, wake)
    reconciler = Reconciler(backend, credentials.peer_secret(), _PROGRESS_SECONDS)
    planning = asyncio.create_task(reconciler.run())
    await asyncio.sleep(0)  # The first plan.
    await reconciler.finish_acting()
    # The hosts have been started, and do their own imports meanwhile. Their connections wait in the listener's queue.
    from reslice_operator.control.channel.server import Channel
    from reslice_operator.control.listener import serving_on, tls_context

    channel = Channel(credentials.host_of, {directory.job()["metadata"]["uid"]: reconciler.mailbox}.get)
    application = channel.application()
    application.add_routes(routes)
    async with serving_on(application, given.listener, tls_context(credentials.certificate, credentials.key)):
        await _until_done(directory, backend, reconciler, given.launcher)
        planning.cancel()
        await reconciler.finish_acting()
    if os.getppid() != given.launcher and directory.overflow:
        shutil.rmtree(directory.overflow, ignore_errors=True)


async def _until_done(
    directory: JobDirectory, backend: DirectoryBackend, reconciler: Reconciler, launcher: int
) -> None:
    """Passes on edits of the job. If the launcher dies, the job is stopped as it would be for Ctrl-C."""
    abandoned, deadline = False, math.inf
    while time.monotonic() < deadline:
        await asyncio.sleep(backend.poll_seconds)
        if os.getppid() != launcher and not abandoned:
            abandoned, deadline = True, time.monotonic() + Command.of(read_job(directory.job()).spec).stop_seconds
            directory.edit({"suspend": True})
        if not await backend.is_current():
            reconciler.wake()
        elif reconciler.latest:
            job, status = reconciler.latest
            is_running = any(host.running and not (host.node and host.node.unreachable) for host in job.hosts)
            if has_stopped(status, job.generation) and not is_running:
                return
            if abandoned and is_stop_refused(status, job.generation):
                return


def inherit() -> Inheritance:
    directory, (listener, *others) = JobDirectory(*map(Path, sys.argv[1:3])), map(int, sys.argv[3:])
    return Inheritance(directory, Credentials(directory.private), socket.socket(fileno=listener), *others)


if __name__ == "__main__":
    asyncio.run(control(inherit(), _local_backend))
