"""Finds from the probes which hosts are cut from the rest.

A lost probe accuses both of its ends. So the hosts are first joined into parts by the links that work, and only the
largest part is believed.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from reslice.protocol import LARGE_LOST, LOST, PASSED, PROBES_KEPT, PROBES_PER_TIMEOUT, REFUSED, Link, Notice
from reslice_operator.api.status import Status
from reslice_operator.plan.health import backoff, evictions
from reslice_operator.plan.health.groups import short_reason
from reslice_operator.plan.health.hosts import warning_of
from reslice_operator.plan.health.probes import End, Probed, ends_of, probed, reported
from reslice_operator.plan.inputs import PlanInputs

_WITNESSES = 2
"""One broken link does not tell which of its ends is at fault."""
_MAX_VERDICTS = 32
_MAX_QUOTED = 2


def are_in_doubt(inputs: PlanInputs) -> bool:
    """Probes have begun to be lost, so a trainer's fault may be the effect of a cut that is about to be named."""
    return any(link.is_failing for link in reported(inputs))


def judge(inputs: PlanInputs, status: Status) -> Status:
    """The slice of a host that is cut off is lost at once, since it could not hand anything over."""
    if all(link.outcomes.count(PASSED) == len(link.outcomes) for link in reported(inputs)):
        return status
    cut = {end.slice.name: (end, evidence, is_alone) for end, evidence, is_alone in _cut_off(inputs, status)}
    for end, evidence, is_alone in list(cut.values())[:_MAX_VERDICTS]:
        status = evictions.convict(inputs, status, end.host, "LinkFailed", evidence, blames_node=is_alone)
    status = status.ending("Lost", {name: short_reason(evidence) for name, (_, evidence, _) in cut.items()})
    return backoff.remember(inputs, status, [record for record in status.slices if record.name in cut])


def _cut_off(inputs: PlanInputs, status: Status) -> Iterator[tuple[End, str, bool]]:
    """Each such host, the evidence, and whether it is alone. If it is not, a switch is the likelier cause."""
    ends = ends_of(inputs, status)
    links, timeout = probed(inputs, ends), inputs.deadlines.heartbeat
    broken = [each for each in links if _is_broken(each.link, ends[each.target].silent_for / timeout)]
    if not broken:
        return
    parts, members = _parts(len(ends), links), set(status.members)

    def weight(part: set[int]) -> tuple[int, int, bool]:
        names = [ends[position].slice.name for position in part]
        return len(part), sum(name in members for name in names), not {*names}.isdisjoint(status.members[:1])

    main = max(parts, key=weight)
    part_of = {position: number for number, part in enumerate(parts) for position in part}
    borders = defaultdict[int, dict[int, Probed]](dict)
    for each in broken:
        for witness, accused in ((each.source, each.target), (each.target, each.source)):
            if witness in main and accused not in main:
                borders[part_of[accused]].setdefault(witness, each)
    cut = [(parts[number], list(border.values())) for number, border in borders.items() if len(border) >= _WITNESSES]
    if 3 * len(main) <= len(ends) or 2 * sum(len(part) for part, _ in cut) > len(ends):
        return  # The network as a whole is at fault, and other hosts would do no better.
    if not cut:
        yield from _end_of_pair(inputs, status, ends, [each for each in broken if {each.source, each.target} <= main])
    for part, border in cut:
        together = f", with {len(part) - 1} more," if len(part) > 1 else ""
        for end in (ends[position] for position in sorted(part)):
            evidence = "; ".join(_quote(ends, each, about=end) for each in border[:_MAX_QUOTED])
            if end.slice.healthy and not warning_of(end.host):
                silence = " and sends no heartbeat" * (end.silent_for > timeout / 2)
                what = f"{end.host}{together} is cut from {len(main)} hosts that reach each other{silence}"
                yield end, f"{what}: {evidence}", len(part) == 1


def _end_of_pair(
    inputs: PlanInputs, status: Status, ends: Sequence[End], broken: Sequence[Probed]
) -> Iterator[tuple[End, str, bool]]:
    """A link that cuts nobody off shows neither end to be bad. But the job would hang again while both stay."""
    if not ((inquiry := status.control.checks.inquiry) and inquiry.restart):
        return
    trained = {position for position, end in enumerate(ends) if end.slice.name in inquiry.slices and end.slice.healthy}
    used = [each for each in broken if {each.source, each.target} <= trained]
    counts = Counter(position for each in used for position in (each.source, each.target))
    for position in sorted(counts, key=lambda position: (counts[position], position), reverse=True):
        if evictions.size_without(inputs, status, (end := ends[position]).slice.name):
            evidence = _quote(ends, next(each for each in used if position in (each.source, each.target)), about=end)
            yield end, f"the job has hung, and {end.host} is at one end of a broken link: {evidence}", False
            return


def _is_broken(link: Link, timeouts_of_silence: float) -> bool:
    """The losses need not be in a row, since a link may flap. A refusal counts only from an agent that still lives."""
    failures = (LOST, LARGE_LOST, REFUSED) if timeouts_of_silence < 0.5 else (LOST, LARGE_LOST)
    count = sum(outcome in failures for outcome in link.outcomes)
    if timeouts_of_silence >= 1:  # The target is dropped now in any case, and this only names the cause.
        return link.outcomes[-1] in failures or count > 1
    return link.outcomes[-1] in failures and count >= PROBES_PER_TIMEOUT


def _parts(count: int, links: Sequence[Probed]) -> list[set[int]]:
    """A link counts once it has lost nothing for a timeout, so the last host back from an outage is safe."""
    lossy = (each for each in links if {*each.link.outcomes[-PROBES_PER_TIMEOUT:]} != {PASSED})
    apart = {frozenset((each.source, each.target)) for each in lossy}
    part_of = {position: {position} for position in range(count)}
    for each in links:
        small, large = sorted((part_of[each.source], part_of[each.target]), key=len)
        if small is not large and {each.source, each.target} not in apart:
            large |= small
            part_of |= dict.fromkeys(small, large)
    return list({id(part): part for part in part_of.values()}.values())


def _quote(ends: Sequence[End], each: Probed, about: End | None = None) -> str:
    outcomes = each.link.outcomes
    how = {LARGE_LOST: "lost their large packets", REFUSED: "were refused"}.get(outcomes[-1], "were lost")
    failed = f"{len(outcomes) - outcomes.count(PASSED)} of {len(outcomes)} probes"
    source, target = ("it" if end is about else end.host.name for end in (ends[each.source], ends[each.target]))
    return f"{failed} from {source} to {target} {how}"


def notices(inputs: PlanInputs, status: Status) -> Iterator[Notice]:
    """What is wrong with the network, but is no reason to evict anybody."""
    for host in inputs.observed.hosts:
        if host.heard and host.heard.report.links and host.heard.report.links.detoured:
            message = f"{host} cannot reach the controller, and is heard through its peers. It trains on"
            yield Notice(reason="ControllerUnreachable", message=message)
    if any(_has_never_passed(link) for link in reported(inputs)):
        ends = ends_of(inputs, status)
        if first := next((each for each in probed(inputs, ends) if _has_never_passed(each.link)), None):
            why = "Nobody is evicted, because the other probes do not single out a host"
            yield Notice(reason="LinkFailed", message=f"{_quote(ends, first)}. {why}")


def _has_never_passed(link: Link) -> bool:
    return link.outcomes.count(LOST) + link.outcomes.count(LARGE_LOST) == PROBES_KEPT
