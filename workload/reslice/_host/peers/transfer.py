"""Reads parts of snapshots from several hosts at once. If one fails, the others that hold a part serve it."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

from reslice._host.log import log
from reslice._host.peers import messages
from reslice._host.peers.connection import Client, Connection, PeerError
from reslice._host.peers.geometry import Block, Geometry, Share
from reslice._host.peers.messages import Holder
from reslice._host.peers.moves import Move, moves_into
from reslice._host.peers.slots import Contents, SnapshotHeader, SnapshotSlot, slot_with
from reslice.protocol import Address

CHUNK = 2 << 20
_STREAMS = 4


class Source(NamedTuple):
    holder: Holder
    offset: int
    """Where the block starts in the holder's slot."""


class Order(NamedTuple):
    """Moves out of one block. Any of the sources can serve them."""

    sources: Sequence[Source]
    moves: Sequence[Move]


@dataclass(frozen=True)
class Peers:
    """How a trainer reaches snapshots: its own agent's in their slots, and the others over the network."""

    agent: Address
    slots: Sequence[SnapshotSlot]
    secret: str
    timeout: float

    def client(self, agent: Address) -> Client:
        return Client(agent, self.secret, self.timeout)

    def list_snapshots(self, donor: Address, epoch: int) -> list[SnapshotHeader]:
        """The snapshots of a former member, once its old trainer has stopped. Empty if the host is gone."""
        request, headers = messages.ListSnapshots(epoch=epoch), None
        with suppress(PeerError):
            while headers is None:
                headers = self.client(donor).call(request)
        return headers or []

    def read_contents(self, holders: Sequence[Holder]) -> Contents | None:
        """From the first holder that answers."""
        for holder in holders:
            slot = slot_with(self.slots, holder.header) if holder.agent == self.agent else None
            if slot and (contents := slot.contents(holder.header)):
                return contents
            try:
                return self.client(holder.agent).call(messages.GetContents(header=holder.header))
            except PeerError as error:
                log.warning("donor %s failed: %s", holder.agent.host, error)
        return None

    def orders_for(self, share: Share, new: Geometry, old: Geometry, holders: Sequence[Holder]) -> list[Order]:
        """What this host has itself is never fetched from another."""
        sources = defaultdict[Block, list[Source]](list)
        for holder in holders:
            for block, offset in Share(old, holder.header.positions, is_backup=holder.header.is_backup).offsets.items():
                sources[block].append(Source(holder, offset))
        return [
            Order([source for source in sources[block] if source.holder.agent == self.agent] or sources[block], moves)
            for block, moves in moves_into(share, new, old).items()
        ]

    def pull(self, target: memoryview, orders: Sequence[Order]) -> bool:
        """Whether every order was served."""
        pull = _Pull(self, target, orders)
        with ThreadPoolExecutor(_STREAMS) as threads:
            return all(threads.map(lambda _: pull.serve(), range(_STREAMS)))


def _in_chunks(order: Order) -> Iterator[Order]:
    """Cuts large moves and groups small ones. The sources take turns at coming first."""
    chunks, room = list[list[Move]](), 0
    for source, target in order.moves:
        for move in map(Move, source.chunks(CHUNK), target.chunks(CHUNK)):
            if move.source.nbytes > room:
                chunks.append([])
                room = CHUNK
            chunks[-1].append(move)
            room -= move.source.nbytes
    for number, moves in enumerate(chunks):
        first = number % max(1, len(order.sources))
        yield Order([*order.sources[first:], *order.sources[:first]], moves)


class _Pull:
    """Several threads serve it, and each takes the next chunk."""

    def __init__(self, peers: Peers, target: memoryview, orders: Sequence[Order]) -> None:
        self._peers, self._target = peers, target
        self._todo = deque(chunk for order in orders for chunk in _in_chunks(order))
        agents = {source.holder.agent for order in orders for source in order.sources}
        self._donors = {agent: peers.client(agent) for agent in agents}
        """One that fails is removed."""

    def serve(self) -> bool:
        while (chunk := _next(self._todo)) is not None:
            if not any(self._try(source, chunk.moves) for source in chunk.sources):
                self._todo.clear()
                return False
        return True

    def _try(self, source: Source, moves: Sequence[Move]) -> bool:
        agent = source.holder.agent
        if agent == self._peers.agent:
            return self._copy(source, moves)
        if (donor := self._donors.get(agent)) is None:
            return False
        try:
            donor.exchange(lambda connection: self._fetch(connection, source, moves))
        except PeerError as error:
            log.warning("donor %s failed: %s", agent.host, error)
            self._donors.pop(agent, None)
            return False
        return True

    def _copy(self, source: Source, moves: Sequence[Move]) -> bool:
        if slot := slot_with(self._peers.slots, source.holder.header):
            data = slot.view(source.holder.header.size)
            for move in moves:
                np.copyto(move.target.view(self._target), move.source.shifted(source.offset).view(data))
        return slot is not None

    def _fetch(self, connection: Connection, source: Source, moves: Sequence[Move]) -> None:
        regions = [move.source.shifted(source.offset) for move in moves]
        connection.call(messages.GetRegions(header=source.holder.header, regions=regions))
        checksum = xxhash.xxh3_64()
        for move in moves:
            target = move.target.view(self._target)
            received = target if target.flags.c_contiguous else np.empty_like(target, order="C")
            connection.receive_into(received.reshape(-1).data)
            checksum.update(received.data)
            if received is not target:
                np.copyto(target, received)
        if checksum.intdigest() != connection.receive(int):
            raise PeerError("a chunk has the wrong checksum")


def _next(todo: deque[Order]) -> Order | None:
    with suppress(IndexError):
        return todo.popleft()
    return None
