"""The requests that an agent serves, each with the type of its reply.

Only the pods of one job speak this protocol. They refuse each other unless `connection.VERSION` is the same, so raise
it with every change to a message or a vote.
"""

from typing import Any

from reslice._host.peers.connection import PeerMessage, Request
from reslice._host.peers.moves import Region
from reslice._host.peers.slots import Contents, SnapshotHeader
from reslice.protocol import Address


class Post(PeerMessage):
    topic: str
    rank: int
    value: Any
    """Any JSON, which the rendezvous passes on unread."""


class ReadTopic(Request[list[Any]]):
    """Drops the topics in `clear`, makes the `post`, and replies once `topic` has `min_posts` posts."""

    epoch: int
    topic: str
    min_posts: int
    post: Post | None = None
    clear: tuple[str, ...] = ()
    part: str | None = None
    """If given, each post is a dict, and the reply has only this entry of it."""


class ListSnapshots(Request[list[SnapshotHeader] | None]):
    """The reply is None while this host's trainer of an older epoch may still take another snapshot."""

    epoch: int


class Holder(PeerMessage):
    """One share or backup of a snapshot, and the agent that has it."""

    agent: Address
    header: SnapshotHeader


class GetContents(Request[Contents]):
    header: SnapshotHeader


class GetRegions(Request[None]):
    """The reply is followed by the raw bytes of each region, and then by their checksum."""

    header: SnapshotHeader
    regions: list[Region]


class ExecutableStatus(PeerMessage):
    digest: str | None
    """None if the agent does not hold the executable."""
    rejected: bool


class FindExecutable(Request[ExecutableStatus]):
    key: str


class GetExecutable(Request[int]):
    """The reply is its size, and is followed by the raw bytes."""

    key: str


class PutExecutable(Request[None]):
    """The request is followed by the raw bytes."""

    key: str
    digest: str
    size: int


class DropExecutable(Request[None]):
    key: str


class OpenRelay(Request[str]):
    """A trainer asks its own agent for a `Relay`, which lasts as long as this connection, and gets its address."""

    target: Address
    """The coordinator, or the leader's agent if the coordinator has only a `socket` on that machine."""
    socket: str | None = None


class OpenTunnel(Request[None]):
    """After the reply, the connection carries the bytes of this socket on the leader's machine."""

    socket: str


AnyRequest = (
    ReadTopic
    | ListSnapshots
    | GetContents
    | GetRegions
    | FindExecutable
    | GetExecutable
    | PutExecutable
    | DropExecutable
    | OpenRelay
    | OpenTunnel
)
