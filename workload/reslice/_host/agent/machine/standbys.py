"""Keeps a child waiting with its imports done, so that the next epoch starts at once."""

import logging
from dataclasses import replace

from reslice._host.agent.machine import effects
from reslice._host.agent.machine.changes import Transition, exit_with
from reslice._host.agent.machine.state import (
    Agent,
    AwaitingStandby,
    Joining,
    Leaving,
    Member,
    Paused,
    Standby,
    Trainer,
)
from reslice._host.control import events

FIRST_STEPS = 3
MAX_STANDBY_DELAY = 10.0
"""A new standby's imports would slow a recovery, so they wait for its first steps, but at most this long."""
MAX_STANDBY_FAILURES = 3


def assign_if_needed(agent: Agent, now: float) -> Transition:
    if agent.directive and agent.directive.checks.hold_trainers:
        return agent, []
    match agent.role, agent.standby:
        case Member(stage=AwaitingStandby(attempt)) as member, Standby(child, ready=True):
            member = replace(member, stage=Joining(attempt), trainer=Trainer(child, now))
            return replace(agent, role=member, standby=None), [
                effects.Assign(child, member.directive, attempt),
                effects.WatchStart(member.directive, attempt),
                events.Announced(flag="ready", value=False),
            ]
    return agent, []


def start_if_needed(agent: Agent, now: float) -> Transition:
    if agent.standby or isinstance(agent.role, Leaving) or _is_recovering(agent, now):
        return agent, []
    child = agent.children_started + 1
    return replace(agent, standby=Standby(child), children_started=child), [effects.StartStandby(child)]


def _is_recovering(agent: Agent, now: float) -> bool:
    member = agent.member
    if member is None or member.trainer is None or now - member.trainer.assigned_at >= MAX_STANDBY_DELAY:
        return False
    return not (member.commits >= FIRST_STEPS or member.faulted or isinstance(member.stage, Paused))


def on_exit(agent: Agent, standby: Standby, code: int) -> Transition:
    failures = 0 if standby.ready else agent.standby_failures + 1
    warning = effects.Log(logging.WARNING, f"the standby exited with code {code}")
    if failures >= MAX_STANDBY_FAILURES:
        return exit_with(agent, code if code > 0 else 1, warning)
    agent = replace(agent, standby=None, standby_failures=failures)
    return agent, [warning, effects.EndChild(standby.child), events.Announced(flag="ready", value=False)]
