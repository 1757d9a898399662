"""Collects the hosts' stacks when a step is overdue or a user asks, groups them, and finds the odd ones out."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from reslice.protocol import Stack
from reslice_operator.api.health import StackGroup, Stacks
from reslice_operator.api.status import Status, with_control
from reslice_operator.api.wording import counted
from reslice_operator.plan.inputs import PlanInputs
from reslice_operator.plan.observed import Host

OVERDUE = "overdue"
_ANSWER_SECONDS = 5.0
_MAX_GROUPS, _MAX_NAMES, _MAX_ASKED = 8, 4, 4


class _Answer(NamedTuple):
    rank: int
    """The host's."""
    name: str
    step: int | None
    stack: Stack


def hang_request(status: Status) -> str:
    return f"hang/{status.epoch}"


def overdue_request(status: Status) -> str:
    return f"{OVERDUE}/{status.epoch}/{status.step}"


def is_collecting(status: Status) -> bool:
    return status.control.health.stacks is not None and status.control.health.stacks.groups is None


def update(inputs: PlanInputs, status: Status, *, hung: bool) -> Status:
    """One request is served at a time."""
    notes, hosts = status.control.health, inputs.reporting_hosts(status, status.members)
    if not is_collecting(status):
        reports = [report for _, report in inputs.entered(status, status.members)]
        # When a hang ends, one host reports its next step while another's last word is still that it is overdue.
        is_overdue = any(report.training.overdue and (report.training.step or 0) >= status.step for report in reports)
        overdue = is_overdue and overdue_request(status)
        wanted = hung and hang_request(status), inputs.observed.requests.stacks, overdue
        if request := next((each for each in wanted if each and each not in notes.asked), None):
            asked = (*notes.asked, request)[-_MAX_ASKED:]
            notes = replace(notes, stacks=Stacks(request=request, asked_at=inputs.now), asked=asked)
    if notes.stacks and notes.stacks.groups is None:
        notes = replace(notes, stacks=_collect(inputs, status, notes.stacks, hosts))
    return with_control(status, health=notes)


def _collect(inputs: PlanInputs, status: Status, stacks: Stacks, hosts: Sequence[Host]) -> Stacks:
    answers, is_complete = [], True
    for rank, host in enumerate(hosts):
        report = host.heard.report if host.heard else None
        given = [stack for stack in report.stacks if stack.request == stacks.request] if report else []
        step = report.training.step if report else None
        step = status.step if inputs.traits.wraps_command else step  # Most ranks print none.
        for stack in given or [Stack(request="")]:
            names = [f"rank {each} on {host}" for each in stack.ranks] or [str(host)]
            answers += [_Answer(rank, name, step, stack) for name in names]
        is_complete &= bool(given)
    if not is_complete and inputs.waited_since(stacks.asked_at) < _ANSWER_SECONDS:
        return stacks
    odd = _odd_ones(answers)
    groups, slices = _groups(answers, odd), {answer.rank // inputs.spec.shape.hosts for answer in odd}
    culprit = odd[0].rank if len(slices) == 1 else None
    summary = _summary(groups, "rank" if inputs.traits.wraps_command else "host")
    return replace(stacks, groups=groups[:_MAX_GROUPS], hosts=len(answers), culprit=culprit, summary=summary)


def _odd_ones(answers: Sequence[_Answer]) -> list[_Answer]:
    """A host that waits for its devices is only held up by another, wherever its own code has stopped."""
    idle = [answer for answer in answers if not answer.stack.waiting]
    for suspects in ([answer for answer in answers if not answer.stack.frames], idle):
        if 0 < len(suspects) <= len(answers) / 2:
            return suspects
    common = max(_by_place(answers), key=len, default=[])
    names = {answer.name for answer in common}
    return [answer for answer in idle if answer.name not in names] if len(common) > len(answers) / 2 else []


def _by_place(answers: Sequence[_Answer]) -> list[list[_Answer]]:
    groups = defaultdict[object, list[_Answer]](list)
    for answer in answers:
        groups[answer.stack.frames, answer.stack.waiting].append(answer)
    return list(groups.values())


def _groups(answers: Sequence[_Answer], odd: Sequence[_Answer]) -> tuple[StackGroup, ...]:
    names = {answer.name for answer in odd}
    groups = (
        StackGroup(
            hosts=tuple(answer.name for answer in group[:_MAX_NAMES]),
            count=len(group),
            step=min((answer.step for answer in group if answer.step is not None), default=None),
            frames=group[0].stack.frames,
            place=group[0].stack.place,
            waiting=group[0].stack.waiting,
            odd=group[0].name in names,
        )
        for group in _by_place(answers)
    )
    return tuple(sorted(groups, key=lambda group: (not group.odd, -group.count)))


def _summary(groups: Sequence[StackGroup], noun: str) -> str:
    def where(group: StackGroup) -> str:
        if not group.frames:
            return "no answer from the trainer"
        return f"{'waiting for the devices ' * group.waiting}at {group.place}"

    if not groups:
        return ""
    first, usual = groups[0], next((group for group in groups if not group.odd), groups[0])
    if first.odd:
        more = sum(group.count for group in groups if group.odd) - 1
        odd = f"The odd one out is {first.hosts[0]}{f' and {more} more' * (more > 0)}: {where(first)}"
        return f"{odd}, after step {first.step or 0}. {counted(usual.count, f'other {noun}')}: {where(usual)}"
    total = sum(group.count for group in groups)
    if total == 1:
        return f"It is {where(first)}"
    places = "; ".join(f"{group.count} of {total}: {where(group)}" for group in groups[:2])
    return f"No {noun} stands out. {places}"
