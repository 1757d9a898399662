"""What an agent serves to the job's other hosts: its board, its snapshots, and executables."""

import hashlib
import socket
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from reslice._runtimes.multicontroller.peers.connection import HANDSHAKE_SECONDS, Connection, PeerError
from reslice._runtimes.multicontroller.peers.rendezvous import Reader, Rendezvous
from reslice._runtimes.multicontroller.peers.slots import SnapshotHeader, SnapshotSlot
from reslice.protocol import Address

_MOST_EXECUTABLES = 32
_MOST_EXECUTABLE_BYTES = 2 << 30


class PeerServer:
    def __init__(self, host: str, slots: Sequence[SnapshotSlot], secret: Callable[[], str]) -> None:
        self.rendezvous = Rendezvous()
        self._slots, self._secret = slots, secret
        self._executables: OrderedDict[str, tuple[str, bytes]] = OrderedDict()
        self._failed_executables: set[str] = set()
        self._lock = threading.Lock()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, backlog=4096)
        self.address = Address(host=host, port=self._listener.getsockname()[1])
        threading.Thread(target=self._accept, name="reslice-peers", daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def reject_executables(self, keys: Collection[str]) -> None:
        """The next time that the ranks ask for one of these, they all compile, whoever still holds it."""
        self._failed_executables.update(keys)

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            with suppress(OSError):
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(PeerError, OSError):
            connection.settimeout(HANDSHAKE_SECONDS)
            wire = Connection(connection, self._secret(), dialled=False)
            connection.settimeout(None)
            while True:
                request = wire.receive()
                try:
                    getattr(self, f"_op_{request.pop('op')}")(wire, **request)
                except PeerError as error:
                    wire.send(refused=str(error))

    def _op_board(
        self,
        wire: Connection,
        epoch: int,
        post: dict[str, Any] | None,
        topic: str,
        posts: int,
        part: str | None = None,
        clear: Sequence[str] = (),
    ) -> None:
        """Drops the topics in `clear`, makes the `post`, if there is one, and then reads the topic."""

        def answer(values: list[Any] | None) -> None:
            with suppress(PeerError):
                if values is None:
                    wire.send(refused=self.rendezvous.refusal(epoch))
                else:
                    wire.send(values=values if part is None else [value.get(part) for value in values])

        self.rendezvous.clear(epoch, clear)
        if post:
            self.rendezvous.post(epoch, **post)
        self.rendezvous.read(epoch, topic, Reader(posts, answer))

    def _op_inventory(self, wire: Connection, epoch: int) -> None:
        """None while this host's trainer of an older epoch may still take another snapshot."""
        settled = self.rendezvous.has_reached(epoch, timeout=0.5)
        wire.send(headers=[h.model_dump() for slot in self._slots if (h := slot.header)] if settled else None)

    def _holding(self, header: dict[str, Any]) -> tuple[SnapshotSlot, SnapshotHeader]:
        wanted = SnapshotHeader.model_validate(header)
        for slot in self._slots:
            if slot.header == wanted:
                return slot, wanted
        raise PeerError(f"this host no longer holds step {wanted.step}")

    def _op_extras(self, wire: Connection, header: dict[str, Any]) -> None:
        slot, held = self._holding(header)
        wire.send(extras=slot.extras(held).decode())

    def _op_chunk(self, wire: Connection, header: dict[str, Any], start: int, end: int) -> None:
        slot, held = self._holding(header)
        end = min(end, held.size)
        wire.send()
        slot.send(wire.socket.fileno(), start, end)
        checksum = slot.checksum(held.size, start, end)
        self._holding(header)  # It was not being overwritten meanwhile.
        wire.send(checksum=checksum)

    def _op_has_executable(self, wire: Connection, key: str) -> None:
        wire.send(digest=self._executables.get(key, (None,))[0], failed=key in self._failed_executables)

    def _op_drop_executable(self, wire: Connection, key: str) -> None:
        with self._lock:
            self._executables.pop(key, None)
            self._failed_executables.discard(key)
        wire.send()

    def _op_get_executable(self, wire: Connection, key: str) -> None:
        with self._lock:
            if key not in self._executables:
                raise PeerError("this host no longer holds the executable")
            self._executables.move_to_end(key)
            _, executable = self._executables[key]
        wire.send(size=len(executable))
        wire.send_bytes(executable)

    def _op_put_executable(self, wire: Connection, key: str, digest: str, size: int) -> None:
        executable = bytearray(size)
        wire.receive_into(memoryview(executable))
        if hashlib.sha256(executable).hexdigest() != digest:
            raise PeerError("the executable was altered on its way")
        with self._lock:
            held = self._executables
            held[key] = digest, bytes(executable)
            while len(held) > _MOST_EXECUTABLES or sum(len(e) for _, e in held.values()) > _MOST_EXECUTABLE_BYTES:
                held.popitem(last=False)
        wire.send()
