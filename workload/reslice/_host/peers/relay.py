"""Carries a trainer's connection to JAX's coordinator, and does not tell the trainer when the coordinator is gone.

JAX aborts a process as soon as that connection closes. So the leader's death would end every survivor before it had
rescued its state.
"""

import secrets
import socket
import time
from contextlib import suppress
from pathlib import Path

from reslice._host.peers.connection import Connection, PeerError, open_tunnel
from reslice._host.peers.listening import serve_each, splice
from reslice._host.peers.messages import OpenRelay, OpenTunnel

_COORDINATOR_START_SECONDS = 60.0


class Relay:
    def __init__(self, request: OpenRelay, secret: str, socket_directory: Path | None) -> None:
        self._request, self._secret = request, secret
        self._path = socket_directory and socket_directory / f"relay-{secrets.token_hex(4)}"
        if self._path:
            self._listener, self.address = (
                socket.create_server(str(self._path), family=socket.AF_UNIX),
                f"unix:{self._path}",
            )
        else:
            self._listener = socket.create_server(("127.0.0.1", 0))
            self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        serve_each(self._listener, self._carry, "reslice-relay")

    def close(self) -> None:
        """Its connections end when the trainer closes them."""
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        if self._path:
            self._path.unlink(missing_ok=True)

    def _connect(self) -> socket.socket:
        target, path = self._request.target, self._request.socket
        if path is None:
            return socket.create_connection((target.host, target.port))
        return open_tunnel(target, self._secret, None, OpenTunnel(socket=path))

    def _carry(self, trainer: socket.socket) -> None:
        with trainer, suppress(OSError, PeerError), self._connect() as coordinator:
            splice(trainer, coordinator, hides_end=True)


def serve_tunnel(connection: Connection, path: str) -> None:
    """The leader's end. It waits for the coordinator to listen, because gRPC would back off for a second."""
    deadline = time.monotonic() + _COORDINATOR_START_SECONDS
    with socket.socket(socket.AF_UNIX) as coordinator:
        while coordinator.connect_ex(path):
            if time.monotonic() > deadline:
                raise PeerError("the leader's coordinator has not started")
            time.sleep(0.005)
        connection.send(None)
        splice(connection.socket, coordinator, hides_end=True)
