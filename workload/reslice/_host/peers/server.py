"""What an agent serves to the job's other hosts: the rendezvous, its snapshots, and executables."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, assert_never, get_args

import numpy as np
import xxhash

from reslice._host.peers import messages
from reslice._host.peers.connection import Connection, PeerError, Refusal
from reslice._host.peers.executable_store import ExecutableStore, receive_executable
from reslice._host.peers.listening import Server
from reslice._host.peers.relay import Relay, serve_tunnel
from reslice._host.peers.rendezvous import Rendezvous
from reslice._host.peers.slots import SnapshotHeader, SnapshotSlot, headers_of, slot_with

_REQUESTS = get_args(messages.AnyRequest)
_LIST_WAIT_SECONDS = 0.5
"""Shorter than any client's timeout, so that a host whose trainer is still draining does not look dead."""


class PeerServer(Server):
    def __init__(
        self, host: str, slots: Sequence[SnapshotSlot], secret: Callable[[], str], socket_directory: Path | None = None
    ) -> None:
        self.rendezvous = Rendezvous()
        self.executables = ExecutableStore()
        self._slots, self._socket_directory = slots, socket_directory
        super().__init__(host, secret, "reslice-peers")

    def _serve(self, connection: Connection) -> None:
        connection.socket.settimeout(None)
        while True:
            request = connection.receive(*_REQUESTS)
            try:
                self._answer(connection, request)
            except PeerError as error:
                connection.send(Refusal(refused=str(error)))

    def _answer(self, connection: Connection, request: messages.AnyRequest) -> None:
        match request:
            case messages.ReadTopic():
                self._read_topic(connection, request)
            case messages.ListSnapshots(epoch=epoch):
                is_final = self.rendezvous.has_reached(epoch, _LIST_WAIT_SECONDS)
                connection.send(headers_of(self._slots) if is_final else None)
            case messages.GetContents(header=header):
                if (contents := self._slot_with(header).contents(header)) is None:
                    raise _overwritten(header)
                connection.send(contents)
            case messages.GetRegions():
                self._send_regions(connection, request)
            case messages.FindExecutable(key=key):
                connection.send(self.executables.status(key))
            case messages.GetExecutable(key=key):
                executable = self.executables.get(key)
                connection.send(len(executable))
                connection.send_bytes(executable)
            case messages.PutExecutable(key=key, digest=digest, size=size):
                self.executables.put(key, digest, receive_executable(connection, size, digest))
                connection.send(None)
            case messages.DropExecutable(key=key):
                self.executables.drop(key)
                connection.send(None)
            case messages.OpenRelay():
                with closing(Relay(request, self._secret(), self._socket_directory)) as relay:
                    connection.send(relay.address)
                    connection.socket.recv(1)
            case messages.OpenTunnel(socket=path):
                serve_tunnel(connection, path)
            case _:
                assert_never(request)

    def _read_topic(self, connection: Connection, request: messages.ReadTopic) -> None:
        def answer(values: list[Any] | None) -> None:
            with suppress(PeerError):
                connection.send(Refusal(refused=self.rendezvous.refusal(request.epoch)) if values is None else values)

        self.rendezvous.serve(request, answer)

    def _slot_with(self, header: SnapshotHeader) -> SnapshotSlot:
        if (slot := slot_with(self._slots, header)) is None:
            raise _overwritten(header)
        return slot

    def _send_regions(self, connection: Connection, request: messages.GetRegions) -> None:
        slot, checksum = self._slot_with(request.header), xxhash.xxh3_64()
        try:
            views = [region.view(slot.view(request.header.size)) for region in request.regions]
        except (TypeError, ValueError) as error:
            raise PeerError(f"a region is not within the share: {error}") from error
        connection.send(None)
        for region, view in zip(request.regions, views, strict=True):
            packed = np.ascontiguousarray(view)
            if packed is view:
                slot.send(connection.socket.fileno(), region.offset, region.offset + region.nbytes)
            else:
                connection.send_bytes(packed.reshape(-1).data)
            checksum.update(packed.data)
        if slot.header != request.header:  # A trainer began to overwrite the slot meanwhile.
            raise _overwritten(request.header)
        connection.send(checksum.intdigest())


def _overwritten(header: SnapshotHeader) -> PeerError:
    return PeerError(f"this host no longer holds step {header.step}")
