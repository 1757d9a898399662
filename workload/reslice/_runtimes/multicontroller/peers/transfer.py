"""Pulls a snapshot from several donors at once. The chunks of one that fails go to the others."""

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import xxhash

from reslice._log import log
from reslice._runtimes.multicontroller.peers.connection import Connection, PeerError, redialling
from reslice._runtimes.multicontroller.peers.slots import SnapshotHeader, SnapshotSlot
from reslice.protocol import Address

CHUNK = 2 << 20
_STREAMS = 4


def inventory(donor: Address, secret: str, epoch: int, timeout: float) -> list[SnapshotHeader]:
    """What a host that is no longer a member holds, once its old trainer has stopped. Nothing, if it is gone."""

    def ask() -> list[SnapshotHeader]:
        with Connection.dial(donor, secret, timeout) as wire:
            while (headers := wire.call("inventory", epoch=epoch)["headers"]) is None:
                pass
            return [SnapshotHeader.model_validate(header) for header in headers]

    with suppress(PeerError):
        return redialling(ask)
    return []


def pull(slot: SnapshotSlot, header: SnapshotHeader, donors: Sequence[Address], secret: str, timeout: float) -> bool:
    """Whether the slot now holds the snapshot."""
    slot.clear()
    data, wanted = slot.data(header.size), header.model_dump()
    todo = deque(range(0, header.size, CHUNK))
    metadata: list[str] = []
    failed: set[Address] = set()
    lock = threading.Lock()

    def take() -> int | None:
        with lock:
            return todo.popleft() if todo else None

    def fetch(donor: Address) -> None:
        start = None
        try:
            with Connection.dial(donor, secret, timeout) as wire:
                if not metadata:
                    metadata.append(wire.call("extras", header=wanted)["extras"])
                while (start := take()) is not None:
                    chunk = data[start : start + CHUNK]
                    wire.call("chunk", header=wanted, start=start, end=start + len(chunk))
                    wire.receive_into(chunk)
                    if xxhash.xxh3_64_intdigest(chunk) != wire.receive()["checksum"]:
                        raise PeerError("a chunk has the wrong checksum")
        finally:
            if start is not None:
                todo.append(start)

    def stream(donor: Address) -> None:
        try:
            redialling(lambda: fetch(donor))
        except PeerError as error:
            log.warning("donor %s failed: %s", donor.host, error)
            failed.add(donor)

    while todo or not metadata:
        left = [donor for donor in donors if donor not in failed]
        if not left:
            return False
        with ThreadPoolExecutor(_STREAMS) as streams:
            list(streams.map(stream, (left * _STREAMS)[: min(_STREAMS, max(1, len(todo)))]))
    slot.seal(header, metadata[0].encode())
    return True
