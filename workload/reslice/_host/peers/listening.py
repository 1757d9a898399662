"""The accepting side of the connections between hosts."""

import errno
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress

from reslice._host.log import log
from reslice._host.peers.connection import Connection, PeerError
from reslice.protocol import Address

_HANDSHAKE_SECONDS = 10.0
_ACCEPT_PAUSE = 0.2


def listen(host: str) -> tuple[socket.socket, Address]:
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=4096)
    return listener, Address(host=host, port=listener.getsockname()[1])


def serve_each(listener: socket.socket, serve: Callable[[socket.socket], None], name: str) -> None:
    """Gives each connection a thread, until the listener is shut down. An error in one costs only that connection."""

    def accept() -> None:
        while True:
            try:
                threading.Thread(target=serve, args=(listener.accept()[0],), daemon=True).start()
            except (OSError, RuntimeError) as error:  # Files or threads may have run out for a while.
                if isinstance(error, OSError) and error.errno in (errno.EBADF, errno.EINVAL):
                    return
                log.warning("cannot accept a connection from another host: %s", error)
                time.sleep(_ACCEPT_PAUSE)

    threading.Thread(target=accept, name=name, daemon=True).start()


class Server(ABC):
    """Serves only those who have the job's secret."""

    def __init__(self, host: str, secret: Callable[[], str], name: str) -> None:
        self._secret = secret
        self._listener, self.address = listen(host)
        serve_each(self._listener, self._admit, name)

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _admit(self, accepted: socket.socket) -> None:
        with accepted, suppress(PeerError, OSError):
            accepted.settimeout(_HANDSHAKE_SECONDS)
            self._serve(Connection(accepted, self._secret(), is_client=False))

    @abstractmethod
    def _serve(self, connection: Connection) -> None: ...


def splice(caller: socket.socket, callee: socket.socket, *, hides_end: bool) -> None:
    """Carries bytes both ways until the caller closes. With `hides_end`, it is not told when the callee does."""

    def carry(source: socket.socket, target: socket.socket, hides_end: bool) -> None:
        with suppress(OSError):
            if target.family != socket.AF_UNIX:
                target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                with suppress(OSError):  # What the target no longer takes is dropped.
                    target.sendall(data)
        if not hides_end:
            with suppress(OSError):
                target.shutdown(socket.SHUT_RDWR)

    threading.Thread(target=carry, args=(callee, caller, hides_end), daemon=True).start()
    carry(caller, callee, hides_end=False)
