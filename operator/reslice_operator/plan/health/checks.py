"""Keeps a slice from training until its hosts have been checked, and evicts one whose host has failed."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from reslice.protocol import RECHECK_SECONDS, Checked, CheckName, Meeting, Notice
from reslice_operator.api.status import Slice, Status, with_control
from reslice_operator.plan.health import backoff, evictions, findings, pairs
from reslice_operator.plan.health.backoff import REMEMBERED_SECONDS
from reslice_operator.plan.health.hosts import Health
from reslice_operator.plan.inputs import PlanInputs
from reslice_operator.plan.observed import Host

_STALE_SECONDS = 1.5 * RECHECK_SECONDS
"""A host that has trained for this long since it failed a check is no longer evicted for that."""
_OLD_PASSES = 3
"""How many passes of over an hour ago count. A check that has broken since must not use up node after node."""
_TITLES: dict[CheckName, str] = {
    "nvml": "NVML's check",
    "devices": "the check of the devices",
    "checksum": "the check of the checksum",
    "speed": "the check of the speed",
    "collective": "the collective with a peer",
}


@dataclass(frozen=True)
class _Subject:
    host: Host
    slice: Slice
    checked: Checked | None
    """None while its checks are awaited."""


def _busy_slices(status: Status) -> set[str]:
    """Those whose devices a trainer has, or is about to take."""
    return set() if status.control.checks.inquiry else {*status.members, *status.control.epoch.handover}


def notices(status: Status) -> list[Notice]:
    return [Notice(reason="CheckFailed", message=message) for message in status.control.checks.doubts.values()]


def meetings(inputs: PlanInputs, status: Status) -> dict[str, Meeting]:
    """Whom each host meets in this round, by its name."""
    busy, found = _busy_slices(status), {}
    hosts = {host.name: (host, record) for record in status.slices for host in inputs.hosts(status, record)}
    for first, second in status.control.checks.pairs:
        if first in hosts and second in hosts and (heard := hosts[first][0].heard) and heard.report.checked:
            on_devices = all(hosts[name][1].name not in busy for name in (first, second))
            found[first] = Meeting(peer=second, on_devices=on_devices)
            found[second] = Meeting(peer=first, address=heard.report.checked.address, on_devices=on_devices)
    return found


def review(inputs: PlanInputs, status: Status, healths: Mapping[str, Health]) -> tuple[Status, dict[str, str]]:
    """Also returns what each slice's checks still wait for."""
    subjects = _subjects(inputs, status, healths)
    status, undecided = _judge(inputs, status, subjects)
    busy, evicted = _busy_slices(status), {record.name for record in status.slices if record.state == "Draining"}
    subjects = [each for each in subjects if each.slice.name not in evicted]
    partners = [pairs.Partner(s.host.name, s.checked, s.slice.name not in busy) for s in subjects if s.checked]
    unheard = {each.host.name for each in subjects if not each.host.heard}
    notes = pairs.next_round(inputs, status.control.checks, partners, unheard)
    meeting = {name for pair in notes.pairs for name in pair}
    unpaired = {
        p.name for p in partners if notes.pairs and (p.is_waiting or (p.name in meeting and not p.checked.paired))
    }
    status = with_control(status, checks=notes)
    if not notes.pairs:
        status = _doubt_collectives(inputs, status, subjects)

    awaited = {}
    for each in subjects:
        if each.host.name in undecided:
            awaited[each.slice.name] = f"{each.host} has failed a check, and the other hosts' results are awaited"
        elif each.checked is None or each.host.name in unpaired:
            awaited[each.slice.name] = f"{each.host} is being checked"
    return status, awaited


def _subjects(inputs: PlanInputs, status: Status, healths: Mapping[str, Health]) -> list[_Subject]:
    """In an order in which neighbours are of different slices, so that pairs cross the network between those."""
    inquiry, found = status.control.checks.inquiry, []
    for record in status.slices:
        health = healths.get(record.name)
        if not health or health.verdict in ("lost", "warned") or record.state == "Draining":
            continue
        for position, host in enumerate(inputs.hosts(status, record)):
            checked = host.heard.report.checked if host.heard else None
            if checked or not (host.heard or host.unschedulable):
                is_done = checked and checked.at is not None and (not inquiry or checked.inquiry == inquiry.epoch)
                found.append((position, _Subject(host, record, checked if is_done else None)))
    return [subject for _, subject in sorted(found, key=lambda pair: pair[0])]


