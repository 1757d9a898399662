"""Pulls a snapshot from several donors at once. If one fails, the others serve its chunks."""

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import xxhash

from reslice._log import log
from reslice._runtimes.multicontroller.peers.connection import Connection, PeerError, with_reconnects
from reslice._runtimes.multicontroller.peers.messages import Checksum, GetChunk, GetMetadata, ListSnapshots
from reslice._runtimes.multicontroller.peers.slots import SnapshotHeader, SnapshotSlot
from reslice.protocol import Address

CHUNK = 2 << 20
_STREAMS = 4


def list_snapshots(donor: Address, secret: str, epoch: int, timeout: float) -> list[SnapshotHeader]:
    """The snapshots of a former member, once its old trainer has stopped. Empty if the host is gone."""

    def ask() -> list[SnapshotHeader]:
        with Connection.open(donor, secret, timeout) as connection:
            while (headers := connection.call(ListSnapshots(epoch=epoch)).headers) is None:
                pass
            return headers

    with suppress(PeerError):
        return with_reconnects(ask)
    return []


def pull(slot: SnapshotSlot, header: SnapshotHeader, donors: Sequence[Address], secret: str, timeout: float) -> bool:
    """Whether the slot now holds the snapshot."""
    slot.clear()
    data = slot.data(header.size)
    todo = deque(range(0, header.size, CHUNK))
    metadata: list[str] = []
    failed: set[Address] = set()
    lock = threading.Lock()

    def next_chunk() -> int | None:
        with lock:
            return todo.popleft() if todo else None

    def fetch(donor: Address) -> None:
        start = None
        try:
            with Connection.open(donor, secret, timeout) as connection:
                if not metadata:
                    metadata.append(connection.call(GetMetadata(header=header)).text)
                while (start := next_chunk()) is not None:
                    chunk = data[start : start + CHUNK]
                    connection.call(GetChunk(header=header, start=start, end=start + len(chunk)))
                    connection.receive_into(chunk)
                    if xxhash.xxh3_64_intdigest(chunk) != connection.receive(Checksum).xxh3:
                        raise PeerError("a chunk has the wrong checksum")
        finally:
            if start is not None:
                todo.append(start)

    def stream(donor: Address) -> None:
        try:
            with_reconnects(lambda: fetch(donor))
        except PeerError as error:
            log.warning("donor %s failed: %s", donor.host, error)
            failed.add(donor)

    while todo or not metadata:
        usable = [donor for donor in donors if donor not in failed]
        if not usable:
            return False
        with ThreadPoolExecutor(_STREAMS) as streams:
            list(streams.map(stream, (usable * _STREAMS)[: min(_STREAMS, max(1, len(todo)))]))
    slot.seal(header, metadata[0].encode())
    return True
