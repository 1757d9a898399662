"""The agreement on which snapshot an epoch resumes from, and how its pieces reach the devices."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from reslice._host.peers.connection import PeerError
from reslice._host.peers.geometry import Geometry
from reslice._host.peers.messages import Holder
from reslice._host.peers.rendezvous import RendezvousClient
from reslice._host.peers.selection import Holding, Member, Offer, differing_snapshots, select_snapshot
from reslice._host.peers.slots import Contents, SnapshotHeader, headers_of, slot_with
from reslice._host.peers.transfer import Peers
from reslice._jax.multicontroller.shards import Shards
from reslice._trainer.capacity import require_size_of_copy
from reslice._trainer.state.flat import FlatState, StateMetadata
from reslice._trainer.state.layout import Layout
from reslice._trainer.world import RestoreFilter, highest_of_each
from reslice.protocol import Address, Directive, Source


class Fetcher:
    """All ranks must call its methods together."""

    def __init__(
        self, directive: Directive, rendezvous: RendezvousClient, peers: Peers, warn: Callable[[str, str], None]
    ) -> None:
        self._directive, self._rendezvous, self._peers, self._warn = directive, rendezvous, peers, warn
        self._offer: Offer = []
        self._failed_steps: set[int] = set()

    @property
    def chosen(self) -> SnapshotHeader:
        return self._offer[0].header

    def choose(self, layout: Layout, parts: Shards, allowed: RestoreFilter) -> tuple[SnapshotHeader | None, bool]:
        """Returns the snapshot, if one is whole, and whether any host has a part of one."""
        own = Member(agent=self._peers.agent, headers=headers_of(self._peers.slots), positions=parts.positions)
        decide = partial(self._decide, layout, parts.geometry, allowed)
        self._offer, parts_survive = self._rendezvous.lane().deal("snapshots", own, decide)
        return self.chosen if self._offer else None, parts_survive

    def _decide(
        self, layout: Layout, geometry: Geometry, allowed: RestoreFilter, members: list[Member]
    ) -> Sequence[tuple[Offer, bool]]:
        directive = self._directive

        def ask(donor: Address) -> Holding:
            return Holding(agent=donor, headers=self._peers.list_snapshots(donor, directive.epoch))

        def allows(header: SnapshotHeader) -> bool:
            # A host that took no part in a rollback may still hold steps that it abandoned.
            is_current = allowed.max_restore_step is not None or header.rollback_epoch == directive.rollback.epoch
            return is_current and header.identity not in differing and allowed.allows(header.step, header.is_suspect)

        def read_geometry(holders: Sequence[Holder]) -> Geometry | None:
            if (contents := self._peers.read_contents(holders)) is None:
                return None
            old = Geometry.model_validate_json(contents.geometry)
            require_size_of_copy(directive, layout, layout.first_of_other_shape([leaf.shape for leaf in old.leaves]))
            return old

        with ThreadPoolExecutor(32) as threads:
            donors = list(threads.map(ask, directive.donors))
        if differing := differing_snapshots([*members, *donors]):
            self._warn(
                "SliceCorrupt",
                f"the survivors' rescued states of step {max(differing)[0]} differ, so a host may compute wrongly."
                " The job resumes from an earlier state",
            )
        offers = select_snapshot(geometry, members, donors, allows=allows, read_geometry=read_geometry)
        parts_survive = any(header.is_part for holding in (*members, *donors) for header in holding.headers)
        return [(offer, parts_survive) for offer in offers or [[]] * len(members)]

    def load(self, whole: Shards, parts: Shards) -> tuple[FlatState, Source] | None:
        """Unless every host has its whole share, each fetches its part, and the devices gather them."""
        lane, step = self._rendezvous.lane(), self.chosen.step
        own = replace(self.chosen, positions=whole.positions, size=whole.share.size, is_backup=False)
        slot = slot_with(self._peers.slots, own) if own.geometry == whole.geometry.digest else None
        if lane.agree("held", slot is not None, all) and slot and (contents := slot.contents(own)):
            metadata = StateMetadata.model_validate_json(contents.metadata)
            return FlatState(step, whole.load(slot.data(own.size)), metadata), "snapshot"
        buffer = parts.new_buffer()  # New memory, so that a failure meanwhile finds every slot as it was.
        layers = itertools.groupby(self._offer, lambda holder: holder.header.identity)
        # A base goes first, and its snapshot then overwrites the leaves that have changed.
        pulled = [self._pull(buffer, parts, holders) for holders in reversed([list(each) for _, each in layers])]
        is_local = all(holder.agent == self._peers.agent for holder in self._offer)
        # This is also a barrier: no donor overwrites a slot until every pull is over.
        is_lost, is_remote = lane.agree("fetched", (None in pulled, not is_local), highest_of_each)
        if is_lost or (contents := pulled[-1]) is None:
            if step in self._failed_steps:  # Its donors are alive, yet cannot deliver.
                raise PeerError(f"the snapshot of step {step} cannot be fetched from any peer")
            self._failed_steps.add(step)
            return None
        flat = FlatState(step, parts.load(buffer, may_alias=True), StateMetadata.model_validate_json(contents.metadata))
        return flat, "peer" if is_remote else "snapshot"

    def _pull(self, buffer: memoryview, parts: Shards, holders: Offer) -> Contents | None:
        if (contents := self._peers.read_contents(holders)) is None:
            return None
        old = Geometry.model_validate_json(contents.geometry)
        orders = self._peers.orders_for(parts.share, parts.geometry, old, holders)
        return contents if self._peers.pull(buffer, orders) else None
