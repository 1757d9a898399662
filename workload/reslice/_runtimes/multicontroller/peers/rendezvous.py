"""The notice board on the leader's agent, through which an epoch's ranks agree on things."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from reslice._runtimes.multicontroller.peers.connection import Connection, PeerError, redialling
from reslice.protocol import Directive

T = TypeVar("T")
DRAIN, SAVE = "drain", "save"
"""Flags that any agent may raise: stop at a step boundary; and checkpoint there."""


@dataclass(frozen=True)
class Reader:
    """Someone who waits for so many posts."""

    posts: int
    answer: Callable[[list[Any] | None], None]
    """Called once: with the posts in the order of their ranks, or with None if the epoch ends first."""


@dataclass
class _Topic:
    posts: dict[int, Any] = field(default_factory=dict)
    waiting: list[Reader] = field(default_factory=list)


class Rendezvous:
    """Whoever completes a topic answers its readers. Waking a thread for each would take seconds in a large job."""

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

    def post(self, epoch: int, topic: str, rank: int, value: Any) -> None:
        """The first post for a rank stands."""
        with self._changing(epoch, topic) as found:
            found.posts.setdefault(rank, value)

    def read(self, epoch: int, topic: str, reader: Reader) -> None:
        with self._changing(epoch, topic) as found:
            found.waiting.append(reader)

    def clear(self, epoch: int, topics: Sequence[str]) -> None:
        with self._advanced:
            for topic in topics:
                self._topics.pop((epoch, topic), None)

    @contextmanager
    def _changing(self, epoch: int, name: str) -> Iterator[_Topic]:
        with self._advanced:
            if epoch < self.epoch:
                raise PeerError(self.refusal(epoch))
            topic = self._topics.setdefault((epoch, name), _Topic())
            yield topic
            ready = []  # All who have to wait want the same number of posts, so the last speaks for the rest.
            while topic.waiting and topic.waiting[-1].posts <= len(topic.posts):
                ready.append(topic.waiting.pop())
            values = [value for _, value in sorted(topic.posts.items())] if ready else []
        for reader in ready:
            reader.answer(values)

    def refusal(self, epoch: int) -> str:
        return f"epoch {epoch} is over; the job is at epoch {self.epoch}"


class RendezvousClient:
    """Thread-safe, as long as each topic is used by one thread. A trainer's deadlines are its agent's to keep."""

    def __init__(self, directive: Directive, timeout: float | None = None) -> None:
        assert directive.leader is not None and directive.rank is not None
        self._leader, self._secret, self._epoch = directive.leader, directive.secret, directive.epoch
        self._rank, self._ranks = directive.rank, len(directive.slices) * directive.hosts_per_slice
        self._timeout = timeout
        self._rounds: Counter[str] = Counter()
        self._idle: deque[Connection] = deque()

    def __del__(self) -> None:
        self._close_idle()

    def _close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().socket.close()

    def _ask(self, post: dict[str, Any] | None, read: dict[str, Any]) -> list[Any]:
        """Any request can be repeated: the first post stands, and reading changes nothing."""
        return redialling(lambda: self._ask_once(post, read))

    def _ask_once(self, post: dict[str, Any] | None, read: dict[str, Any]) -> list[Any]:
        """The connection is kept for the next request: a new one costs the leader more than the request does."""
        try:
            wire = self._idle.pop()
        except IndexError:
            wire = Connection.dial(self._leader, self._secret, self._timeout)
        try:
            values: list[Any] = wire.call("board", epoch=self._epoch, post=post, **read)["values"]
        except BaseException:
            wire.socket.close()
            self._close_idle()  # Whatever broke this connection has probably broken them too.
            raise
        self._idle.append(wire)
        return values

    def agree(self, topic: str, value: Any, decide: Callable[[list[Any]], T], *, part: str | None = None) -> T:
        """Given a `part`, the verdict must be a dict, and this rank is sent only that entry of it, or None."""
        self._rounds[topic] += 1
        votes = f"{topic}/{self._rounds[topic]}"
        post = {"topic": votes, "rank": self._rank, "value": value}
        read = {"topic": f"{votes}/verdict", "posts": 1, "part": part}
        if self._rank == 0:
            values = self._ask(post, {"topic": votes, "posts": self._ranks})
            post = {"topic": f"{votes}/verdict", "rank": 0, "value": decide(values)}
            # Only a rank's next vote proves that it has the last verdict, and will not ask for it again.
            previous = f"{topic}/{self._rounds[topic] - 1}"
            read["clear"] = [previous, f"{previous}/verdict"]
        verdict: T = self._ask(post, read)[0]
        return verdict

    def propose(self, topic: str, value: T) -> T:
        """Returns the first value that any host proposed. It waits for nobody."""
        first: T = self._ask({"topic": topic, "rank": 0, "value": value}, {"topic": topic, "posts": 1})[0]
        return first

    def await_proposal(self, topic: str) -> Any:
        return self._ask(None, {"topic": topic, "posts": 1})[0]

    def is_under_way(self, *, proposed: bool) -> bool:
        """Whether this epoch commits any step. The first to ask decides for all.

        A trainer proposes yes at its first commit, and an agent proposes no when a handover comes before that.
        Were each host to decide for itself, one could end its trainer while another commits, and lose that step.
        """
        return self.propose("under way", proposed)

    def raise_flags(self, *flags: str) -> None:
        for flag in flags:
            self.propose(flag, True)

    def is_raised(self, flag: str, *, wait: bool = False) -> bool:
        return bool(self._ask(None, {"topic": flag, "posts": int(wait)}))
