"""Compares the hosts' timings, names a slice that holds the others up, and evicts it if that is faster."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from reslice.protocol import TIMING_PROBES, TIMING_STEPS, Timing
from reslice_operator.api.epoch import Training
from reslice_operator.api.health import SlowSlice
from reslice_operator.api.status import SliceTiming, Status, StepTiming, with_control
from reslice_operator.plan.health import evictions, slow_links
from reslice_operator.plan.health.slow_links import Delay
from reslice_operator.plan.inputs import Member, PlanInputs

_MIN_SHARE, _MIN_SECONDS = 0.25, 0.05
"""A slow slice costs at least this share of a step, and this much time."""
_PROBE_RATIO = {"cpu": 4.0, "gpu": 1.5, "tpu": 1.5}
"""CPUs are shared with all else on the machine, so their times vary far more."""
_MIN_GAIN = 0.9
_STEPS_BEFORE_VERDICT = TIMING_STEPS * 3 // 4

_Timed = tuple[Member, Timing]


def judge(inputs: PlanInputs, status: Status) -> Status:
    notes, members = status.control.health, inputs.members(status)
    is_on = inputs.spec.health.slow_slices != "Ignore"
    slow = {each.name: each for each in notes.slow if is_on and each.name in status.members}
    timings = [
        report.training.timing for report in inputs.current_reports(status, status.members) if report.training.timing
    ]
    is_timed = bool(timings) and len(timings) >= len(members)
    if not (isinstance(status.control.epoch, Training) and (is_timed or inputs.traits.wraps_command)):
        return with_control(status, health=replace(notes, slow=tuple(slow.values())))
    by_slice = defaultdict[str, list[_Timed]](list)
    for member, timing in zip(members, timings, strict=False):  # A controller reports for no slice of its own.
        by_slice[member.slice.name].append((member, timing))

    step_seconds = max((timing.step_seconds for timing in timings), default=0)
    delays = slow_links.find(inputs, status, slow, step_seconds) | _delays(inputs, by_slice, slow) if is_on else {}
    steps = max(0, status.step - status.timing.step) if status.timing else 0
    cost = max(
        (d.seconds * (steps if name in slow else _STEPS_BEFORE_VERDICT) for name, d in delays.items()), default=0
    )
    found = [
        slow.get(name) or SlowSlice(name=name, message=f"slice {d.member.slice.index}: {d.evidence}")
        for name, d in delays.items()
    ]
    notes = replace(notes, slow=tuple(found), slowed_seconds=round(notes.slowed_seconds + cost, 3))
    table = _table(status, timings, by_slice, delays) if timings else None
    status = with_control(replace(status, timing=table), health=notes)
    for delay in (delay for name, delay in delays.items() if name not in slow):
        status = evictions.convict(inputs, status, delay.member.host, "SliceSlow", delay.evidence, evicts=False)
    if delays and inputs.spec.health.slow_slices == "Evict":
        return _evict_if_faster(inputs, status, max(delays.values(), key=lambda delay: delay.share))
    return status


def _delays(
    inputs: PlanInputs, by_slice: Mapping[str, Sequence[_Timed]], slow: Mapping[str, SlowSlice]
) -> dict[str, Delay]:
    """A slice is cleared only well below the level at which it is named, so that no verdict flickers."""
    everyone = [timing for hosts in by_slice.values() for _, timing in hosts]
    least_idle = min((timing.idle_seconds for timing in everyone), default=0)
    least_probe = min((min(timing.probe_seconds, default=0) for timing in everyone), default=0)
    ratio, found = _PROBE_RATIO[inputs.spec.shape.kind], {}
    for name, hosts in by_slice.items():
        leniency = 0.5 if name in slow else 1
        least_ratio, delays = ratio**leniency, list[Delay]()
        for member, own in hosts:
            least = leniency * max(_MIN_SECONDS, _MIN_SHARE * own.step_seconds)
            has_slow_probes = min(own.probe_seconds, default=0) > least_ratio * least_probe
            if len(by_slice) < 2 or not (own.own_seconds - least_idle >= least or has_slow_probes):
                continue  # This spares a large job from comparing every pair.
            others = [[timing for _, timing in peers] for other, peers in by_slice.items() if other != name]
            for seconds, where in (_on_host(member, own, others), _on_devices(own, others, least_ratio)):
                if seconds >= least and (name in slow or _is_felt(own, seconds, others)):
                    evidence = f"{member.host} holds up each step by {seconds:.2g} s of {own.step_seconds:.2g} s"
                    delays.append(Delay(member, seconds, seconds / own.step_seconds, f"{evidence}, {where}"))
        if delays:
            found[name] = max(delays, key=lambda delay: delay.seconds)
    return found


def _on_host(member: Member, own: Timing, others: Sequence[Sequence[Timing]]) -> tuple[float, str]:
    """Nothing is gained as long as the devices would wait for the leader's logging, or the other loops are busy."""
    usual = statistics.median_high(max(timing.idle_seconds for timing in hosts) for hosts in others)
    logging = others[0][0].idle_seconds - others[0][0].own_seconds if member.rank else 0
    waited = statistics.median_high(min(timing.waited_seconds for timing in hosts) for hosts in others)
    return min(own.own_seconds - max(usual, logging), waited, own.step_seconds), "in its input or its own code"


