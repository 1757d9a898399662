"""Answers other hosts' probes, and carries the channel of a host that cannot reach the operator itself."""

import socket
from collections.abc import Callable
from typing import Literal

from reslice._host.peers.connection import Connection, Request, open_tunnel
from reslice._host.peers.listening import Server, splice
from reslice.protocol import PROBE_BYTES, Address

_IDLE_SECONDS = 60.0


class Purpose(Request[None]):
    purpose: Literal["probe", "detour"]


class LinkServer(Server):
    def __init__(self, host: str, secret: Callable[[], str], dial_operator: Callable[[], socket.socket]) -> None:
        self._dial_operator = dial_operator
        super().__init__(host, secret, "reslice-links")

    def _serve(self, connection: Connection) -> None:
        accepted = connection.socket
        accepted.settimeout(_IDLE_SECONDS)
        if connection.receive(Purpose).purpose == "probe":
            # Below this mark the kernel makes room for the data, and acknowledges it without waiting for a read.
            accepted.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 2 * PROBE_BYTES)
            connection.send(None)
            while accepted.recv(PROBE_BYTES):  # Until the prober closes.
                pass
            return
        with self._dial_operator() as operator:
            operator.settimeout(_IDLE_SECONDS)
            connection.send(None)
            splice(accepted, operator, hides_end=False)


def open_detour(peer: Address, secret: str, timeout: float) -> socket.socket:
    """A connection to the operator through this peer. TLS runs inside it, so the peer sees no token."""
    return open_tunnel(peer, secret, timeout, Purpose(purpose="detour"))
