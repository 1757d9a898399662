"""What a trainer's events and its exit mean."""

import logging
import signal
from dataclasses import replace

from reslice._host.agent.machine import effects, inputs, start_retries
from reslice._host.agent.machine.changes import Transition, exit_with, report_fault, with_member
from reslice._host.agent.machine.state import (
    Agent,
    Finished,
    JoinFailed,
    Joining,
    Leaving,
    Member,
    Paused,
    Returned,
    Stopped,
    Training,
    Unwinding,
)
from reslice._host.control import events
from reslice.protocol import Fault, Notice, Rescue

UNWIND_SECONDS = 10.0
"""How long a script may clean up at a planned resize. A pod on a spot node has 15 seconds in all."""
_CRASH_REPORT_DELAY = 0.05
"""If the whole pod is being killed, the agent dies within this time, and so does not report a crash."""


def on_event(agent: Agent, member: Member, event: events.Event, now: float) -> Transition:
    todo: list[effects.Effect] = []
    agent, member = _note_progress(agent, member, event, now)
    match event:
        case events.Committed(step=step):
            agent = replace(agent, last_step=step)
            member = replace(member, step=step, commits=member.commits + 1, untried_executables=frozenset())
        case events.Restored(step=step):
            member = replace(member, step=step)
        case events.TryingExecutable(key=key):
            member = replace(member, untried_executables=member.untried_executables | {key})
        case events.Entered(phase="start") if isinstance(member.stage, Joining | JoinFailed):
            agent, member = replace(agent, start_failures=0), replace(member, stage=Training())
        case events.Entered(phase="paused"):
            member = replace(member, stage=Paused())
        case events.Entered(phase=phase) if isinstance(member.stage, Training | Returned):
            returned = replace(member, stage=Returned(), rescue_seconds=None)
            member = returned if phase == "returned" else replace(member, stage=Training())
        case events.RescueReady(seconds=seconds):
            member = replace(member, rescue_seconds=seconds)
        case events.RescueEnded():
            member = replace(member, rescue_seconds=None)
        case events.StackTaken(stack=stack) if stack.request == agent.stack_request:
            agent = replace(agent, stack_due_at=None)
        case events.Unwinding():
            member = replace(member, stage=Unwinding(kill_at=now + UNWIND_SECONDS), rescue_seconds=None)
            todo.append(events.Entered(phase="save"))
        case events.Faulted(fault=fault, exit_code=code):
            member = replace(member, has_raised=fault.kind == "error" and agent.terminated_at is None)
            return report_fault(replace(agent, exit_code=code), member, fault)
        case events.StartFailed(message=message):
            return start_retries.on_own_failure(agent, member, message)
        case events.HostUnfit():
            return exit_with(agent, 1)
    return with_member(agent, member), [*todo, event]


def _note_progress(agent: Agent, member: Member, event: events.Event, now: float) -> tuple[Agent, Member]:
    match event, agent.role:
        case events.Entered(phase=phase), _:
            member = replace(member, phase=phase, active_at=now)
        case events.Committed(), _:
            longest = max(member.longest_step, now - member.active_at if member.phase == "step" else 0)
            phase = "user" if member.phase == "user" else "step"
            member = replace(member, phase=phase, active_at=now, longest_step=longest)
        case events.RescueReady() | events.RescueEnded(), Leaving(waiting_since=float()) as leaving:
            agent = replace(agent, role=replace(leaving, waiting_since=now))
    return agent, member


def kill_if_cleanup_is_late(agent: Agent, now: float) -> Transition:
    match agent.role:
        case Member(stage=Unwinding(kill_at), trainer=trainer) as member if trainer and kill_at and now > kill_at:
            message = f"the script was ended because it took more than {UNWIND_SECONDS:g} s to clean up for a resize"
            return replace(agent, role=replace(member, stage=Unwinding(kill_at=None))), [
                effects.Log(logging.WARNING, message),
                events.Noticed(notice=Notice(reason="CleanupFailed", message=message)),
                effects.EndChild(trainer.child),
            ]
    return agent, []


def on_exit(agent: Agent, member: Member, exited: inputs.ChildExited, now: float) -> Transition:
    member = replace(member, trainer=None)
    if isinstance(agent.role, Leaving):
        todo: list[effects.Effect] = [] if agent.role.waiting_since is None else [effects.EndChild(exited.child)]
        if todo and member.rescue_seconds:
            unfinished = Rescue(failure=f"the trainer ended with code {exited.code} before it was saved")
            todo.append(events.RescueEnded(rescue=unfinished))
        return with_member(agent, member), todo
    code = exited.code
    if not isinstance(member.stage, Unwinding | Paused):  # It may have paused only to save after the script's error.
        agent = replace(agent, exit_code=128 - code if code < 0 else code)
    agent, todo = _judge_exit(agent, member, exited, now)
    return agent, [*todo, effects.EndChild(exited.child)]  # Its workers may still have the accelerators open.


def _judge_exit(agent: Agent, member: Member, exited: inputs.ChildExited, now: float) -> Transition:
    stage, code = member.stage, exited.code
    if isinstance(stage, Unwinding | Paused):  # The state is safe, however the cleanup has ended.
        return with_member(agent, replace(member, stage=Paused())), [events.Entered(phase="paused")]
    is_starting = isinstance(stage, Joining | JoinFailed)
    if not is_starting:
        member = replace(member, stage=Stopped())

    if code == 0 and isinstance(stage, Returned):
        idle = events.Entered(phase="idle")
        if member.directive.rank == 0:
            return replace(agent, role=Finished(now)), [idle, events.Announced(flag="finished")]
        return with_member(agent, member), [idle]
    if code >= 0:
        message = f"the script exited with code {code}" + ("" if code else " before main() had returned")
        if member.step is not None and not isinstance(stage, Returned):
            message += f", after step {member.step}"
        return report_fault(agent, member, Fault(kind="error", message=message))

    message = f"the trainer was killed by signal {-code} ({signal.strsignal(-code)})"
    if exited.out_of_memory:
        message += ". The kernel reports running out of memory; give the host more, or set snapshot.copies to 1"
    if is_starting and -code in (signal.SIGABRT, signal.SIGSEGV):  # XLA and libtpu abort when they fail to start.
        return start_retries.on_own_failure(agent, member, message)
    if -code == signal.SIGTERM and agent.terminated_at is not None:
        return with_member(agent, member), []
    agent, todo = report_fault(agent, member, Fault(kind="crash", message=message))
    return agent, [effects.Sleep(_CRASH_REPORT_DELAY), *todo]
