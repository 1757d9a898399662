"""The notice board on the leader's agent, through which an epoch's ranks agree on things."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

from reslice.multicontroller.wire import PeerError, Wire
from reslice.protocol import Directive

T = TypeVar("T")
DRAIN, SAVE = "drain", "save"
"""Flags that any agent may raise: stop at a step boundary; and checkpoint there."""


class Board:
    def __init__(self) -> None:
        self.epoch = 0
        self._changed = threading.Condition()
        self._posts: dict[tuple[int, str], dict[int, Any]] = {}
        self._reads: Counter[tuple[int, str]] = Counter()

    def advance(self, epoch: int) -> None:
        """From now on, every older epoch is refused."""
        with self._changed:
            self.epoch = epoch
            self._posts = {key: posts for key, posts in self._posts.items() if key[0] >= epoch}
            self._reads = Counter({key: count for key, count in self._reads.items() if key[0] >= epoch})
            self._changed.notify_all()

    def has_reached(self, epoch: int, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self.epoch >= epoch, timeout)

    def post(self, epoch: int, topic: str, rank: int, value: Any) -> None:
        with self._changed:
            self._require(epoch)
            self._posts.setdefault((epoch, topic), {})[rank] = value
            self._changed.notify_all()

    def read(self, epoch: int, topic: str, posts: int, readers: int | None) -> list[Any]:
        """Waits for so many posts. The topic is cleared once it has had its readers."""
        key = epoch, topic
        with self._changed:
            self._changed.wait_for(lambda: self.epoch > epoch or len(self._posts.get(key, ())) >= posts)
            self._require(epoch)
            values = [value for _, value in sorted(self._posts.get(key, {}).items())]
            self._reads[key] += 1
            if self._reads[key] == readers:
                del self._posts[key], self._reads[key]
            return values

    def _require(self, epoch: int) -> None:
        if epoch < self.epoch:
            raise PeerError(f"epoch {epoch} is over; the job is at epoch {self.epoch}")


class BoardClient:
    """Thread-safe, as long as each topic is used by one thread. Waits have no deadline: the agent has them."""

    def __init__(self, directive: Directive) -> None:
        assert directive.leader is not None and directive.rank is not None
        self._leader, self._secret, self._epoch = directive.leader, directive.secret, directive.epoch
        self._rank, self._ranks = directive.rank, len(directive.slices) * directive.hosts_per_slice
        self._rounds: Counter[str] = Counter()

    def _dial(self) -> Wire:
        return Wire.dial(self._leader, self._secret, timeout=None)

    def agree(self, topic: str, value: Any, decide: Callable[[list[Any]], T]) -> T:
        self._rounds[topic] += 1
        votes = {"epoch": self._epoch, "topic": f"{topic}/{self._rounds[topic]}"}
        verdict = {"epoch": self._epoch, "topic": f"{votes['topic']}/verdict"}
        with self._dial() as wire:
            wire.call("post", **votes, rank=self._rank, value=value)
            if self._rank == 0:
                values = wire.call("read", **votes, posts=self._ranks, readers=1)["values"]
                wire.call("post", **verdict, rank=0, value=decide(values))
            result: T = wire.call("read", **verdict, posts=1, readers=self._ranks)["values"][0]
            return result

    def raise_flags(self, *flags: str) -> None:
        with self._dial() as wire:
            for flag in flags:
                wire.call("post", epoch=self._epoch, topic=flag, rank=0, value=True)

    def is_raised(self, flag: str, *, wait: bool = False) -> bool:
        with self._dial() as wire:
            return bool(wire.call("read", epoch=self._epoch, topic=flag, posts=int(wait), readers=None)["values"])
