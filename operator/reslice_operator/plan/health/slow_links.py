"""Finds the hosts whose link is far slower than the others', in either direction."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from reslice.protocol import PROBE_BYTES, Link
from reslice_operator.api.status import Status
from reslice_operator.plan.health import probes
from reslice_operator.plan.inputs import Member, PlanInputs

_MIN_SECONDS = 0.001
"""A probe is too small to tell faster links apart. This is 1.6 Gbit/s."""
_MIN_RATIO = 6.0


@dataclass(frozen=True)
class Delay:
    """By how much a host lengthens each step."""

    member: Member
    seconds: float
    share: float
    """Of a step. A slow link holds up the steps at worst for as much of the time as it is busy."""
    evidence: str


def find(inputs: PlanInputs, status: Status, named: Collection[str], step_seconds: float) -> dict[str, Delay]:
    """All hosts wait for a slow link alike, so only the probes between the agents show it.

    Returns each member slice's worst. One that is `named` is cleared only well below the level at which it was.
    """
    if not any((link.seconds or 0) >= _MIN_SECONDS / 2 for link in probes.reported(inputs)):
        return {}
    ends, timings = probes.ends_of(inputs, status), defaultdict[tuple[int, str], list[Link]](list)
    medians = []
    for each in probes.probed(inputs, ends):
        if each.link.seconds is not None:
            timings[each.source, "sends"].append(each.link)
            timings[each.target, "receives"].append(each.link)
            medians.append(each.link.median_seconds)
    # A host's best is held against the others' medians, or it would be named for being the first to feel a jam that
    # all share. The quartile is for three hosts, among which most links end at the slow one.
    usual = sorted(medians)[len(medians) // 4] if medians else 0
    members = {member.host.uid: member for member in inputs.members(status)}
    slow, found = set[int](), dict[str, Delay]()
    for (position, direction), own in timings.items():
        end = ends[position]
        is_named = end.slice.name in named
        traffic = end.report.sent if direction == "sends" else end.report.received
        # Probes queue behind a snapshot, but a link that is full is at least as fast as what it carries.
        at_most = PROBE_BYTES / traffic if traffic else math.inf
        best = min(at_most, *(link.seconds or 0 for link in own))
        if best >= max(_MIN_SECONDS, _MIN_RATIO * usual) / (2 if is_named else 1) and (is_named or len(own) > 1):
            seconds = max(best, min(at_most, *(link.median_seconds for link in own)))
            others = _rate(usual) if usual >= _MIN_SECONDS else f"more than {_rate(_MIN_SECONDS)}"
            share = traffic * (seconds - usual) / PROBE_BYTES
            rates = f"it {direction} at {_rate(seconds)}, and other hosts at {others}"
            evidence = f"{end.host} has a slow link: {rates}. It is busy {share:.0%} of the time"
            slow.add(position)
            worst = found.get(end.slice.name)
            if end.host.uid in members and (worst is None or share > worst.share):
                found[end.slice.name] = Delay(members[end.host.uid], share * step_seconds, share, evidence)
    return found if 2 * len(slow) <= len(ends) else {}


def _rate(seconds: float) -> str:
    return f"{8 * PROBE_BYTES / seconds / 1e6:,.0f} Mbit/s"
