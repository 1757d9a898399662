"""Snapshots in the agent's slots, and the agreement on which of them an epoch resumes from."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from reslice._runtimes.base import RestoreFilter, Snapshots, slot_to_overwrite
from reslice._runtimes.multicontroller.assignment import Assignment
from reslice._runtimes.multicontroller.peers import transfer
from reslice._runtimes.multicontroller.peers.connection import PeerError
from reslice._runtimes.multicontroller.peers.messages import PeerMessage
from reslice._runtimes.multicontroller.peers.rendezvous import RendezvousClient
from reslice._runtimes.multicontroller.peers.selection import Holding, Offer, select_snapshot
from reslice._runtimes.multicontroller.peers.slots import SnapshotHeader, SnapshotSlot, headers_of
from reslice._runtimes.multicontroller.trainer.shards import Shards
from reslice._state.flat import FlatState, StateMetadata
from reslice._state.layout import Layout
from reslice.protocol import Source


class _Vote(PeerMessage):
    layout: str
    holding: Holding


def _is_same_snapshot(one: SnapshotHeader, other: SnapshotHeader) -> bool:
    """Their metadata may differ from host to host, as a timestamp does."""
    return replace(one, metadata_size=other.metadata_size) == other


class SlotSnapshots(Snapshots):
    memory_advice = "shard the state over more hosts, or set spec.snapshot.copies to 1"

    def __init__(
        self, slots: Sequence[SnapshotSlot], assignment: Assignment, rendezvous: RendezvousClient, on_cpu: bool
    ) -> None:
        self._slots, self._assignment, self._rendezvous, self._on_cpu = slots, assignment, rendezvous, on_cpu
        self._shards: Shards | None = None
        self._offer: Offer | None = None
        self._failed_steps: set[int] = set()

    def _shards_of(self, layout: Layout) -> Shards:
        self._shards = self._shards or Shards(layout)
        return self._shards

    def bytes_needed(self, layout: Layout, *, checkpoints: bool) -> int:
        """JAX makes one more copy in host memory when it reads from an accelerator or writes a checkpoint."""
        return self._shards_of(layout).size * (len(self._slots) + (checkpoints or not self._on_cpu))

    def _slot_for(self, *, suspect: bool) -> SnapshotSlot:
        return self._slots[slot_to_overwrite([slot.header for slot in self._slots], suspect=suspect)]

    def take(self, layout: Layout, flat: FlatState, done: Callable[[], None]) -> None:
        shards, slot = self._shards_of(layout), self._slot_for(suspect=flat.is_suspect)
        metadata = flat.metadata.model_dump_json().encode()
        header = SnapshotHeader(
            step=flat.step,
            layout=shards.digest,
            size=shards.size,
            metadata_size=len(metadata),
            suspect=flat.is_suspect,
            rollback_epoch=self._assignment.directive.rollback_epoch,
        )
        slot.clear()
        shards.store(flat.arrays, slot.data(shards.size))
        slot.seal(header, metadata)
        done()

    def round_trip(self, layout: Layout, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
        shards = Shards(layout)
        buffer = memoryview(bytearray(shards.size))
        shards.store(arrays, buffer)
        return shards.load(buffer)

    def prepare(self) -> None:
        """Maps every slot in the background, so that no snapshot waits for its pages."""
        if shards := self._shards:
            for slot in self._slots:
                threading.Thread(target=slot.data, args=(shards.size,), daemon=True).start()

    def wait(self) -> None:
        """The copy is made inside `take`."""

    def newest(self, layout: Layout, allowed: RestoreFilter) -> int | None:
        digest = self._shards_of(layout).digest
        own = _Vote(layout=digest, holding=Holding(agent=self._assignment.agent, headers=headers_of(self._slots)))
        offer = self._rendezvous.agree("snapshots", own, partial(self._decide, allowed), part=digest)
        self._offer = Offer.model_validate(offer) if offer else None
        return self._offer.header.step if self._offer else None

    def _decide(self, allowed: RestoreFilter, votes: list[Any]) -> dict[str, Offer]:
        directive, members = self._assignment.directive, [_Vote.model_validate(vote) for vote in votes]
        ask = partial(
            transfer.list_snapshots, secret=directive.secret, epoch=directive.epoch, timeout=self._peer_timeout
        )
        with ThreadPoolExecutor(32) as threads:
            answers = zip(directive.donors, threads.map(ask, directive.donors), strict=True)
            donors = [Holding(agent=agent, headers=headers) for agent, headers in answers]
        holdings = [*(member.holding for member in members), *donors]
        history = directive.rollback_epoch if allowed.max_restore_step is None else None
        return select_snapshot({member.layout for member in members}, holdings, allowed.allows, history)

    @property
    def _peer_timeout(self) -> float:
        return max(1.0, self._assignment.directive.deadlines.heartbeat)

    def load(self, layout: Layout, step: int) -> tuple[FlatState, Source] | None:
        assert self._offer is not None
        shards, directive, header = self._shards_of(layout), self._assignment.directive, self._offer.header
        held = [s for s in self._slots if (own := s.header) and _is_same_snapshot(own, header)]
        slot, source = (held[0], "snapshot") if held else (self._slot_for(suspect=header.suspect), "peer")
        if not held:
            first = (directive.rank or 0) // directive.hosts_per_slice % len(self._offer.donors)
            donors = self._offer.donors[first:] + self._offer.donors[:first]  # New slices start at different donors.
            if not transfer.pull(slot, header, donors, directive.secret, self._peer_timeout):
                source = "lost"
        # This is also a barrier: no donor overwrites a slot until every pull is over.
        sources = self._rendezvous.agree("fetched", source, lambda all_: sorted(set(all_)))
        if "lost" in sources:
            if step in self._failed_steps:  # Its donors are alive, yet cannot deliver.
                raise PeerError(f"the snapshot of step {step} cannot be fetched from any peer")
            self._failed_steps.add(step)
            return None
        for other in self._slots:
            if other is not slot and (own := other.header) and own.step >= step:
                other.clear()
        header = slot.header or header
        metadata = slot.metadata(header)
        if header.rollback_epoch != directive.rollback_epoch:  # The new history begins with this snapshot.
            slot.seal(replace(header, rollback_epoch=directive.rollback_epoch), metadata)
        flat = FlatState(step, shards.load(slot.data(shards.size)), StateMetadata.model_validate_json(metadata))
        return flat, "peer" if "peer" in sources else "snapshot"

    def clear(self) -> None:
        for slot in self._slots:
            slot.clear()
