"""Pairs hosts for a small collective, round after round, until each has passed or has run out of partners.

A pair that fails shows only that one of the two is bad. So in the next round each of them meets a host that has passed.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from reslice.protocol import Checked
from reslice_operator.api.checks import CheckNotes
from reslice_operator.plan.inputs import PlanInputs

_TRIES = 3
"""Two rounds find the culprit. With three hosts in all, or with one left over in the first round, it takes a third."""
_HOPELESS = 4
"""If so many hosts have tried and none has passed, more rounds would only hold up the job."""
_ROUND_SECONDS = 300.0
"""Hosts end their own meetings sooner. This is for one that never answers."""


class Partner(NamedTuple):
    name: str
    checked: Checked
    is_idle: bool

    @property
    def is_waiting(self) -> bool:
        return self.is_idle and not self.checked.paired and len(self.checked.meetings) < _TRIES


def pair_up(hosts: Sequence[Partner]) -> tuple[tuple[str, str], ...]:
    """A host that trains is the last choice, because it cannot lend its devices."""
    waiting = {host.name: host for host in hosts if host.is_waiting}
    if not any(host.checked.paired for host in hosts) and sum(bool(h.checked.meetings) for h in hosts) >= _HOPELESS:
        waiting = {name: host for name, host in waiting.items() if not host.checked.meetings}
    passed = {host.name: host for host in hosts if host.is_idle and host.checked.paired}
    training = {host.name: host for host in hosts if not host.is_idle}
    pairs = []
    for name in list(waiting):
        if host := waiting.pop(name, None):
            met = {meeting.peer for meeting in host.checked.meetings}
            if peer := next((each for each in chain(passed, waiting, training) if each not in met), None):
                pairs.append((name, peer))
                for group in (passed, waiting, training):
                    group.pop(peer, None)
    return tuple(pairs)


def next_round(inputs: PlanInputs, notes: CheckNotes, hosts: Sequence[Partner], unheard: set[str]) -> CheckNotes:
    """Nobody waits for a pair of which one has gone. After a restart of the operator, an `unheard` one has not."""
    present = unheard | {host.name for host in hosts}
    done = {host.name for host in hosts if any(meeting.round == notes.round for meeting in host.checked.meetings)}
    is_open = any(present.issuperset(pair) and not done.issuperset(pair) for pair in notes.pairs)
    if is_open and inputs.waited_since(notes.round_since) < _ROUND_SECONDS:
        return notes
    if pairs := pair_up(hosts):
        return replace(notes, round=notes.round + 1, round_since=inputs.now, pairs=pairs)
    return replace(notes, pairs=())
