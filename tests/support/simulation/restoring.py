"""How a modelled trainer finds its state. The choice among the snapshots is the SDK's own."""

from reslice._runtimes.multicontroller.peers.connection import PeerError
from reslice._runtimes.multicontroller.peers.selection import Holding, select_snapshot
from reslice._runtimes.multicontroller.peers.slots import SnapshotHeader
from tests.support.simulation.peers import request

_COPIES = 2


def take_snapshot(host, step, directive):
    """Each host of a slice has different shards, so only its counterpart in another slice can stand in for it."""
    layout, history = str(host.pod.index), directive.rollback_epoch
    header = SnapshotHeader(step=step, layout=layout, size=1, metadata_size=1, rollback_epoch=history)
    host.snapshots = [*(held for held in host.snapshots if held.step < step), header][-_COPIES:]


def restore(world, host, leader, directive):
    """Returns the step and its source.

    With no copy left, the SDK fails the job. This starts afresh, so that the run can go on to more faults, and
    `History` judges whether the loss had an excuse.
    """
    for attempt in range(100):
        members = yield from leader.gather(f"holdings {attempt}", _holding(host))
        choice = (yield from _choose(world, members, directive)) if directive.rank == 0 else None
        step, offers = (yield from leader.gather(f"choice {attempt}", choice))[0]
        if not offers:
            host.snapshots, source = [], None if step is None else "checkpoint"
            break
        own = yield from _fetch(world, host, offers[str(host.pod.index)], directive)
        sources = yield from leader.gather(f"fetched {attempt}", own)
        if None not in sources:
            source = "peer" if "peer" in sources else "snapshot"
            break
    take_snapshot(host, step or 0, directive)
    return step or 0, source


def _holding(host):
    return Holding(agent=host.program.address, headers=host.snapshots)


def _choose(world, members, directive):
    holdings, ceiling = list(members), directive.ceiling
    for address in directive.donors:
        holdings += yield from _ask_donor(world.workload.host_at(address), directive)
    offers = select_snapshot(
        {str(index) for index in range(directive.hosts_per_slice)},
        holdings,
        lambda step, _: ceiling is None or step <= ceiling,
        directive.rollback_epoch if ceiling is None else None,
    )
    step, saved = offers["0"].header.step if offers else None, world.checkpoints.newest(ceiling)
    looks_at_checkpoints = step is None or directive.checkpoint_step > step or ceiling is not None
    if looks_at_checkpoints and saved is not None and (step is None or saved > step):
        return saved, {}
    return step, offers


def _ask_donor(donor, directive):
    """A donor answers only when it has entered the epoch, because until then it may have steps yet to snapshot."""

    def serve(reply):
        reply(_holding(donor) if donor.program.rendezvous.epoch >= directive.epoch else None)

    try:
        while not (holding := (yield from request(donor, serve, directive.deadlines.heartbeat))):
            yield 0.2
    except PeerError:
        donor.given_up = True
        return []
    return [holding]


def _fetch(world, host, offer, directive):
    """Returns the source, or None if no donor has delivered."""
    if offer.header in host.snapshots:
        return "snapshot"
    yield world.clock.random.uniform(0.05, 0.5)  # The donors must stay for this long.
    for donor in map(world.workload.host_at, offer.donors):
        try:
            held = yield from request(donor, lambda reply, d=donor: reply(d.snapshots), directive.deadlines.heartbeat)
        except PeerError:
            continue
        if offer.header in held:
            host.snapshots = [*host.snapshots, offer.header][-_COPIES:]
            return "peer"
    return None
