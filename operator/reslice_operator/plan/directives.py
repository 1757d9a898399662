"""What each host is told, given a stored status."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from reslice.protocol import Address, CheckOrder, Checks, Directive, HeadOrders, History, Meeting, Rollback, replaced
from reslice_operator.api.epoch import Saving
from reslice_operator.api.status import Status
from reslice_operator.plan.health import probes
from reslice_operator.plan.health.checks import meetings
from reslice_operator.plan.health.stacks import is_collecting
from reslice_operator.plan.inputs import PlanInputs
from reslice_operator.plan.observed import Host


@dataclass(frozen=True)
class Directives:
    """One job's directives. The part that all hosts share is kept once."""

    common: Directive | None
    """None while the leader's address is unknown, as it is just after a restart of the operator."""
    epoch: int
    ranks: Mapping[str, int]
    holders: frozenset[str]
    """The hosts whose snapshots may still be needed."""
    admitted: frozenset[str]
    """The hosts of slices that have not ended."""
    dropped: frozenset[str]
    """Hosts that will never be admitted again. A host in neither set may simply be too new."""
    delays: Mapping[str, float] = field(default_factory=dict)
    """The host that a drill holds up."""
    probed: Sequence[Address] = ()
    """Where the hosts answer probes."""
    positions: Mapping[str, int] = field(default_factory=dict)
    """Each host's place in `probed`."""
    names: Mapping[str, str] = field(default_factory=dict)
    meetings: Mapping[str, Meeting] = field(default_factory=dict)
    """By the host's name."""

    def for_host(self, uid: str, secret: str = "") -> Directive | None:
        if self.common is None:
            return None
        rank = self.ranks.get(uid)
        donors, domains = (self.common.donors, self.common.domains) if rank == 0 else ((), ())
        near = probes.peer_positions(self.positions[uid], len(self.probed)) if uid in self.positions else ()
        order, name = self.common.checks.order, self.names.get(uid)
        order = replaced(order, host=name, meeting=self.meetings.get(name)) if order and name else None
        checks = replaced(self.common.checks, delay=self.delays.get(uid, 0), order=order)
        peers = tuple(self.probed[each] for each in near)
        own = {"secret": secret, "peers": peers, "rank": rank, "holds_state": uid in self.holders}
        return replaced(self.common, donors=donors, domains=domains, checks=checks, **own)


def directives(inputs: PlanInputs, status: Status) -> Directives:
    control, epoch = status.control, status.control.epoch
    members = inputs.reporting_hosts(status, status.members)
    holding = [record.name for record in status.slices if record.alive and record.holds_state]
    # Without a controller, the hosts must find each other: the leader, and those that can donate a snapshot.
    donors = inputs.reporting_hosts(status, sorted({*holding} - {*status.members}))
    peers = [] if control.controller else members[:1] + donors
    addresses = [host.heard and host.heard.report.address for host in peers]
    indexes = {record.name: record.index for record in status.slices}
    notes, health = control.health, inputs.spec.health
    is_corrupt = (
        control.rollback.ceiling is not None and notes.corruption and notes.corruption.epoch == control.rollback.epoch
    )
    is_held = inputs.traits.wraps_command and not (control.starts and control.starts.epoch == status.epoch)
    inquiry = control.checks.inquiry.epoch if control.checks.inquiry else None
    order = CheckOrder(command=tuple(health.check or ()), inquiry=inquiry, round=control.checks.round)
    common = Directive(
        epoch=status.epoch,
        job=inputs.observed.full_name,
        ended=status.finished,
        succeeded=status.phase == "Succeeded",
        deadlines=inputs.deadlines,
        slices=() if status.finished else tuple(indexes[name] for name in status.members),
        sizes=inputs.sizes(status),
        hosts_per_slice=inputs.spec.shape.hosts,
        leader=addresses[0] if members and addresses and not is_held else None,
        donors=tuple(address for address in addresses[1:] if address) if members else (),
        domains=() if control.controller else _domains(members[:: inputs.spec.shape.hosts], len(status.members)),
        graceful=bool(epoch.handover),
        save=isinstance(epoch, Saving),
        crowded=control.fit.crowded,
        needs_copy=control.fit.needs_copy,
        history=History(
            reached=0 if status.is_rewinding else status.reached_step,
            checkpoint_step=status.checkpoint.step if status.checkpoint else 0,
            checkpoint_time=status.checkpoint.time if status.checkpoint else inputs.observed.created,
            trained_size=control.size,
            moved_from=control.revision.moved_from if control.revision else None,
            revised=status.is_on_trial,
            revision=control.revision.epoch if control.revision else 0,
            restarts=control.starts.count - 1 if control.starts else 0,
        ),
        rollback=Rollback(
            ceiling=control.rollback.ceiling,
            cause=notes.corruption.message if notes.corruption and is_corrupt else None,
            epoch=control.rollback.epoch,
        ),
        checks=Checks(
            compares_replicas=health.corruption != "Ignore",
            times_devices=health.slow_slices != "Ignore",
            stack_request=notes.stacks.request if notes.stacks and is_collecting(status) else None,
            order=None if control.controller or status.finished else order,
        ),
        head=HeadOrders(
            draining=control.drain.size if control.drain else 0,
            resizing_since=epoch.resize.epoch if control.controller and epoch.resize else None,
        ),
    )

    def uids(names: list[str]) -> frozenset[str]:
        return frozenset(host.uid for host in inputs.reporting_hosts(status, names))

    admitted = uids([record.name for record in status.slices if status.finished or not record.ended])
    if controller := inputs.controller_host(status):  # It outlives its slices.
        admitted |= {controller.uid}
    dropped = uids([record.name for record in status.slices if record.ended]) | {host.uid for host in inputs.leaving}
    ends = probes.ends_of(inputs, status)
    return Directives(
        common=common if status.finished or all(addresses) else None,
        epoch=status.epoch,
        ranks={host.uid: rank for rank, host in enumerate(members)},
        holders=uids(holding),
        admitted=admitted,
        dropped=dropped - admitted,
        probed=[end.report.address for end in ends],
        positions={end.host.uid: position for position, end in enumerate(ends)},
        delays=inputs.drill_delays(status),
        names={host.uid: host.name for record in status.slices for host in inputs.hosts(status, record)},
        meetings=meetings(inputs, status),
    )


def _domains(first_hosts: Sequence[Host], slices: int) -> tuple[int, ...]:
    """Numbers the members' failure domains. Empty if a member's hosts are not known."""
    names = [host.node and (host.node.rack or host.node.place) for host in first_hosts]
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    return tuple(numbers[name] for name in names) if len(names) == slices else ()