def _judge(inputs: PlanInputs, status: Status, subjects: Sequence[_Subject]) -> tuple[Status, set[str]]:
    """Also returns the hosts that have failed, and whose verdict depends on results that are yet to come."""
    by_name = {each.host.name: each for each in subjects}
    results = {name: each.checked for name, each in by_name.items() if each.checked}
    ages = {name: inputs.now - (checked.at or 0) for name, checked in results.items()}
    doubts, undecided, earlier = {}, set[str](), evictions.recent(status, inputs.now)
    for check, outcomes in findings.outcomes(results).items():
        failed = {name: failure for name, failure in outcomes.items() if failure and ages[name] < _STALE_SECONDS}
        if not failed:
            continue
        if check in status.control.checks.doubts:
            doubts[check] = status.control.checks.doubts[check]
        certain = {name: failure for name, failure in failed.items() if failure.is_certain}
        passes = [ages[name] < REMEMBERED_SECONDS for name, failure in outcomes.items() if not failure]
        passed, awaited = sum(passes) + min(passes.count(False), _OLD_PASSES), len(subjects) - len(results)
        machines = {each.node or each.host for each in earlier if each.check == check}
        machines |= {by_name[name].host.machine for name in certain}
        if certain and len(machines) + awaited <= passed:
            for name, failure in certain.items():
                status = _evict(inputs, status, by_name[name], check, failure.evidence)
        elif certain and len(machines) > passed + awaited:  # If most hosts fail, the check or the network is at fault.
            why = f"{len(machines)} of {len(machines) + passed} hosts have failed it, so it may be at fault itself"
            doubts.setdefault(check, _doubt(inputs, check, why, certain))
        elif awaited and (certain or check != "collective"):
            undecided |= set(failed)
        elif check != "collective":
            doubts.setdefault(check, _doubt(inputs, check, "the hosts differ, and there is no majority", failed))
    if unrun := _unrun_commands(results):
        doubts.setdefault(
            "user", status.control.checks.doubts.get("user") or _doubt(inputs, "user", "it cannot run", unrun)
        )
    return with_control(status, checks=replace(status.control.checks, doubts=doubts)), undecided


def _doubt_collectives(inputs: PlanInputs, status: Status, subjects: Collection[_Subject]) -> Status:
    """Once no round is left that could tell more."""
    notes, results = status.control.checks, {each.host.name: each.checked for each in subjects if each.checked}
    if "collective" in notes.doubts or len(results) < len(subjects):
        return status
    if not (failed := {name: failure for name, failure in findings.collectives(results).items() if failure}):
        return status
    doubt = _doubt(inputs, "collective", "no other host has shown which side is at fault", failed)
    return with_control(status, checks=replace(notes, doubts=notes.doubts | {"collective": doubt}))


def _unrun_commands(results: findings.Hosts) -> dict[str, findings.Failure]:
    """A mistyped command must not pass for a check in silence."""
    return {
        name: findings.Failure(finding.evidence)
        for name, checked in results.items()
        for finding in checked.findings
        if finding.check == "user" and finding.passed is None
    }


def _doubt(inputs: PlanInputs, check: CheckName, why: str, failed: Mapping[str, findings.Failure]) -> str:
    name, failure = next(iter(failed.items()))
    return f"{_title(inputs, check)} evicts nobody: {why}. On {name}: {failure.evidence}"


def _title(inputs: PlanInputs, check: CheckName) -> str:
    return _TITLES.get(check) or inputs.terms.field("health.check")


def _evict(inputs: PlanInputs, status: Status, subject: _Subject, check: CheckName, evidence: str) -> Status:
    """A slice has one verdict, however many of its hosts fail however many checks."""
    if evictions.cause_of(status, subject.slice.name):
        return status
    evidence = f"{subject.host} failed {_title(inputs, check)}: {evidence}"
    status = evictions.convict(inputs, status, subject.host, "CheckFailed", evidence, check=check)
    if subject.slice.ready_at:
        return status
    # Its replacement may have no other node to go to, and must not be created again in a tight loop.
    return backoff.remember(inputs, status, [replace(subject.slice, reason=f"it failed {_title(inputs, check)}")])
