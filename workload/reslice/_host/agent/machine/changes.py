"""The small steps that several rules share."""

from dataclasses import replace

from reslice._host.agent.machine.effects import Effect, EndChild, Exit
from reslice._host.agent.machine.state import Agent, Exited, Leaving, Member
from reslice._host.control import events
from reslice._host.errors import clipped
from reslice.protocol import Fault

Transition = tuple[Agent, list[Effect]]
EXIT_GRACE = 1.0
"""How long a script gets to handle SIGTERM when its pod is going away."""


def with_member(agent: Agent, member: Member) -> Agent:
    role = agent.role
    return replace(agent, role=replace(role, member=member) if isinstance(role, Leaving) else member)


def report_fault(agent: Agent, member: Member, fault: Fault) -> Transition:
    """Slurm sends SIGTERM to a loader's workers too, so an error that follows it says nothing about the script."""
    if fault.kind == "error" and agent.terminated_at is not None:
        fault = Fault(kind="crash", message=clipped(f"the script failed after its host had SIGTERM: {fault.message}"))
    return with_member(agent, replace(member, faulted=True)), [events.Faulted(fault=fault)]


def exit_with(agent: Agent, code: int, *first: Effect) -> Transition:
    effects = list(first)
    if agent.standby:
        effects.append(EndChild(agent.standby.child))
    if agent.trainer:
        effects.append(EndChild(agent.trainer.child, EXIT_GRACE))
    return replace(agent, role=Exited(code), standby=None), [*effects, Exit(code)]