def _on_devices(own: Timing, others: Sequence[Sequence[Timing]], least_ratio: float) -> tuple[float, str]:
    """This host's best probe is held against the others' usual one. The cost is an upper bound."""
    probes = [[statistics.median_high(t.probe_seconds) for t in hosts if t.probe_seconds] for hosts in others]
    usual = statistics.median_high(max(hosts, default=0) for hosts in probes)
    ratio = min(own.probe_seconds) / usual if usual and len(own.probe_seconds) == TIMING_PROBES else 1
    seconds = max(0, own.step_seconds - own.idle_seconds) * (1 - 1 / ratio) if ratio >= least_ratio else 0
    return seconds, f"on its devices, which are {ratio:.2g} times slower"


def _is_felt(own: Timing, delay: float, others: Sequence[Sequence[Timing]]) -> bool:
    """Whether the others' steps are as long. If not, they reported before or after all hosts were slow together."""
    theirs = statistics.median_low(min(timing.step_seconds for timing in hosts) for hosts in others)
    return theirs > own.step_seconds - delay / 2


def _table(
    status: Status, timings: Sequence[Timing], by_slice: Mapping[str, Sequence[_Timed]], delays: Mapping[str, Delay]
) -> StepTiming:
    step_seconds = statistics.median_high(timing.step_seconds for timing in timings)
    idle = {name: max(timing.idle_seconds for _, timing in hosts) for name, hosts in by_slice.items()}
    least, waited, rows = min(idle.values(), default=0), max(timing.waited_seconds for timing in timings), []
    for name, ((member, _), *_) in by_slice.items():
        seconds = max(min(idle[name] - least, waited), delays[name].seconds if name in delays else 0)
        share = round(min(1, seconds / step_seconds), 3) if step_seconds else 0
        rows.append(SliceTiming(index=member.slice.index, wait_share=share, slow=name in delays))
    return StepTiming(step=status.step, step_seconds=round(step_seconds, 4), slices=tuple(rows))


def _evict_if_faster(inputs: PlanInputs, status: Status, delay: Delay) -> Status:
    """If the same rank is slow again on another host, the script is the cause, and another eviction would not help."""
    member, drill = delay.member, inputs.slow_drill
    is_drill = drill is not None and drill.slice_name == member.slice.name
    earlier = [v for v in evictions.recent(status, inputs.now) if (v.cause, v.rank) == ("SliceSlow", member.rank)]
    if not {record.name for record in status.slices if record.healthy}.issuperset(status.members):
        return status
    if earlier and not is_drill:
        here = member.host.node and member.host.node.name
        return evictions.acquit(status, ("SliceSlow",), {each.node for each in earlier} - {here})
    size = evictions.size_without(inputs, status, member.slice.name)
    if not size or (1 - delay.share) * len(status.members) / size > _MIN_GAIN:
        return status
    return evictions.convict(inputs, status, member.host, "SliceSlow", delay.evidence, drill=is_drill)
