"""Connections between a job's hosts. Every message is JSON, signed with the job's secret.

A Program's agent uses this too, and its image need not have NumPy.
"""

import errno
import hmac
import json
import secrets
import socket
import struct
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, Generic, Self, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from reslice.protocol import Address

T = TypeVar("T")

VERSION = 12
_GREETING = f"reslice-peer-{VERSION}\n".encode()
_NONCE_BYTES = 16
_SIGNATURE_BYTES = 32
_LENGTH = struct.Struct("!I")
_MAX_MESSAGE_BYTES = 64 << 20
_KEEP_ALIVE_SECONDS = 15
"""A connection to the leader is idle for most of an epoch. Only a probe shows that the other side has dropped it."""
_RECONNECT_PAUSES = (0, 0.05, 0.2, 0.5, 1)
_STABLE_SECONDS = 5.0


class PeerMessage(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Request(PeerMessage, Generic[T]):
    """`T` is the type of its reply."""


class Refusal(PeerMessage):
    """May come in place of any reply."""

    refused: str


class PeerError(Exception):
    """Another host is gone, has moved to a later epoch, or does not belong to this job."""


class ConnectionLost(PeerError):
    """The connection broke, but the other host may still be alive."""


def _peer_error(what: str, error: OSError) -> PeerError:
    """The caller's own timeout is final. The kernel's, after unanswered probes, counts as a broken connection."""
    broken = isinstance(error, ConnectionError) and not isinstance(error, ConnectionRefusedError)
    return (ConnectionLost if broken or error.errno == errno.ETIMEDOUT else PeerError)(f"{what}: {error}")


class Connection:
    def __init__(self, connected: socket.socket, secret: str, *, is_client: bool) -> None:
        """Each side proves that it has the secret before anything else is read from it."""
        self.socket = connected
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEP_ALIVE_SECONDS)
        ours = _GREETING + secrets.token_bytes(_NONCE_BYTES)
        self.send_bytes(ours)
        theirs = self._read(len(ours))
        if not secret or not theirs.startswith(_GREETING):
            raise PeerError("the other side does not speak this protocol; all hosts need the same version of reslice")
        # Each direction of each connection has its own key and counter, so that no message can be replayed.
        self._send_key = hmac.digest(secret.encode(), bytes([is_client]) + ours + theirs, "sha256")
        self._receive_key = hmac.digest(secret.encode(), bytes([not is_client]) + theirs + ours, "sha256")
        self._sent = self._received = 0
        self.send_bytes(hmac.digest(self._send_key, b"hello", "sha256"))
        if not hmac.compare_digest(self._read(_SIGNATURE_BYTES), hmac.digest(self._receive_key, b"hello", "sha256")):
            raise PeerError("the other side does not belong to this job")

    @classmethod
    def open(cls, address: Address, secret: str, timeout: float | None) -> Self:
        try:
            connected = socket.create_connection((address.host, address.port), timeout)
        except OSError as error:
            raise _peer_error(f"cannot reach {address.host}", error) from error
        try:
            return cls(connected, secret, is_client=True)
        except PeerError:
            connected.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    def call(self, request: Request[T], payload: bytes = b"") -> T:
        self.send(request)
        if payload:
            self.send_bytes(payload)
        base: Any = type(request).__base__
        reply: type[T] = base.__pydantic_generic_metadata__["args"][0]
        return self.receive(reply)

    def send(self, message: object) -> None:
        # Pydantic's own JSON would turn a NaN in a vote into null.
        body = json.dumps([type(message).__name__, _adapter(Any).dump_python(message)]).encode()
        self._sent += 1
        self.send_bytes(_LENGTH.pack(len(body)) + body + _sign(self._send_key, self._sent, body))

    def receive(self, expected: type[T], *others: type[T]) -> T:
        """A message names its type, which tells it from the others that may come."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        if length > _MAX_MESSAGE_BYTES:
            raise PeerError(f"a message of {length} bytes is too long")
        data = self._read(length + _SIGNATURE_BYTES)
        self._received += 1
        if not hmac.compare_digest(data[length:], _sign(self._receive_key, self._received, data[:length])):
            raise PeerError("a message was corrupted in transit")
        name, fields = json.loads(data[:length])
        named: list[type] = [Refusal, *others]
        kind = next((kind for kind in named if kind.__name__ == name), expected)
        try:
            message: T = _adapter(kind).validate_python(fields)
        except ValidationError as error:
            raise PeerError(f"the other side sent an unexpected message: {error}") from error
        if isinstance(message, Refusal):
            raise PeerError(message.refused)
        return message

    def send_bytes(self, data: bytes | memoryview) -> None:
        """The bytes are not signed, so a signed message must carry their checksum."""
        try:
            self.socket.sendall(data)
        except OSError as error:
            raise _peer_error("the connection broke", error) from error

    def receive_into(self, buffer: memoryview) -> None:
        try:
            while buffer:
                count = self.socket.recv_into(buffer, 0, socket.MSG_WAITALL)
                if not count:
                    raise ConnectionLost("the other side closed the connection")
                buffer = buffer[count:]
        except OSError as error:
            raise _peer_error("the connection broke", error) from error

    def _read(self, count: int) -> bytes:
        buffer = bytearray(count)
        self.receive_into(memoryview(buffer))
        return bytes(buffer)


class Client:
    """Talks to one agent, from any thread. It keeps its connections, as a new one costs more than a request does."""

    def __init__(self, agent: Address, secret: str, timeout: float | None) -> None:
        self._agent, self._secret, self._timeout = agent, secret, timeout
        self._idle: deque[Connection] = deque()

    def __del__(self) -> None:
        self._close_idle()

    def _close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().socket.close()

    def call(self, request: Request[T]) -> T:
        return self.exchange(lambda connection: connection.call(request))

    def exchange(self, talk: Callable[[Connection], T]) -> T:
        """Starts over if the connection breaks, so `talk` must be safe to repeat.

        A dead agent refuses the new connection, so its failure is still noticed at once.
        """
        failures = 0
        while True:
            started = time.monotonic()
            try:
                return self._exchange_once(talk)
            except ConnectionLost:
                if time.monotonic() - started > _STABLE_SECONDS:  # A wait of days may be interrupted many times.
                    failures = 0
                if failures == len(_RECONNECT_PAUSES):
                    raise
                time.sleep(_RECONNECT_PAUSES[failures])
                failures += 1

    def _exchange_once(self, talk: Callable[[Connection], T]) -> T:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = Connection.open(self._agent, self._secret, self._timeout)
        try:
            result = talk(connection)
        except BaseException:
            connection.socket.close()
            self._close_idle()  # Whatever broke this connection has probably broken them too.
            raise
        self._idle.append(connection)
        return result


def open_tunnel(agent: Address, secret: str, timeout: float | None, request: Request[None]) -> socket.socket:
    """After the reply to this request, the connection carries another protocol's bytes."""
    with Connection.open(agent, secret, timeout) as connection:
        connection.call(request)
        return connection.socket.dup()


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _sign(key: bytes, number: int, body: bytes) -> bytes:
    return hmac.digest(key, number.to_bytes(8) + body, "sha256")
