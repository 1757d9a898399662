"""Carries a trainer's connection to JAX's coordinator, and does not tell the trainer when the coordinator is gone.

JAX aborts a process as soon as that connection closes. So the leader's death would end every survivor before it had
rescued its state.
"""

import socket
import threading
from contextlib import suppress

from reslice.protocol import Address


class Relay:
    def __init__(self, target: Address) -> None:
        self._target, self._listener = target, socket.create_server(("127.0.0.1", 0))
        self.address = Address(host="127.0.0.1", port=self._listener.getsockname()[1])
        threading.Thread(target=self._accept, name="reslice-relay", daemon=True).start()

    def close(self) -> None:
        """Its connections end when the trainer closes them."""
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=(self._listener.accept()[0],), daemon=True).start()

    def _carry(self, trainer: socket.socket) -> None:
        with (
            trainer,
            suppress(OSError),
            socket.create_connection((self._target.host, self._target.port)) as coordinator,
        ):
            threading.Thread(target=_forward, args=(coordinator, trainer), daemon=True).start()
            _forward(trainer, coordinator)
            coordinator.shutdown(socket.SHUT_RDWR)


def _forward(source: socket.socket, target: socket.socket) -> None:
    """Returns when the source has closed. What the target no longer takes is dropped."""
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            with suppress(OSError):
                target.sendall(data)
