"""Objects whose state is saved with the step, such as streaming iterators."""

from collections.abc import Iterator
from typing import Any

from reslice._errors import ResliceError
from reslice._runtimes.base import World
from reslice._state.encoding import decode, digest, digest_of_json, encode

_TRIAL_ITEMS = 12
"""How far a new iterator is read to see whether it resumes. A prefetch queue up to about as deep is noticed too."""
_TRIAL_RESUMES_AT = 9
_ITEMS_AT_RESUME = 4
"""Few, because a recovery waits for them. It is enough to notice that one or two items are dropped."""


class _Tracked:
    def __init__(self, name: str, obj: Any) -> None:
        self.name, self._obj = name, obj
        self._pending: tuple[Any, Any] | None = None
        """What was restored, and what `get_state` says instead: some iterators apply it only at their next item."""

    @property
    def is_stream(self) -> bool:
        return isinstance(self._obj, Iterator)

    def error(self, why: str) -> ResliceError:
        return ResliceError(f"run.track: {self.name!r} cannot survive a resize: {why}")

    def _reported(self) -> Any:
        try:
            return encode(self._obj.get_state())
        except TypeError as error:
            raise self.error(f"in its state, {error}") from None

    def get(self) -> Any:
        """For an iterator, call it at every step. Otherwise it could wrap around to the stale state unnoticed."""
        reported = self._reported()
        if self._pending and reported == self._pending[1]:
            return self._pending[0]
        self._pending = None
        return reported

    def set(self, state: Any) -> None:
        self._obj.set_state(decode(state))
        self._pending = None
        if self.is_stream and (reported := self._reported()) != state:
            self._pending = state, reported

    def next(self) -> str:
        """A digest of the next item."""
        item, self._pending = next(self._obj, None), None
        return digest(item)

    def read_ahead(self, count: int) -> tuple[list[Any], list[str]]:
        """Its states after 0 to `count` items, and the digests of those items."""
        states, items = [self.get()], []
        for _ in range(count):
            items.append(self.next())
            states.append(self.get())
        return states, items

    def peek(self, state: Any) -> str:
        """A digest of the item that follows the state. The iterator is left at that state."""
        item = self.next()
        self.set(state)
        return item


