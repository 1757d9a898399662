"""One probe of one peer.

It is judged by what the two kernels did, as TCP_INFO tells it. So an agent that is busy, stopped or waiting for the GIL
makes its link look neither broken nor slow.
"""

import errno
import math
import socket
import struct
import time
from contextlib import suppress
from typing import NamedTuple

from reslice._host.links.server import Purpose
from reslice._host.peers.connection import Connection, PeerError
from reslice.protocol import LARGE_LOST, LOST, PASSED, PROBE_BYTES, REFUSED, Address

_TCP_INFO = struct.Struct("=24xI92xQ20xI8xQ")
"""The fields `unacked`, `bytes_acked`, `min_rtt` and `delivery_rate` of Linux's `struct tcp_info`."""
_ROUND_TRIPS = 6
"""A new connection needs at most so many for a probe, however fast the link is. Distance is no fault."""
_POLL_SECONDS = 0.015
_DELAYED_ACK_SECONDS = 0.035
"""Linux may hold back the last acknowledgement for 40 ms, and the rate then includes that wait."""
_NO_ROUTE = {errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN, errno.ENETDOWN, errno.EINVAL, errno.EACCES}
"""The last two come from a blackhole route and a prohibit route."""


class Result(NamedTuple):
    outcome: str
    seconds: float | None = None


class _TcpInfo(NamedTuple):
    packets_in_flight: int
    bytes_acked: int
    round_trip_microseconds: int
    bytes_per_second: int


def _tcp_info(connected: socket.socket) -> _TcpInfo:
    """A kernel that lacks a field gives 0 for it."""
    info = connected.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    return _TcpInfo(*_TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0")))


def probe(source: str, peer: Address, secret: str, timeout: float) -> Result:
    """Each has a new connection, because an old one would still be backing off after its link has come back."""
    try:
        connected = socket.create_connection((peer.host, peer.port), timeout, (source, 0))
    except ConnectionRefusedError:
        return Result(REFUSED)
    except OSError as error:  # Any other error, such as a lack of files, says nothing about the link.
        return Result(LOST if isinstance(error, TimeoutError) or error.errno in _NO_ROUTE else PASSED)
    with connected, suppress(OSError, PeerError):
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * PROBE_BYTES)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # Drop what is unsent.
        Connection(connected, secret, is_client=True).call(Purpose(purpose="probe"))
        return _send_payload(connected, timeout)
    return Result(PASSED)  # The peer's kernel has answered. Whether its agent does is for the heartbeat to tell.


def _send_payload(connected: socket.socket, timeout: float) -> Result:
    before, began = _tcp_info(connected).bytes_acked, time.monotonic()
    size = connected.send(bytes(PROBE_BYTES))
    for _ in range(math.ceil(timeout / _POLL_SECONDS)):
        time.sleep(_POLL_SECONDS)
        if (info := _tcp_info(connected)).bytes_acked - before >= size / 2:
            break
    if info.bytes_acked == before:
        return Result(LARGE_LOST if info.packets_in_flight else PASSED)
    if not info.bytes_per_second or (not info.packets_in_flight and time.monotonic() - began > _DELAYED_ACK_SECONDS):
        return Result(PASSED)
    seconds = PROBE_BYTES / info.bytes_per_second - _ROUND_TRIPS * info.round_trip_microseconds / 1e6
    return Result(PASSED, max(0.0, seconds))
