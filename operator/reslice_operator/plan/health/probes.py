"""Chooses which hosts probe each other, and gathers what they have found."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from reslice.protocol import Link, LinkReport
from reslice_operator.api.status import Slice, Status
from reslice_operator.plan.inputs import PlanInputs
from reslice_operator.plan.observed import Heard, Host


@dataclass(frozen=True, slots=True)
class End:
    """A host that takes part in the probing."""

    host: Host
    slice: Slice
    report: LinkReport
    silent_for: float


@dataclass(frozen=True, slots=True)
class Probed:
    """One direction between two hosts, which are given by their positions among the ends."""

    source: int
    target: int
    link: Link


def ends_of(inputs: PlanInputs, status: Status) -> list[End]:
    return [
        End(host, record, host.heard.report.links, inputs.waited_since(host.heard.at))
        for record in status.slices
        if not record.ended
        for host in inputs.hosts(status, record)
        if host.heard and host.heard.report.links and not host.exit
    ]


def peer_positions(position: int, count: int) -> list[int]:
    """Its neighbours in a three-dimensional torus, which stays in one piece when whole racks drop out of it.

    They probe it in turn, because a link may lose large packets in one direction only.
    """
    side = max(2, round(count ** (1 / 3)))
    offsets = (sign * offset for offset in (1, side, side * side - 1) for sign in (1, -1))
    return sorted({(position + offset) % count for offset in offsets} - {position})


def probed(inputs: PlanInputs, ends: Sequence[End]) -> list[Probed]:
    positions = {(end.report.address.host, end.report.address.port): position for position, end in enumerate(ends)}
    return [
        Probed(source, target, link)
        for source, end in enumerate(ends)
        for link in _fresh_links(inputs, end.host.heard)
        if (target := positions.get((link.peer.host, link.peer.port))) is not None
    ]


def reported(inputs: PlanInputs) -> Iterator[Link]:
    return (link for heard in inputs.heard for link in _fresh_links(inputs, heard))


def _fresh_links(inputs: PlanInputs, heard: Heard | None) -> tuple[Link, ...]:
    """What a host said before it fell silent may no longer be true."""
    if heard and heard.report.links and inputs.now - heard.at < inputs.deadlines.heartbeat / 2:
        return heard.report.links.links
    return ()
