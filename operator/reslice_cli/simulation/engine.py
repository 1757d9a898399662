"""Simulates one policy under the failures. The operator's own `choose` decides which slices train."""

import math
from dataclasses import dataclass

from reslice_cli.simulation.failures import Failures
from reslice_operator.api.wording import counted
from reslice_operator.plan.capacity.membership import Candidate, choose


@dataclass(frozen=True)
class Costs:
    """In seconds."""

    resize: float
    restart: float
    snapshot_every: float
    checkpoint_every: float
    settle: float


@dataclass(frozen=True)
class Policy:
    name: str
    minimum: int
    maximum: int
    spares: int = 0
    snapshots: bool = True


@dataclass(frozen=True)
class Result:
    policy: Policy
    goodput: float
    """Work kept, as a share of what `maximum` slices do if none fails. Speed is proportional to the slice count."""
    slice_hours: float
    """Includes spares and idle slices. A slice that is down costs nothing."""
    by_chip: float
    """Work kept, as a share of the slice time that the job held."""
    resizes: int


class _Job:
    def __init__(self, policy: Policy, costs: Costs) -> None:
        self._policy, self._costs = policy, costs
        self._sizes = tuple(range(policy.minimum, policy.maximum + 1))
        self._members: dict[str, None] = {}
        self._idle = {str(i): Candidate(str(i), -math.inf) for i in range(policy.maximum + policy.spares)}
        self._holders = {name: Candidate(name, -math.inf, holds_state=True) for name in self._idle}
        self._size = 0
        self._has_snapshot = False
        self._since_snapshot = self._since_checkpoint = 0.0
        self._busy_until = self.now = self.work = self.held = 0.0
        self.wake_at = 0.0
        self.resizes = 0

    def run_until(self, time: float) -> None:
        self.held += (time - self.now) * (len(self._members) + len(self._idle))
        if self._size and (training := time - max(self.now, self._busy_until)) > 0:
            self.work += training * self._size
            self._since_snapshot = (self._since_snapshot + training) % self._costs.snapshot_every
            self._since_checkpoint = (self._since_checkpoint + training) % self._costs.checkpoint_every
        self.now = time

    def lose(self, name: str) -> None:
        self._members.pop(name, None)
        self._idle.pop(name, None)

    def regain(self, name: str) -> None:
        self._idle[name] = Candidate(name, self.now + self._costs.settle)

    def replan(self) -> None:
        members, recovering = self._members, self.now < self._busy_until
        choice = choose(
            sizes=self._sizes,
            survivors=len(members),
            size_before=self._size,
            candidates=self._idle.values(),
            settle=self._costs.settle,
            now=self.now,
            may_grow=not (recovering and self._size),
        )
        crashed = len(members) < self._size
        if crashed:
            self._roll_back()
        if members and not choice.keep:  # Below the minimum, the survivors wait with their snapshots.
            self._idle |= {name: self._holders[name] for name in members}
            members.clear()
        for name in choice.joiners:
            members[name] = None
            del self._idle[name]
        if members and (crashed or choice.joiners) and self.now:
            self.resizes += 1
            self._busy_until = self.now + (self._costs.resize if self._has_snapshot else self._costs.restart)
            self._since_snapshot = 0.0
        self._has_snapshot |= self._policy.snapshots and bool(members)
        self._size = len(members)
        self.wake_at = min(choice.wake_at or math.inf, self._busy_until if self.now < self._busy_until else math.inf)

    def _roll_back(self) -> None:
        self._has_snapshot &= bool(self._members)
        lost = self._since_snapshot if self._has_snapshot else self._since_checkpoint
        self.work -= min(self.work, lost * self._size)
        self._since_snapshot, self._since_checkpoint = 0.0, max(0.0, self._since_checkpoint - lost)


def simulate(policy: Policy, failures: Failures, costs: Costs) -> Result:
    changes = sorted(
        (time, up, str(index))
        for index, outages in enumerate(failures.outages[: policy.maximum + policy.spares])
        for outage in outages
        for up, time in enumerate(outage)
        if time < failures.seconds
    )
    job, position = _Job(policy, costs), 0
    while (time := min(job.wake_at, changes[position][0] if position < len(changes) else math.inf)) < failures.seconds:
        job.run_until(time)
        # Simultaneous failures are handled together and before recoveries, so an outage of no length still counts.
        kind = changes[position][1] if position < len(changes) else None
        while position < len(changes) and changes[position][:2] == (time, kind):
            (job.regain if kind else job.lose)(changes[position][2])
            position += 1
        job.replan()
    job.run_until(failures.seconds)
    goodput = job.work / (policy.maximum * failures.seconds)
    return Result(policy, goodput, job.held / 3600, job.work / job.held if job.held else 0.0, job.resizes)


def policies(slices: int, minimum: int, max_spares: int) -> list[Policy]:
    """Waiting and shrinking are the two policies with no spares."""
    spares = [(count, counted(count, "spare")) for count in range(1, max_spares + 1)]
    fixed = [
        Policy("restart from checkpoint", slices, slices, snapshots=False),
        Policy("wait for a replacement", slices, slices),
        *(Policy(name, slices, slices, count) for count, name in spares),
    ]
    elastic = [
        Policy("shrink", minimum, slices),
        *(Policy(f"shrink, {name}", minimum, slices, count) for count, name in spares),
    ]
    return fixed + elastic * (minimum < slices)
