"""Follows the operator from epoch to epoch: when the trainer is to drain, to rescue its state, or to be killed."""

import logging
from dataclasses import replace
from typing import Literal

from reslice._host.agent.machine import effects
from reslice._host.agent.machine.changes import EXIT_GRACE, Transition
from reslice._host.agent.machine.state import Agent, Idle, Leaving, Member, Paused, Returned, Unwinding
from reslice._host.assignment import Order
from reslice._host.control import events
from reslice._host.control.channel import OPERATOR_TIMEOUT
from reslice._host.peers.rendezvous import DRAIN, SAVE
from reslice.protocol import Directive, Rescue, replaced

RAISED_SECONDS = 2.0
"""How long a script that has failed gets for the code around its `main`, once its state is rescued."""


def follow_directive(agent: Agent, now: float) -> Transition:
    directive = agent.directive
    if directive is None:
        return agent, []
    is_new = directive.epoch > agent.epoch
    match agent.role:
        case Leaving(member=Member(trainer=None), successor=successor):
            return _enter(agent, successor, now)
        case Leaving(member, successor, float(since)) if now >= since + _patience(member):
            late = [Rescue.too_late(member.rescue_seconds)] if member.rescue_seconds else []
            agent, todo = _end_trainer(agent, member, successor, now)
            return agent, [*(events.RescueEnded(rescue=rescue) for rescue in late), *todo]
        case Idle() if is_new:
            return _enter(agent, directive, now)
        case Idle(holds_snapshots=True) if not directive.holds_state:
            # They would be stale by the time that this host joins again.
            return replace(agent, role=Idle()), [effects.ClearSnapshots()]
        case Member() as member if agent.saves_before_exit:
            return _drain(agent, member, save=True)
        case Member() as member if is_new:
            return _hand_over(agent, member, directive, now)
        case Member() as member if directive.save or _is_operator_late(agent, now):
            return _drain(agent, member, save=True)
    return agent, []


def _is_operator_late(agent: Agent, now: float) -> bool:
    """After SIGTERM, a pod that the operator has not taken out of the epoch saves a checkpoint unasked."""
    return agent.terminated_at is not None and now - agent.terminated_at > OPERATOR_TIMEOUT


def _hand_over(agent: Agent, member: Member, successor: Directive, now: float) -> Transition:
    match _has_steps_to_keep(member) if successor.graceful else "no":
        case "yes":
            return _drain(agent, member, save=successor.save)
        case "asked":
            return agent, []
        case "unasked":
            return replace(agent, role=replace(member, under_way="asked")), [effects.AskIfUnderWay(member.directive)]
    # A host that has been dropped serves no snapshot, and a rollback wants an older state anyway.
    if member.trainer and member.rescue_seconds and successor.holds_state and successor.rollback.ceiling is None:
        order = effects.Send(member.trainer.child, Order(rescue=True))
        return replace(agent, role=Leaving(member, successor, now)), [order]
    if member.trainer and member.has_raised:
        return replace(agent, role=Leaving(replace(member, rescue_seconds=None), successor, now)), []
    return _end_trainer(agent, member, successor, now)


def _patience(member: Member) -> float:
    return member.rescue_seconds or (RAISED_SECONDS if member.has_raised else 0)


def _end_trainer(agent: Agent, member: Member, successor: Directive, now: float) -> Transition:
    if member.trainer is None:
        return _enter(agent, successor, now)
    grace = 0 if agent.terminated_at is None else EXIT_GRACE
    return replace(agent, role=Leaving(member, successor)), [effects.EndChild(member.trainer.child, grace)]


def _has_steps_to_keep(member: Member) -> Literal["unasked", "asked", "yes", "no"]:
    """Whether the trainer may have steps that no snapshot holds.

    Before this host's first commit only the leader can tell, because another host may have committed already.
    """
    if member.trainer is None or member.faulted or isinstance(member.stage, Paused):
        return "no"
    if member.commits or isinstance(member.stage, Returned | Unwinding):
        return "yes"
    return member.under_way


def _drain(agent: Agent, member: Member, *, save: bool) -> Transition:
    # SAVE goes first, because the leader looks for it as soon as the ranks have stopped.
    flags = tuple(flag for flag in ((SAVE, DRAIN) if save else (DRAIN,)) if flag not in member.flags)
    if not flags:
        return agent, []
    member = replace(member, flags=member.flags.union(flags))
    note = effects.Log(logging.DEBUG, f"draining epoch {agent.epoch}")
    return replace(agent, role=member), [note, effects.RaiseFlags(member.directive, flags)]


def _enter(agent: Agent, directive: Directive, now: float) -> Transition:
    """Moves to the directive's epoch. The previous epoch's trainer is gone by now."""
    previous, todo = agent.member, list[effects.Effect]()
    # With the same members as before, no slice was lost, so a newly loaded executable is the likely cause.
    if previous and previous.faulted and previous.untried_executables and directive.slices == previous.directive.slices:
        todo.append(effects.RejectExecutables(previous.untried_executables))
    was_paused = previous is not None and isinstance(previous.stage, Paused)
    todo.append(effects.EnterEpoch(directive.epoch, abrupt=not (directive.graceful or was_paused)))

    role: Idle | Member = Idle(holds_snapshots=True)
    if directive.rank is not None:
        reached = max(directive.history.reached, agent.last_step)
        role = Member(replaced(directive, history=replaced(directive.history, reached=reached)))
        todo.append(events.Entered(phase="join", first_start=not reached))
    # A later directive may have come while the trainer was being killed.
    agent, more = follow_directive(replace(agent, role=role, epoch=directive.epoch), now)
    return agent, todo + more
