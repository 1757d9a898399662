"""Records each verdict against a host that does harm, and takes its slice out of the job."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from reslice.protocol.checks import CheckName
from reslice.protocol.text import shorten
from reslice_operator.api.health import Verdict
from reslice_operator.api.resize import Cause
from reslice_operator.api.status import Status, with_control
from reslice_operator.plan.health.backoff import REMEMBERED_SECONDS, is_flapping
from reslice_operator.plan.health.groups import short_reason
from reslice_operator.plan.inputs import PlanInputs
from reslice_operator.plan.observed import Host

_MAX_REMEMBERED = 32
_MAX_EVIDENCE = 600
_KILLED = re.compile(r".* by signal (9|15) \(")
"""A person, a scheduler or the lack of memory sends these. A faulty machine does not."""


def recent(status: Status, now: float) -> list[Verdict]:
    """The evictions of the last hour."""
    return [each for each in status.control.health.verdicts if each.evicted and now - each.time < REMEMBERED_SECONDS]


def cause_of(status: Status, name: str) -> Cause | None:
    """Why the slice or the controller was evicted, if it was."""
    return next(
        (each.cause for each in status.control.health.verdicts if each.evicted and each.slice_name == name), None
    )


def size_without(inputs: PlanInputs, status: Status, name: str) -> int:
    """The number of slices that the job would train on at once. It is 0 if it would have to wait."""
    others = [record for record in status.slices if record.healthy and record.name != name]
    ready = sum(record.name in status.members or not is_flapping(inputs, record) for record in others)
    return max((size for size in inputs.sizes(status) if size <= min(ready, len(status.members))), default=0)


def convict(
    inputs: PlanInputs,
    status: Status,
    host: Host,
    cause: Cause,
    evidence: str,
    *,
    evicts: bool = True,
    blames_node: bool | None = None,
    drill: bool = False,
    check: CheckName | None = None,
) -> Status:
    """Records a verdict against a member or a spare, whose slice then drains as a warned one does.

    Without `evicts`, the host is only named. By default, an eviction blames the node, unless it is a drill. It is
    recorded once, however often it is made.
    """
    record = next((each for each in status.slices if any(h.uid == host.uid for h in inputs.hosts(status, each))), None)
    if record is None:
        return status
    node = host.node if host.node and host.node.place else None  # Without a place, all hosts share one machine.
    if blames_node is None:
        blames_node = evicts and not drill
    verdict = Verdict(
        time=inputs.now,
        slice_name=record.name,
        cause=cause,
        evidence=shorten(evidence, _MAX_EVIDENCE),
        check=check,
        index=record.index,
        host=host.name,
        node=node.name if node else None,
        rank=None if drill else next((each.rank for each in inputs.members(status) if each.host.uid == host.uid), None),
        evicted=evicts,
        place=node.place if node and evicts and not drill else None,
        blames_node=blames_node and node is not None and not (cause == "Crash" and _KILLED.match(evidence)),
    )
    if evicts and not record.ended and record.state != "Draining":
        moved = replace(record, state="Draining", reason=short_reason(evidence), place=verdict.place)
        status = replace(status, slices=tuple(moved if each is record else each for each in status.slices))
    earlier = [
        each for each in status.control.health.verdicts if (each.slice_name, each.host) == (record.name, host.name)
    ]
    if any(each.evicted for each in earlier):
        return status
    return _remember(status, [verdict], instead_of=[v for v in earlier if v.cause == cause and not v.blames_node])


def evict_controller(inputs: PlanInputs, status: Status, name: str) -> Status:
    """The job checkpoints, and moves to a new controller whose workers prefer other places."""
    places = dict.fromkeys(record.place for record in status.slices if record.name in status.members)
    verdict = Verdict(time=inputs.now, slice_name=name, cause="Crash", evidence="a device has failed twice")
    return _remember(status, [replace(verdict, place=place) for place in places])


def acquit(status: Status, causes: tuple[Cause, ...], nodes: Collection[str | None]) -> Status:
    """The fault has come again on other hardware, so these nodes were not to blame for it."""
    notes = status.control.health
    verdicts = (
        replace(each, place=None, blames_node=False, evidence=f"{each.evidence}. It then came again on another host")
        if (each.place or each.blames_node) and each.node in nodes and each.cause in causes
        else each
        for each in notes.verdicts
    )
    return with_control(status, health=replace(notes, verdicts=tuple(verdicts)))


def _remember(status: Status, new: Sequence[Verdict], instead_of: Collection[Verdict] = ()) -> Status:
    """An eviction is kept for as long as its slice is, since it is what keeps that slice out."""
    verdicts = [*(each for each in status.control.health.verdicts if each not in instead_of), *new]
    listed = {record.name for record in status.slices}
    needed = {
        each.slice_name: each for each in verdicts[:-_MAX_REMEMBERED] if each.evicted and each.slice_name in listed
    }
    return with_control(
        status, health=replace(status.control.health, verdicts=(*needed.values(), *verdicts[-_MAX_REMEMBERED:]))
    )
