"""Snapshot memory that outlives trainers: memfds, which the agent owns and each trainer inherits.

A slot holds one page for the header, then a share of the arrays, then the `Contents`. The header is cleared before a
write and set after it, so a trainer that is killed at any moment leaves a complete share or none.
"""

import mmap
import os
import struct
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter

from reslice._host.memory_file import memory_file

RESCUE_SLOTS = 2
"""An agent has these after the slots of its snapshots."""
_PREFIX = struct.Struct("=?I")
"""Whether the snapshot is acknowledged, and the length of its header."""
_DATA_OFFSET = mmap.ALLOCATIONGRANULARITY
_SLACK = 1 << 20
COPY_THREADS = 4
"""One thread neither fills the memory bus nor faults pages in as fast as they can be written."""
_PAGES_FOR_A_THREAD = 4096

Identity = tuple[int, int, str]


@dataclass(frozen=True, kw_only=True)
class SnapshotHeader:
    step: int
    epoch: int
    """The epoch that cut the state into these pieces. Pieces from two epochs are never mixed."""
    geometry: str
    """The digest of its `Geometry`."""
    positions: tuple[int, ...]
    """The places in the mesh of the devices whose share this is."""
    size: int
    is_backup: bool = False
    """It is another slice's share, and has only the blocks that span slices."""
    is_part: bool = False
    """The snapshot has pieces that only their own slice and its backups hold."""
    base: Identity | None = None
    """An earlier snapshot, which has the leaves that this one leaves out because they have not changed since."""
    is_suspect: bool = False
    """A leaf has recently become NaN or infinite."""
    rollback_epoch: int = 0
    """The epoch of the last rollback before it was taken, which tells it from snapshots of abandoned steps."""
    acknowledged: bool = field(default=False, compare=False)
    """Every host has its share and its backups."""
    checksum: int | None = field(default=None, compare=False)
    """Only a rescued share has one, because its replicas were not compared on the devices."""

    @property
    def identity(self) -> Identity:
        """The same for all shares and backups of one snapshot."""
        return self.step, self.epoch, self.geometry


class Contents(NamedTuple):
    """What it takes to make a state of the shares, as JSON."""

    geometry: str
    metadata: str


_STORED = TypeAdapter(tuple[SnapshotHeader, int, int])
"""The header, and the lengths of the two parts of the contents."""


class SnapshotSlot:
    def __init__(self, descriptor: int | None = None) -> None:
        # A file in /dev/shm would not do, because a container has only 64 MB there.
        self.descriptor = memory_file("reslice-snapshot") if descriptor is None else descriptor
        self._map: mmap.mmap | None = None
        self._touched = 0
        self._lock = threading.Lock()

    def _read(self) -> tuple[SnapshotHeader, int, int] | None:
        page = os.pread(self.descriptor, _DATA_OFFSET, 0).ljust(_PREFIX.size, b"\0")
        acknowledged, length = _PREFIX.unpack_from(page)
        if not length:
            return None
        header, *lengths = _STORED.validate_json(page[_PREFIX.size :][:length])
        return replace(header, acknowledged=acknowledged), lengths[0], lengths[1]

    @property
    def header(self) -> SnapshotHeader | None:
        stored = self._read()
        return stored[0] if stored else None

    def contents(self, header: SnapshotHeader) -> Contents | None:
        """None if the slot holds something else by now."""
        stored = self._read()
        if stored is None or stored[0] != header:
            return None
        _, first, second = stored
        data = os.pread(self.descriptor, first + second, _DATA_OFFSET + header.size)
        return Contents(data[:first].decode(), data[first:].decode()) if self.header == header else None

    def clear(self) -> None:
        os.pwrite(self.descriptor, _PREFIX.pack(False, 0), 0)

    def seal(self, header: SnapshotHeader, contents: Contents) -> None:
        geometry, metadata = (part.encode() for part in contents)
        encoded = _STORED.dump_json((header, len(geometry), len(metadata)))
        self.clear()
        os.pwrite(self.descriptor, geometry + metadata, _DATA_OFFSET + header.size)
        os.pwrite(self.descriptor, encoded, _PREFIX.size)
        os.pwrite(self.descriptor, _PREFIX.pack(header.acknowledged, len(encoded)), 0)
        self._free_beyond(header.size + len(geometry) + len(metadata))

    def acknowledge(self) -> None:
        """Writes one byte, so the header is never missing meanwhile."""
        os.pwrite(self.descriptor, bytes([True]), 0)

    def free(self) -> None:
        self.clear()
        self._free_beyond(0)

    @property
    def allocated(self) -> int:
        return os.fstat(self.descriptor).st_blocks * 512

    def _free_beyond(self, size: int) -> None:
        """Shares shrink when a job grows. The file keeps its length, because other processes have it mapped."""
        start, status = _DATA_OFFSET * (1 - -size // _DATA_OFFSET), os.fstat(self.descriptor)
        if min(status.st_size, status.st_blocks * 512) > start + _SLACK:
            self._touched = min(self._touched, size)
            with suppress(OSError), mmap.mmap(self.descriptor, status.st_size - start, offset=start) as rest:
                rest.madvise(mmap.MADV_REMOVE)

    def data(self, size: int) -> memoryview:
        """Faults the pages in first, so that a copy runs at full speed."""
        view = self.view(size)
        if self._touched < size:  # MAP_POPULATE can hold the GIL, which takes seconds at 100 GB.
            pages = np.frombuffer(view, np.uint8)[:: mmap.PAGESIZE]
            with ThreadPoolExecutor(COPY_THREADS) as threads:
                list(threads.map(np.max, np.array_split(pages, 1 + len(pages) // _PAGES_FOR_A_THREAD)))
            self._touched = size
        return view

    def view(self, size: int) -> memoryview:
        """Faults nothing in, so that a donor touches no more pages than it serves."""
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


def slot_with(slots: Sequence[SnapshotSlot], header: SnapshotHeader) -> SnapshotSlot | None:
    return next((slot for slot in slots if slot.header == header), None)
