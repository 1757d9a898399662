"""Compiled executables in an agent's memory, where they outlive trainers. The least recently used one goes first."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Collection

from reslice._host.peers.connection import Connection, PeerError
from reslice._host.peers.messages import ExecutableStatus

_MAX_EXECUTABLES = 512
"""Most are small, such as the programs that search a snapshot for NaN."""
_MAX_BYTES = 2 << 30


def digest_of(executable: bytes | bytearray) -> str:
    return hashlib.sha256(executable).hexdigest()


def receive_executable(connection: Connection, size: int, digest: str) -> bytes:
    executable = bytearray(size)
    connection.receive_into(memoryview(executable))
    if digest_of(executable) != digest:
        raise PeerError("the executable was corrupted in transit")
    return bytes(executable)


class ExecutableStore:
    def __init__(self) -> None:
        self._held: OrderedDict[str, tuple[str, bytes]] = OrderedDict()
        self._rejected: set[str] = set()
        self._lock = threading.Lock()

    def status(self, key: str) -> ExecutableStatus:
        held = self._held.get(key)
        return ExecutableStatus(digest=held[0] if held else None, rejected=key in self._rejected)

    def get(self, key: str) -> bytes:
        with self._lock:
            if key not in self._held:
                raise PeerError("this host no longer holds the executable")
            self._held.move_to_end(key)
            return self._held[key][1]

    def put(self, key: str, digest: str, executable: bytes) -> None:
        with self._lock:
            held = self._held
            held[key] = digest, executable
            while len(held) > _MAX_EXECUTABLES or sum(len(data) for _, data in held.values()) > _MAX_BYTES:
                held.popitem(last=False)

    def drop(self, key: str) -> None:
        with self._lock:
            self._held.pop(key, None)
            self._rejected.discard(key)

    def reject(self, keys: Collection[str]) -> None:
        """The next time that the ranks ask for one of these, they all compile, even if another agent holds it."""
        self._rejected.update(keys)
