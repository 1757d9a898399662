"""Agents' servers on loopback: who may talk to them, and what survives a donor's failure."""

import dataclasses
import functools
import itertools
import os
import threading

import jax.numpy as jnp
import numpy as np
import pytest

from reslice._host.peers import messages, transfer
from reslice._host.peers.connection import Connection, PeerError
from reslice._host.peers.geometry import Geometry, Leaf
from reslice._host.peers.moves import Region, whole
from reslice._host.peers.selection import Holding, Member, select_snapshot
from reslice._host.peers.slots import Contents, SnapshotHeader, SnapshotSlot
from reslice._trainer.mesh import build_mesh
from reslice._trainer.state.flat import Health, StateMetadata
from reslice._trainer.state.layout import Layout
from reslice._trainer.world import RestoreFilter
from reslice.protocol import Address
from tests.support.slots import alone
from tests.support.worlds import Epoch

DATA = os.urandom(5 * transfer.CHUNK + 123)


HEADER = SnapshotHeader(step=10, epoch=1, geometry="geometry", positions=(0,), size=len(DATA))
CONTENTS = Contents("{}", '{"é": 1}')
PEERS = transfer.Peers(Address(host="here", port=1), [], "secret", 60)


def filled(slot):
    slot.data(len(DATA))[:] = DATA
    slot.seal(HEADER, CONTENTS)
    return slot


def pull(*servers, header=HEADER):
    """The bytes, or None."""
    target = bytearray(header.size)
    sources = [transfer.Source(messages.Holder(agent=server.address, header=header), 0) for server in servers]
    return target if PEERS.pull(memoryview(target), [transfer.Order(sources, [whole(header.size)])]) else None


class Dying(SnapshotSlot):
    def send(self, socket_descriptor, start, end):
        super().send(socket_descriptor, start, start + 100)
        raise OSError("the donor has died")


class Corrupting(SnapshotSlot):
    def send(self, socket_descriptor, start, end):
        os.write(socket_descriptor, bytes([DATA[start] ^ 1]))
        super().send(socket_descriptor, start + 1, end)


@pytest.mark.parametrize("bad", [Dying, Corrupting])
def test_a_pull_moves_to_another_donor_when_one_fails(serve, bad):
    assert pull(serve(filled(bad()))) is None
    assert pull(serve(filled(bad())), serve(filled(SnapshotSlot()))) == DATA


def test_contents_come_from_the_first_donor_that_still_holds_the_snapshot(serve):
    holders = [
        messages.Holder(agent=serve(slot).address, header=HEADER) for slot in (SnapshotSlot(), filled(SnapshotSlot()))
    ]
    assert (PEERS.read_contents(holders[:1]), PEERS.read_contents(holders)) == (None, CONTENTS)


def test_a_region_outside_the_share_is_refused(serve):
    with Connection.open(serve(filled(SnapshotSlot())).address, "secret", 10) as connection:
        for region in (Region(1, (len(DATA),), (1,)), Region(-1, (1,), (1,)), Region(0, (2, 1), (len(DATA), 1))):
            with pytest.raises(PeerError, match="not within the share"):
                connection.call(messages.GetRegions(header=HEADER, regions=[region]))


def test_one_reset_connection_does_not_cost_the_only_donor(serve):
    class ResetOnce(SnapshotSlot):
        def send(self, *arguments):
            if next(calls) == 0:
                raise ConnectionResetError
            super().send(*arguments)

    calls, data = itertools.count(), DATA[:100]
    (donor := ResetOnce()).data(100)[:] = data
    donor.seal(header := dataclasses.replace(HEADER, size=100), CONTENTS)
    assert pull(serve(donor), header=header) == data


def test_a_pull_draws_on_its_donors_at_the_same_time(serve):
    class Meeting(SnapshotSlot):
        def send(self, *arguments):
            asked[self].set()
            assert all(event.wait(30) for event in asked.values())
            super().send(*arguments)

    asked = {filled(Meeting()): threading.Event() for _ in range(2)}
    assert pull(*map(serve, asked)) == DATA


def test_a_host_of_another_job_gets_nothing(serve):
    with pytest.raises(PeerError, match="does not belong to this job"):
        Connection.open(serve(filled(SnapshotSlot())).address, "another secret", 10)


