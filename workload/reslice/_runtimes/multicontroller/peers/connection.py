"""Connections between a job's hosts. Every message is JSON, signed with the job's secret."""

import errno
import hmac
import json
import secrets
import socket
import struct
import time
from collections.abc import Callable
from typing import Any, Self, TypeVar

from reslice.protocol import Address

T = TypeVar("T")
_GREETING = b"reslice-peer-4\n"
_NONCE = 16
_SIGNATURE = 32
_LENGTH = struct.Struct("!I")
_MOST_BYTES = 64 << 20
_KEEP_ALIVE_SECONDS = 15
"""A connection to the board is idle for most of an epoch. Only a probe shows that the other side has dropped it."""
_REDIAL_PAUSES = (0, 0.05, 0.2, 0.5, 1)
_STABLE_SECONDS = 5.0
HANDSHAKE_SECONDS = 10.0


class PeerError(Exception):
    """Another host is gone, has moved on, or is not who it should be."""


class ConnectionLost(PeerError):
    """The connection broke, which does not show that the other host is gone."""


def redialling(exchange: Callable[[], T]) -> T:
    """Repeats an exchange whose connection broke. It must dial by itself, and be safe to repeat.

    A dead agent refuses the new connection, so its loss is still noticed at once.
    """
    failures = 0
    while True:
        started = time.monotonic()
        try:
            return exchange()
        except ConnectionLost:
            if time.monotonic() - started > _STABLE_SECONDS:  # A wait of days may be interrupted many times.
                failures = 0
            if failures == len(_REDIAL_PAUSES):
                raise
            time.sleep(_REDIAL_PAUSES[failures])
            failures += 1


def _failure(what: str, error: OSError) -> PeerError:
    """The caller's own timeout is final. The kernel's, after unanswered probes, counts as a broken connection."""
    broken = isinstance(error, ConnectionError) and not isinstance(error, ConnectionRefusedError)
    return (ConnectionLost if broken or error.errno == errno.ETIMEDOUT else PeerError)(f"{what}: {error}")


class Connection:
    def __init__(self, connection: socket.socket, secret: str, *, dialled: bool) -> None:
        """Each side proves that it has the secret before anything else is read from it."""
        self.socket = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEP_ALIVE_SECONDS)
        ours = _GREETING + secrets.token_bytes(_NONCE)
        self.send_bytes(ours)
        theirs = self._read(len(ours))
        if not secret or not theirs.startswith(_GREETING):
            raise PeerError("the other side does not speak this protocol; all hosts need the same version of reslice")
        # A key for each direction of each connection, and a counter, so that nothing can be replayed.
        self._out = hmac.digest(secret.encode(), bytes([dialled]) + ours + theirs, "sha256")
        self._in = hmac.digest(secret.encode(), bytes([not dialled]) + theirs + ours, "sha256")
        self._sent = self._received = 0
        self.send_bytes(hmac.digest(self._out, b"hello", "sha256"))
        if not hmac.compare_digest(self._read(_SIGNATURE), hmac.digest(self._in, b"hello", "sha256")):
            raise PeerError("the other side does not belong to this job")

    @classmethod
    def dial(cls, address: Address, secret: str, timeout: float | None) -> Self:
        try:
            connection = socket.create_connection((address.host, address.port), timeout)
        except OSError as error:
            raise _failure(f"cannot reach {address.host}", error) from error
        try:
            return cls(connection, secret, dialled=True)
        except PeerError:
            connection.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    def send(self, **message: Any) -> None:
        body = json.dumps(message).encode()
        self._sent += 1
        self.send_bytes(_LENGTH.pack(len(body)) + body + _sign(self._out, self._sent, body))

    def receive(self) -> dict[str, Any]:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        if length > _MOST_BYTES:
            raise PeerError(f"a message of {length} bytes is too long")
        data = self._read(length + _SIGNATURE)
        self._received += 1
        if not hmac.compare_digest(data[length:], _sign(self._in, self._received, data[:length])):
            raise PeerError("a message was altered on its way")
        message: dict[str, Any] = json.loads(data[:length])
        if "refused" in message:
            raise PeerError(message["refused"])
        return message

    def call(self, op: str, **arguments: Any) -> dict[str, Any]:
        self.send(op=op, **arguments)
        return self.receive()

    def send_bytes(self, data: bytes | memoryview) -> None:
        """Unsigned: the message that announces them carries their checksum."""
        try:
            self.socket.sendall(data)
        except OSError as error:
            raise _failure("the connection broke", error) from error

    def receive_into(self, buffer: memoryview) -> None:
        try:
            while buffer:
                count = self.socket.recv_into(buffer, 0, socket.MSG_WAITALL)
                if not count:
                    raise ConnectionLost("the other side has hung up")
                buffer = buffer[count:]
        except OSError as error:
            raise _failure("the connection broke", error) from error

    def _read(self, count: int) -> bytes:
        buffer = bytearray(count)
        self.receive_into(memoryview(buffer))
        return bytes(buffer)


def _sign(key: bytes, number: int, body: bytes) -> bytes:
    return hmac.digest(key, number.to_bytes(8) + body, "sha256")
