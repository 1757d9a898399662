"""A key-value store on the leader's agent, through which the ranks of an epoch vote and wait for each other."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from reslice._host.peers.connection import Client, PeerError
from reslice._host.peers.lane import Lane
from reslice._host.peers.messages import Post, ReadTopic
from reslice.protocol import Directive

T = TypeVar("T")
R = TypeVar("R")
DRAIN, SAVE = "drain", "save"
"""Flags that any agent may raise. DRAIN stops all ranks at a step boundary, and SAVE has them checkpoint there."""


@dataclass(frozen=True)
class Reader:
    """A request that waits until its topic has enough posts."""

    min_posts: int
    answer: Callable[[list[Any] | None], None]
    """Called once: with the posts in the order of their ranks, or with None if the epoch ends first."""


@dataclass
class _Topic:
    posts: dict[int, Any] = field(default_factory=dict)
    waiting: list[Reader] = field(default_factory=list)


class Rendezvous:
    """The thread that completes a topic answers its readers. Waking one for each would take seconds in a large job."""

    def __init__(self) -> None:
        self.epoch = 0
        self._advanced = threading.Condition()
        self._topics: dict[tuple[int, str], _Topic] = {}

    def advance(self, epoch: int) -> None:
        """From now on, every older epoch is refused."""
        with self._advanced:
            self.epoch = epoch
            over = [self._topics.pop(key) for key in list(self._topics) if key[0] < epoch]
            self._advanced.notify_all()
        for topic in over:
            for reader in topic.waiting:
                reader.answer(None)

    def has_reached(self, epoch: int, timeout: float) -> bool:
        with self._advanced:
            return self._advanced.wait_for(lambda: self.epoch >= epoch, timeout)

    def serve(self, request: ReadTopic, answer: Callable[[list[Any] | None], None]) -> None:
        """A second post for the same rank is ignored, so any request is safe to repeat."""
        epoch, part = request.epoch, request.part
        with self._advanced:
            for topic in request.clear:
                self._topics.pop((epoch, topic), None)
        if post := request.post:
            with self._changing(epoch, post.topic) as found:
                found.posts.setdefault(post.rank, post.value)

        def answer_in_part(values: list[Any] | None) -> None:
            answer(values if values is None or part is None else [value.get(part) for value in values])

        with self._changing(epoch, request.topic) as found:
            found.waiting.append(Reader(request.min_posts, answer_in_part))

    @contextmanager
    def _changing(self, epoch: int, name: str) -> Iterator[_Topic]:
        with self._advanced:
            if epoch < self.epoch:
                raise PeerError(self.refusal(epoch))
            topic = self._topics.setdefault((epoch, name), _Topic())
            yield topic
            ready = []  # All waiting readers need the same number of posts, so it is enough to check the last.
            while topic.waiting and topic.waiting[-1].min_posts <= len(topic.posts):
                ready.append(topic.waiting.pop())
            values = [value for _, value in sorted(topic.posts.items())] if ready else []
        for reader in ready:
            reader.answer(values)

    def refusal(self, epoch: int) -> str:
        return f"epoch {epoch} is over; the job is at epoch {self.epoch}"


class RendezvousClient:
    """One rank's end of it. A trainer needs no timeout, since its agent has one."""

    def __init__(self, directive: Directive, timeout: float | None = None, *, attempt: int = 0) -> None:
        """`attempt` counts the trainers that this host has had in the epoch."""
        assert directive.leader is not None and directive.rank is not None
        self._leader, self._epoch = Client(directive.leader, directive.secret, timeout), directive.epoch
        self.rank, self.ranks = directive.rank, len(directive.slices) * directive.hosts_per_slice
        index, host = divmod(self.rank, directive.hosts_per_slice)
        self.host = f"host {host} of slice {directive.slices[index]}"
        self._attempt, self._loop_thread = attempt, threading.get_ident()
        self._lanes: dict[str, Lane] = {}

    def read(
        self, topic: str, min_posts: int, post: Post | None = None, clear: tuple[str, ...] = (), part: str | None = None
    ) -> list[Any]:
        request = ReadTopic(epoch=self._epoch, topic=topic, min_posts=min_posts, post=post, clear=clear, part=part)
        return self._leader.call(request)

    @property
    def is_in_loop(self) -> bool:
        return threading.get_ident() == self._loop_thread

    def lane(self, name: str = "loop") -> Lane:
        """Each is for one thread at a time."""
        return self._lanes.get(name) or self._lanes.setdefault(
            name, Lane(weakref.proxy(self), f"{name} {self._attempt}")
        )

    def agree(self, topic: str, value: T, decide: Callable[[list[T]], R]) -> R:
        """In the lane of the thread that calls it. Reslice's own threads are known by their names on every rank."""
        name = threading.current_thread().name
        own = "loop" if self.is_in_loop else name if name.startswith("reslice-") else topic
        return self.lane(own).agree(topic, value, decide)

    def propose(self, topic: str, value: T) -> T:
        """Returns the first value that any host proposed. It waits for nobody."""
        first: T = self.read(topic, 1, Post(topic=topic, rank=0, value=value))[0]
        return first

    def proposal(self, topic: str) -> Any:
        """None if there is none yet."""
        return next(iter(self.read(topic, 0)), None)

    def await_proposal(self, topic: str) -> Any:
        return self.read(topic, 1)[0]

    def is_under_way(self, *, proposed: bool) -> bool:
        """Whether this epoch commits any step. The first to ask decides for all.

        A trainer proposes yes at its first commit, and an agent proposes no when a handover comes before that.
        If each host decided for itself, one could end its trainer while another commits, and lose that step.
        """
        return self.propose("under way", proposed)

    def raise_flags(self, *flags: str) -> None:
        for flag in flags:
            self.propose(flag, True)

    def is_raised(self, flag: str) -> bool:
        return self.proposal(flag) is not None
