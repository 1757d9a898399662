"""Tries again when an epoch's trainers fail to start JAX, as they may while the last one's devices are still busy.

JAX cannot be started twice in a process, and the ranks must start it together. So every agent replaces its trainer.
The epoch stays the same, so the operator counts no restart.
"""

import logging
from dataclasses import replace

from reslice._host.agent.machine import effects, inputs
from reslice._host.agent.machine.changes import Transition, exit_with, report_fault, with_member
from reslice._host.agent.machine.state import Agent, AwaitingStandby, JoinFailed, Joining, Member, Stopped
from reslice._host.errors import clipped
from reslice.protocol import Fault

BACKOFF_SECONDS = (1.0, 2.0, 4.0, 8.0)
"""The pause after each failure of one host. A host that fails once more than this gives up."""


def on_own_failure(agent: Agent, member: Member, error: str) -> Transition:
    match member.stage:
        case Joining(attempt, error=None):
            proposal = effects.ProposeStartFailure(member.directive, attempt, agent.start_failures + 1)
            return with_member(agent, replace(member, stage=Joining(attempt, error))), [proposal]
        case JoinFailed(error=None) as failed:
            member = replace(member, stage=replace(failed, error=error))
    return with_member(agent, member), []


def on_answer(agent: Agent, member: Member, answer: inputs.StartFailureAnswered, now: float) -> Transition:
    stage = member.stage
    if not isinstance(stage, Joining) or stage.attempt != answer.attempt:
        return agent, []
    if answer.first is None:
        fault = Fault(kind="link", message=clipped(f"lost touch with the leader while JAX started: {stage.error}"))
        return report_fault(agent, replace(member, stage=Stopped()), fault)

    rank, failures = answer.first
    # Only the first host to fail counts the failure, because it has broken the start of the others.
    failed_first = rank == member.directive.rank
    retry_at = now + BACKOFF_SECONDS[failures - 1] if failures <= len(BACKOFF_SECONDS) else None
    if failed_first and retry_at is None:
        message = f"giving up this host, because JAX failed to start {failures} times: {stage.error}"
        return exit_with(agent, 1, effects.Log(logging.ERROR, message))
    failed = JoinFailed(stage.attempt, stage.error, retry_at, failures if failed_first else agent.start_failures)
    return with_member(agent, replace(member, stage=failed)), []


def retry_if_due(agent: Agent, now: float) -> Transition:
    match agent.role:
        case Member(stage=JoinFailed() as failed) as member if failed.retry_at is not None and now >= failed.retry_at:
            reason = failed.error or "it failed on another host"
            todo: list[effects.Effect] = [effects.Log(logging.WARNING, f"trying again to start JAX: {reason}")]
            if member.trainer:
                todo.append(effects.EndChild(member.trainer.child))
            member = replace(member, stage=AwaitingStandby(failed.attempt + 1), trainer=None)
            return replace(agent, role=member, start_failures=failed.own_failures), todo
    return agent, []
