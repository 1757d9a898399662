"""Decides which snapshot an epoch resumes from. It is pure: the leader gathers the holdings, and calls it once."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from reslice._runtimes.multicontroller.peers.messages import PeerMessage
from reslice._runtimes.multicontroller.peers.slots import SnapshotHeader
from reslice.protocol import Address

_MAX_DONORS = 8


class Holding(PeerMessage):
    """The snapshots that one agent holds."""

    agent: Address
    headers: Sequence[SnapshotHeader]


class Offer(PeerMessage):
    """A snapshot, and the agents from which it can be fetched."""

    header: SnapshotHeader
    donors: list[Address]


def select_snapshot(
    layouts: Collection[str], holdings: Sequence[Holding], allows: Callable[[int, bool], bool], history: int | None
) -> dict[str, Offer]:
    """An offer for each of the members' layouts, at the newest step for which all of them exist. Empty if none does.

    `allows(step, suspect)` is the restore's own filter. `history` is the directive's `rollback_epoch`: a host that
    took no part in that rollback may still hold steps that it abandoned. Pass None during the rollback itself.
    """
    steps: defaultdict[int, dict[str, Offer]] = defaultdict(dict)
    for holding in holdings:
        for header in holding.headers:
            is_current = history is None or header.rollback_epoch == history
            if header.layout in layouts and is_current and allows(header.step, header.suspect):
                offer = steps[header.step].setdefault(header.layout, Offer(header=header, donors=[]))
                if offer.header == header and len(offer.donors) < _MAX_DONORS:
                    offer.donors.append(holding.agent)
    complete = [step for step, offers in steps.items() if offers.keys() == set(layouts)]
    return steps[max(complete)] if complete else {}
