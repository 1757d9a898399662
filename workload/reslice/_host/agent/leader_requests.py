"""Performs the effects that need the epoch's leader. Each runs in a thread, because a lost leader may never answer."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import assert_never

from reslice._host.agent.machine import effects, inputs
from reslice._host.agent.machine.state import Agent
from reslice._host.peers.connection import PeerError
from reslice._host.peers.rendezvous import RendezvousClient
from reslice.protocol import Directive

_POLL_SECONDS = 1.0


def ask_leader(
    effect: effects.LeaderEffect, agent: Callable[[], Agent], answer: Callable[[inputs.Input], None]
) -> None:
    """`agent` gives the current state, from which a request that repeats sees whether it is still needed."""

    def run() -> None:
        match effect:
            case effects.AskIfUnderWay():
                answer(_ask_if_under_way(effect))
            case effects.RaiseFlags():
                _raise_flags(effect, agent)
            case effects.ProposeStartFailure():
                answer(_propose_start_failure(effect))
            case effects.WatchStart():
                if failure := _watch_start(effect, agent):
                    answer(failure)
            case _:
                assert_never(effect)

    threading.Thread(target=run, name="reslice-leader", daemon=True).start()


def _client(directive: Directive) -> RendezvousClient:
    return RendezvousClient(directive, timeout=directive.deadlines.heartbeat)


def _ask_if_under_way(effect: effects.AskIfUnderWay) -> inputs.Input:
    try:
        under_way = _client(effect.directive).is_under_way(proposed=False)
    except PeerError:  # The leader is lost or has moved on, so nobody can be drained.
        under_way = False
    return inputs.UnderWayAnswered(effect.directive.epoch, under_way)


def _raise_flags(effect: effects.RaiseFlags, agent: Callable[[], Agent]) -> None:
    """If the leader is lost, the epoch ends anyway. If it is not, it must still get the flags."""
    while agent().epoch == effect.directive.epoch:
        with suppress(PeerError):
            RendezvousClient(effect.directive).raise_flags(*effect.flags)
            return
        time.sleep(_POLL_SECONDS)


def _start_failure_topic(attempt: int) -> str:
    return f"start failure/{attempt}"


def _propose_start_failure(effect: effects.ProposeStartFailure) -> inputs.Input:
    directive, attempt = effect.directive, effect.attempt
    try:
        first = _client(directive).propose(_start_failure_topic(attempt), (directive.rank or 0, effect.failures))
    except PeerError:
        first = None
    return inputs.StartFailureAnswered(directive.epoch, attempt, first)


def _watch_start(effect: effects.WatchStart, agent: Callable[[], Agent]) -> inputs.Input | None:
    """Waits before its first poll, so that a quick start puts no load on the leader."""
    leader, topic = _client(effect.directive), _start_failure_topic(effect.attempt)
    time.sleep(_POLL_SECONDS)
    while agent().is_joining(effect.directive.epoch, effect.attempt):
        with suppress(PeerError):
            if first := leader.proposal(topic):
                return inputs.StartFailureAnswered(effect.directive.epoch, effect.attempt, tuple(first))
        time.sleep(_POLL_SECONDS)
    return None
