"""The agent's requests to the leader that repeat."""

from dataclasses import replace
from functools import partial

from reslice._host.agent import leader_requests
from reslice._host.agent.machine import effects, inputs
from reslice._host.agent.machine.state import Agent, Joining, Member, Training
from reslice._host.peers.rendezvous import DRAIN, SAVE, RendezvousClient
from reslice._host.peers.server import PeerServer
from reslice.protocol import Directive


def directive_of(server):
    return Directive(epoch=1, secret="secret", leader=server.address, rank=0, slices=(0,))


def test_flags_are_sent_again_until_the_leader_has_them_or_the_epoch_is_over(monkeypatch):
    monkeypatch.setattr(leader_requests, "_POLL_SECONDS", 0)
    secrets = iter(["wrong"] * 3)
    server = PeerServer("127.0.0.1", [], lambda: next(secrets, "secret"))
    effect, leader = effects.RaiseFlags(directive_of(server), (SAVE, DRAIN)), RendezvousClient(directive_of(server), 30)
    epochs = iter([1, 2])
    leader_requests._raise_flags(effect, lambda: Agent(epoch=next(epochs)))
    leader_requests._raise_flags(effect, lambda: Agent(epoch=1))
    assert (list(epochs), leader.is_raised(SAVE), leader.is_raised(DRAIN)) == ([], True, True)
    server.close()


def test_another_hosts_failed_start_is_watched_for_only_while_this_attempt_lasts(serve, monkeypatch):
    monkeypatch.setattr(leader_requests, "_POLL_SECONDS", 0)
    directive = directive_of(serve())
    joining, watch = Member(directive, Joining(0)), effects.WatchStart(directive, 0)
    leader_requests._propose_start_failure(effects.ProposeStartFailure(directive, 0, failures=2))
    found = [
        leader_requests._watch_start(watch, partial(Agent, replace(joining, stage=stage), epoch))
        for stage, epoch in [(Joining(0), 1), (Joining(1), 1), (Training(), 1), (Joining(0), 2)]
    ]
    assert found == [inputs.StartFailureAnswered(1, 0, (0, 2)), None, None, None]