def test_a_message_of_the_wrong_type_is_an_error_on_either_side(serve):
    with Connection.open(serve().address, "secret", 10) as connection:
        connection.send(messages.FindExecutable(key="key"))
        with pytest.raises(PeerError, match="unexpected message"):
            connection.receive(int)
        connection.send(1)
        with pytest.raises(PeerError, match="closed the connection"):
            connection.receive(int)


def test_a_slot_whose_write_was_cut_short_holds_nothing():
    slot = SnapshotSlot()
    slot.seal(HEADER, CONTENTS)
    slot.clear()
    assert SnapshotSlot(slot.descriptor).header is None


def test_a_slot_gives_back_the_memory_that_a_smaller_share_does_not_need():
    slot = filled(SnapshotSlot())
    slot.seal(header := dataclasses.replace(HEADER, size=transfer.CHUNK), CONTENTS)
    assert os.fstat(slot.descriptor).st_blocks * 512 < 2 * transfer.CHUNK
    assert (slot.data(header.size) == DATA[: header.size], slot.contents(header)) == (True, CONTENTS)


def test_members_resume_from_the_newest_step_that_they_all_can_get():
    geometry = Geometry(model="", axis_sizes=(1, 3), leaves=(Leaf((3,), 1, ((1,),)),))

    def holds(host, position, *steps, epoch=1):
        header = dataclasses.replace(HEADER, geometry=geometry.digest, positions=(position,), epoch=epoch)
        return Holding(agent=Address(host=host, port=1), headers=[dataclasses.replace(header, step=s) for s in steps])

    def select(positions, newest=99):
        members = [Member(agent=PEERS.agent, headers=[], positions=(position,)) for position in positions]
        offers = select_snapshot(geometry, members, donors, allows=lambda h: h.step <= newest, read_geometry=None)
        return [(offer[0].header.step, [holder.agent.host for holder in offer]) for offer in offers]

    donors = [holds("a0", 0, 10, 20), holds("a1", 1, 10), holds("b0", 0, 20, 30), holds("b1", 1, 20)]
    assert select([0, 1]) == [(20, ["a0", "b0"]), (20, ["b1"])]
    assert select([0, 1], newest=19) == [(10, ["a0"]), (10, ["a1"])]
    assert select([0, 2]) == []
    donors.append(holds("c1", 1, 30, epoch=2))
    assert select([0, 1])[0][0] == 20, "a step that was taken twice may have had two results"


def test_a_donor_touches_only_the_chunk_that_it_serves(serve):
    """Mapping 100 GB at once would stop the agent's heartbeats for longer than the operator waits."""
    slot = SnapshotSlot()
    slot.seal(dataclasses.replace(HEADER, size=64 * transfer.CHUNK), CONTENTS)
    with Connection.open(serve(slot).address, "secret", 10) as connection:
        connection.call(messages.GetRegions(header=slot.header, regions=[whole(transfer.CHUNK).source]))
        connection.receive_into(memoryview(bytearray(transfer.CHUNK)))
        assert connection.receive(int)
    assert os.fstat(slot.descriptor).st_blocks * 512 < 4 * transfer.CHUNK


def test_a_rollback_takes_a_clean_snapshot_and_a_donor_that_missed_it_cannot_bring_the_old_history_back(serve):
    mesh = build_mesh(Epoch(1).slices, {"data": -1})
    layout, own, parked = (
        Layout(lambda: jnp.zeros(2), None, mesh),
        [SnapshotSlot(), SnapshotSlot()],
        [SnapshotSlot()],
    )
    server, donor = serve(*own), serve(*parked)
    donor.rendezvous.advance(9)

    snapshots = functools.partial(alone, server)

    def take(slots, step, since):
        flat = layout.to_flat(step, layout.flatten(np.full(2, step, "f")))
        flat = dataclasses.replace(flat, metadata=StateMetadata(health=Health(since=since)))
        snapshots(slots, epoch=1).take(layout, flat, lambda: None)

    for step, since in [(10, {}), (20, {"state": 20}), (30, {"state": 20})]:
        take(own, step, since), take(parked, step, since)
    assert sorted(slot.header.step for slot in own) == [10, 30]
    rollback = snapshots(own, epoch=2, rollback_epoch=2, donors=(donor.address,))
    assert rollback.newest(layout, RestoreFilter(max_restore_step=30, skip_suspect=True)) == 10
    assert rollback.load(layout, 10, lambda: None)[0].arrays[0].tolist() == [10, 10]
    assert snapshots(own, epoch=3, rollback_epoch=2, donors=(donor.address,)).newest(layout, RestoreFilter()) == 10
