"""The process that runs the control loop and the channel for one launched job. The launcher restarts it if it dies."""

import asyncio
import os
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

from reslice_operator import logs
from reslice_operator.backends.local.backend import LocalBackend
from reslice_operator.backends.local.credentials import Credentials
from reslice_operator.backends.local.directory import JobDirectory
from reslice_operator.backends.local.stopping import has_stopped, is_stop_refused
from reslice_operator.control.channel.mailbox import Mailbox
from reslice_operator.control.environment import Endpoint
from reslice_operator.control.reconciler import Reconciler

_PROGRESS_SECONDS = 1.0
_POLL_SECONDS = 0.05


@dataclass
class _OneJob:
    uid: str
    mailbox: Mailbox
    serving: bool = True

    def mailbox_of(self, uid: str) -> Mailbox | None:
        return self.mailbox if uid == self.uid else None

    def was_deleted(self, uid: str) -> bool:
        return False


async def _control(directory: JobDirectory, listener: socket.socket, lifeline: int, lock: int, launcher: int) -> None:
    loop, credentials = asyncio.get_running_loop(), Credentials(directory.private)
    endpoint = Endpoint(f"https://127.0.0.1:{listener.getsockname()[1]}", credentials.ca.read_text())

    def on_exit() -> None:
        loop.call_soon_threadsafe(lambda: reconciler.wake())

    backend = LocalBackend(directory, endpoint, lifeline, lock, on_exit)
    reconciler = Reconciler(backend, credentials.peer_secret(), _PROGRESS_SECONDS)
    planning = asyncio.create_task(reconciler.run())
    await asyncio.sleep(0)  # The first plan.
    await reconciler.finish_acting()
    # The hosts have been started, and do their own imports meanwhile. Their connections wait in the listener's queue.
    from reslice_operator.control.channel.server import Channel
    from reslice_operator.control.listener import serving_on, tls_context

    channel = Channel(credentials.host_of, _OneJob(directory.job()["metadata"]["uid"], reconciler.mailbox))
    async with serving_on(channel.application(), listener, tls_context(credentials.certificate, credentials.key)):
        await _until_done(directory, backend, reconciler, launcher)
        planning.cancel()
        await reconciler.finish_acting()


async def _until_done(directory: JobDirectory, backend: LocalBackend, reconciler: Reconciler, launcher: int) -> None:
    """Passes on edits of the job. If the launcher dies, the job is stopped as it would be for Ctrl-C."""
    abandoned = False
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        if os.getppid() != launcher and not abandoned:
            abandoned = True
            directory.edit({"suspend": True})
        if not await backend.is_current():
            reconciler.wake()
        elif reconciler.latest:
            job, status = reconciler.latest
            if has_stopped(status, job.generation) and not backend.has_running_hosts:
                return
            if abandoned and is_stop_refused(status, job.generation):
                return


def main() -> None:
    directory, (listener, lifeline, lock, launcher) = JobDirectory(Path(sys.argv[1])), map(int, sys.argv[2:])
    logs.configure("INFO")
    asyncio.run(_control(directory, socket.socket(fileno=listener), lifeline, lock, launcher))


if __name__ == "__main__":
    main()