class Tracker:
    def __init__(self, world: World, first_states: dict[str, Any]) -> None:
        self._world, self._first_states = world, first_states
        self._objects: dict[str, _Tracked] = {}
        self._saved: dict[str, Any] = {}
        self._step: int | None = None
        self._recheck = False
        self.first_items: dict[str, str] = {}
        """A digest of each iterator's first item."""
        self._committed: dict[str, Any] = {}
        """Each iterator's state at the last commit. A loop that breaks at its top has read one more item since."""
        self._trials: dict[str, tuple[list[Any], list[int]]] = {}
        """For each iterator: its states after 0, 1, 2... items, and how many it had yielded at each commit."""

    def add(self, name: str, obj: Any) -> None:
        if name in self._objects:
            raise ResliceError(f"run.track: {name!r} is already tracked")
        tracked = _Tracked(name, obj)
        if not (hasattr(obj, "get_state") and hasattr(obj, "set_state")):
            raise tracked.error(f"a {type(obj).__name__} has no get_state and set_state")
        self._objects[name] = tracked
        if self._step is not None:
            self._initialize(tracked)

    def restore(self, step: int, saved: dict[str, Any], first_items: dict[str, str], *, recheck: bool) -> None:
        """With `recheck`, each iterator must show that it is the stream whose position was saved."""
        self._step, self._saved, self.first_items, self._recheck = step, saved, dict(first_items), recheck
        for tracked in self._objects.values():
            self._initialize(tracked)

    def states(self) -> dict[str, Any]:
        """What was restored for a name that is not tracked yet is kept, since it may be tracked later."""
        return self._saved | {name: tracked.get() for name, tracked in self._objects.items()}

    def committed_states(self) -> dict[str, Any]:
        return self.states() | self._committed

    def on_commit(self) -> None:
        self._committed = {name: tracked.get() for name, tracked in self._objects.items() if tracked.is_stream}
        for name in list(self._trials):
            self._check_read_ahead(name)

    def _check_read_ahead(self, name: str) -> None:
        """A loop that reads more in its first step than in its second holds items that it has not trained on."""
        (states, counts), state = self._trials[name], self._objects[name].get()
        if state in states:
            counts.append(states.index(state))
        if state not in states or len(counts) == 2:
            del self._trials[name]
        if len(counts) == 2 and 0 < counts[1] - counts[0] < counts[0]:
            self._world.warn(
                "TrackedReadAhead",
                f"the loop reads {name!r} ahead of its step: {counts[0]} items by the first commit, and"
                f" {counts[1] - counts[0]} by the next. A resume skips what was read and not trained on. Read one item"
                " for each step, and only once that step is certain to run. Prefetch inside the tracked iterator, as"
                " Grain's do",
            )

    def compare_hosts(self) -> None:
        """All ranks must call this together. Any of them may be the next leader, and it restores its own copy."""
        if not self._objects:
            return
        mine = {name: digest_of_json(tracked.get()) for name, tracked in self._objects.items()}
        for name in self._world.agree("tracked", mine, lambda all_: [n for n in mine if _differ(all_, n)]):
            self._world.warn(
                "TrackedDiffers",
                f"the tracked {name!r} differs from host to host, so a resize may bring back any host's state."
                " Update it on every host, not only on the leader",
            )

    def _initialize(self, tracked: _Tracked) -> None:
        name = tracked.name
        # An object that outlives `main` may have advanced since it was first tracked.
        first = self._first_states.setdefault(name, tracked.get())
        if tracked.is_stream:
            self._committed[name] = self._saved.get(name, first)
        if name not in self._saved:
            if self._step:
                self._world.warn("TrackedAfresh", f"step {self._step} holds no state for {name!r}, so it starts anew")
            tracked.set(first)
            self._check_replayable(tracked, first)
            return
        if self._recheck and tracked.is_stream and name in self.first_items:
            tracked.set(first)
            before, self.first_items[name] = self.first_items[name], tracked.next()
            if before != self.first_items[name]:
                self._world.warn(
                    "ExperimentChanged",
                    f"the tracked {name!r} begins with another item than it did before step {self._step}, so its saved"
                    " position belongs to another stream. Its dataset has changed, or is shuffled without a seed",
                )
        tracked.set(self._saved[name])
        if tracked.is_stream:  # Code that runs again before the first step may read it, as an earlier loop does.
            self._trials[name] = tracked.read_ahead(_ITEMS_AT_RESUME)[0], []
            tracked.set(self._saved[name])

    def _check_replayable(self, tracked: _Tracked, first: Any) -> None:
        """A new host restores another host's state, so all hosts must be at the same place in the same stream."""
        upcoming = [tracked.peek(first) for _ in range(2 if tracked.is_stream else 0)]
        if len(set(upcoming)) > 1:
            raise tracked.error("it yields something else after set_state(get_state())")
        if not self._world.agree("track", digest_of_json([first, upcoming]), lambda all_: len(set(all_)) == 1):
            raise tracked.error("it differs from host to host. Read the global batch on each host, then run.shard it")
        if upcoming:
            self.first_items[tracked.name] = upcoming[0]
            self._check_resumable(tracked, first)

    def _check_resumable(self, tracked: _Tracked, first: Any) -> None:
        """A buffer that `get_state` leaves out is empty at the start, so only a resume in mid-stream reveals it."""
        states, items = tracked.read_ahead(_TRIAL_ITEMS)
        tracked.set(states[_TRIAL_RESUMES_AT])
        resumes = all(tracked.next() == item for item in items[_TRIAL_RESUMES_AT:])
        tracked.set(first)
        if tracked.peek(first) != items[0]:
            raise tracked.error("it yields something else after set_state(get_state())")
        self._trials[tracked.name] = states, []
        if not resumes:
            self._world.warn(
                "TrackedInexact",
                f"the tracked {tracked.name!r} yields other items after set_state than it would have, so each resume"
                " skips or repeats some. It probably has a shuffle buffer that get_state leaves out",
            )


def _differ(digests: list[dict[str, str]], name: str) -> bool:
    return len({of_host.get(name) for of_host in digests}) > 1
