"""The agent's transition function. It first takes note of the input, and then applies each rule once."""

import signal
from dataclasses import replace
from typing import assert_never

from reslice._host.agent.machine import (
    effects,
    epochs,
    inputs,
    requests,
    standbys,
    start_retries,
    stuck_drains,
    trainers,
)
from reslice._host.agent.machine.changes import Transition, exit_with, with_member
from reslice._host.agent.machine.state import Agent, Exited, Finished, Member, Paused, Training, Unwinding
from reslice._host.control import events
from reslice._host.control.channel import TERMINATED

FINISH_TIMEOUT = 60.0
"""How long a leader whose script has finished waits for the operator to hear of it."""


def transition(agent: Agent, happened: inputs.Input, now: float) -> Transition:
    if isinstance(agent.role, Exited):
        return agent, []
    agent, todo = _receive(agent, happened, now)
    for rule in (
        _exit_if_done,
        trainers.kill_if_cleanup_is_late,
        start_retries.retry_if_due,
        stuck_drains.break_off_if_stuck,
        epochs.follow_directive,
        standbys.assign_if_needed,
        standbys.start_if_needed,
        requests.ask_for_stack,
        requests.pass_on_delay,
    ):
        if isinstance(agent.role, Exited):
            break
        agent, more = rule(agent, now)
        todo += more
    return agent, todo + (_check_deadline(agent) if isinstance(happened, inputs.Tick) else [])


def _receive(agent: Agent, happened: inputs.Input, now: float) -> Transition:
    """Inputs from a child that has been replaced, and answers about an earlier epoch, are ignored."""
    member, trainer, standby = agent.member, agent.trainer, agent.standby
    match happened:
        case inputs.Tick():
            pass
        case inputs.DirectiveReceived(directive):
            return replace(agent, directive=directive), []
        case inputs.Dismissed(save):
            return replace(agent, dismissed=True, saves_before_exit=save), []
        case inputs.Signalled(signal.SIGTERM):
            if agent.terminated_at is None and not isinstance(agent.role, Finished):
                return replace(agent, terminated_at=now), [events.Announced(flag="terminating")]
        case inputs.Signalled(number):
            if trainer:
                return agent, [effects.SignalChild(trainer.child, number)]
        case inputs.StandbyReady(child):
            if standby and standby.child == child:
                return replace(agent, standby=replace(standby, ready=True)), [events.Announced(flag="ready")]
        case inputs.TrainerEvent(child, event):
            if member and trainer and trainer.child == child:
                return trainers.on_event(agent, member, event, now)
        case inputs.ChildExited(child, code):
            if standby and standby.child == child:
                return standbys.on_exit(agent, standby, code)
            if member and trainer and trainer.child == child:
                return trainers.on_exit(agent, member, happened, now)
        case inputs.DeadlineMissed(epoch):
            if member and epoch == agent.epoch:
                return with_member(agent, replace(member, faulted=True)), []
        case inputs.UnderWayAnswered(epoch, under_way):
            if member and epoch == agent.epoch:
                return with_member(agent, replace(member, under_way="yes" if under_way else "no")), []
        case inputs.StartFailureAnswered(epoch):
            if isinstance(agent.role, Member) and epoch == agent.epoch:
                return start_retries.on_answer(agent, agent.role, happened, now)
        case _:
            assert_never(happened)
    return agent, []


def _exit_if_done(agent: Agent, now: float) -> Transition:
    directive = agent.directive
    if directive and directive.ended:
        return exit_with(agent, 0 if directive.succeeded else agent.exit_code or 1)
    if isinstance(agent.role, Finished) and (agent.dismissed or now - agent.role.at > FINISH_TIMEOUT):
        return exit_with(agent, 0)
    if (agent.dismissed and not _is_still_saving(agent)) or (agent.terminated_at is not None and directive is None):
        return exit_with(agent, TERMINATED)
    return agent, []


def _is_still_saving(agent: Agent) -> bool:
    role = agent.role
    if not (agent.saves_before_exit and isinstance(role, Member)):
        return False
    return role.trainer is not None and not role.faulted and isinstance(role.stage, Training | Unwinding)


def _check_deadline(agent: Agent) -> list[effects.Effect]:
    """Unwinding has a deadline of its own, and missing that one is no fault."""
    role, directive = agent.role, agent.directive
    if directive and isinstance(role, Member) and not role.faulted and not isinstance(role.stage, Unwinding | Paused):
        return [
            effects.CheckDeadline(directive.deadlines, handover=directive.graceful or directive.checks.hold_trainers)
        ]
    return []
