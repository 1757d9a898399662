"""Snapshot memory that outlives trainers: memfds, which the agent owns and each trainer inherits.

A slot holds one page for the header, then the arrays' bytes, then the metadata. The header is cleared before a write
and set after it, so a trainer that is killed at any moment leaves a complete snapshot or none.
"""

import mmap
import os
import struct
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash
from pydantic import TypeAdapter

_LENGTH = struct.Struct("=I")
_DATA_OFFSET = mmap.ALLOCATIONGRANULARITY


@dataclass(frozen=True, kw_only=True)
class SnapshotHeader:
    step: int
    layout: str
    """A digest of which shards these are. Hosts with the same layout can use each other's snapshots."""
    size: int
    metadata_size: int
    suspect: bool = False
    """A leaf has recently become NaN or infinite."""
    rollback_epoch: int = 0
    """The epoch of the last rollback before it was taken, which tells it from snapshots of abandoned steps."""


_HEADER = TypeAdapter(SnapshotHeader)


class SnapshotSlot:
    def __init__(self, descriptor: int | None = None) -> None:
        # A file in /dev/shm would not do, because a container has only 64 MB there.
        self.descriptor = os.memfd_create("reslice-snapshot") if descriptor is None else descriptor
        self._map: mmap.mmap | None = None
        self._touched = 0
        self._lock = threading.Lock()

    @property
    def header(self) -> SnapshotHeader | None:
        page = os.pread(self.descriptor, 1024, 0).ljust(_LENGTH.size, b"\0")
        (length,) = _LENGTH.unpack_from(page)
        return _HEADER.validate_json(page[_LENGTH.size :][:length]) if length else None

    def clear(self) -> None:
        os.pwrite(self.descriptor, _LENGTH.pack(0), 0)

    def seal(self, header: SnapshotHeader, metadata: bytes) -> None:
        encoded = _HEADER.dump_json(header)
        self.clear()
        os.pwrite(self.descriptor, metadata, _DATA_OFFSET + header.size)
        os.pwrite(self.descriptor, encoded, _LENGTH.size)
        os.pwrite(self.descriptor, _LENGTH.pack(len(encoded)), 0)

    def metadata(self, header: SnapshotHeader) -> bytes:
        return os.pread(self.descriptor, header.metadata_size, _DATA_OFFSET + header.size)

    def data(self, size: int) -> memoryview:
        """Faults the pages in first, so that a copy runs at full speed."""
        view = self._view(size)
        if self._touched < size:  # MAP_POPULATE can hold the GIL, which takes seconds at 100 GB.
            np.frombuffer(view, np.uint8)[:: mmap.PAGESIZE].max()
            self._touched = size
        return view

    def checksum(self, size: int, start: int, end: int) -> int:
        """Reads only this chunk, so that a donor faults in no more pages than it serves."""
        return xxhash.xxh3_64_intdigest(self._view(size)[start:end])

    def _view(self, size: int) -> memoryview:
        """The slot never shrinks."""
        with self._lock:
            if self._map is None or len(self._map) < size:
                if os.fstat(self.descriptor).st_size <= _DATA_OFFSET + size:
                    os.ftruncate(self.descriptor, _DATA_OFFSET + size + 1)
                self._map = mmap.mmap(self.descriptor, size + 1, offset=_DATA_OFFSET)
            return memoryview(self._map)[:size]

    def send(self, socket_descriptor: int, start: int, end: int) -> None:
        while start < end:
            start += os.sendfile(socket_descriptor, self.descriptor, _DATA_OFFSET + start, end - start)


def headers_of(slots: Sequence[SnapshotSlot]) -> list[SnapshotHeader]:
    return [header for slot in slots if (header := slot.header)]
