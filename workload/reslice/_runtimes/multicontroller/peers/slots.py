"""Snapshot memory that outlives trainers: memfds, which the agent owns and each trainer inherits.

A slot is a page with its header, the arrays' bytes, then the metadata. The header is cleared before a write and
set after it, so a trainer that is killed at any moment leaves a whole snapshot or none.
"""

import mmap
import os
import struct
import threading
from typing import Literal

import numpy as np
import xxhash

from reslice.protocol import Message

_LENGTH = struct.Struct("=I")
_DATA = mmap.ALLOCATIONGRANULARITY


class SnapshotHeader(Message):
    format: Literal[1] = 1
    step: int
    layout: str
    """A digest of which shards these are. Hosts with the same layout can stand in for each other."""
    size: int
    metadata_size: int
    suspect: bool = False
    """A leaf has lately turned non-finite."""
    rollback_epoch: int = 0
    """The history that it belongs to: that which the rollback in this epoch began."""


class SnapshotSlot:
    def __init__(self, descriptor: int | None = None) -> None:
        # Not /dev/shm, which has 64 MB in a container.
        self.descriptor = os.memfd_create("reslice-snapshot") if descriptor is None else descriptor
        self._map: mmap.mmap | None = None
        self._touched = 0
        self._lock = threading.Lock()

    @property
    def header(self) -> SnapshotHeader | None:
        page = os.pread(self.descriptor, 1024, 0).ljust(_LENGTH.size, b"\0")
        (length,) = _LENGTH.unpack_from(page)
        return SnapshotHeader.model_validate_json(page[_LENGTH.size :][:length]) if length else None

    def clear(self) -> None:
        os.pwrite(self.descriptor, _LENGTH.pack(0), 0)

    def seal(self, header: SnapshotHeader, metadata: bytes) -> None:
        encoded = header.model_dump_json().encode()
        self.clear()
        os.pwrite(self.descriptor, metadata, _DATA + header.size)
        os.pwrite(self.descriptor, encoded, _LENGTH.size)
        os.pwrite(self.descriptor, _LENGTH.pack(len(encoded)), 0)

    def extras(self, header: SnapshotHeader) -> bytes:
        return os.pread(self.descriptor, header.metadata_size, _DATA + header.size)

    def data(self, size: int) -> memoryview:
        """With its pages in place, so that a copy runs at full speed."""
        view = self._view(size)
        if self._touched < size:  # Not MAP_POPULATE: it can hold the interpreter's lock, for seconds at 100 GB.
            np.frombuffer(view, np.uint8)[:: mmap.PAGESIZE].max()
            self._touched = size
        return view

    def checksum(self, size: int, start: int, end: int) -> int:
        """Of one chunk. A donor touches no more than it serves."""
        return xxhash.xxh3_64_intdigest(self._view(size)[start:end])

    def _view(self, size: int) -> memoryview:
        """The slot never shrinks."""
        with self._lock:
            if self._map is None or len(self._map) < size:
                if os.fstat(self.descriptor).st_size <= _DATA + size:
                    os.ftruncate(self.descriptor, _DATA + size + 1)
                self._map = mmap.mmap(self.descriptor, size + 1, offset=_DATA)
            return memoryview(self._map)[:size]

    def send(self, socket_descriptor: int, start: int, end: int) -> None:
        while start < end:
            start += os.sendfile(socket_descriptor, self.descriptor, _DATA + start, end - start)
