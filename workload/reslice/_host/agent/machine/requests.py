"""Passes the operator's requests on to the trainer: for its stack, and for a drill's delay."""

from dataclasses import replace

from reslice._host.agent.machine import effects
from reslice._host.agent.machine.changes import Transition, with_member
from reslice._host.agent.machine.state import Agent, Training
from reslice._host.assignment import DUMP_SIGNAL, Order
from reslice._host.control import events
from reslice.protocol import Stack

STACK_SECONDS = 2.0


def ask_for_stack(agent: Agent, now: float) -> Transition:
    """The agent answers for a trainer that cannot, as when it is stopped or one of its threads holds the GIL."""
    request, trainer = agent.directive.checks.stack_request if agent.directive else None, agent.trainer
    if request and request != agent.stack_request:
        agent = replace(agent, stack_request=request, stack_due_at=now + STACK_SECONDS)
        if trainer:
            return agent, [effects.Send(trainer.child, Order(stack_request=request))]
    if agent.stack_request is None or agent.stack_due_at is None or (trainer and now < agent.stack_due_at):
        return agent, []
    empty = events.StackTaken(stack=Stack(request=agent.stack_request))
    dump = [effects.SignalChild(trainer.child, DUMP_SIGNAL)] if trainer else []
    return replace(agent, stack_due_at=None), [*dump, empty]


def pass_on_delay(agent: Agent, _now: float) -> Transition:
    member, trainer, directive = agent.member, agent.trainer, agent.directive
    if not (member and trainer and directive) or directive.checks.delay == trainer.delay:
        return agent, []
    if not isinstance(member.stage, Training):
        return agent, []
    member = replace(member, trainer=replace(trainer, delay=directive.checks.delay))
    return with_member(agent, member), [effects.Send(trainer.child, Order(delay=directive.checks.delay))]
