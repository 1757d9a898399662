"""Agents' servers on loopback: who may talk to them, and what survives a donor's failure."""

import dataclasses
import itertools
import os
import threading

import jax.numpy as jnp
import numpy as np
import pytest

from reslice._mesh import build_mesh
from reslice._runtimes.base import RestoreFilter
from reslice._runtimes.multicontroller.assignment import Assignment
from reslice._runtimes.multicontroller.peers import messages, transfer
from reslice._runtimes.multicontroller.peers.connection import Connection, PeerError
from reslice._runtimes.multicontroller.peers.rendezvous import RendezvousClient
from reslice._runtimes.multicontroller.peers.selection import Holding, select_snapshot
from reslice._runtimes.multicontroller.peers.slots import SnapshotHeader, SnapshotSlot
from reslice._runtimes.multicontroller.trainer.snapshots import SlotSnapshots
from reslice._state.flat import Health, StateMetadata
from reslice._state.layout import Layout
from reslice.protocol import Address, Directive
from tests.support.worlds import Epoch

DATA = os.urandom(5 * transfer.CHUNK + 123)


HEADER = SnapshotHeader(step=10, layout="layout", size=len(DATA), metadata_size=2)


def filled(slot):
    slot.data(len(DATA))[:] = DATA
    slot.seal(HEADER, b"{}")
    return slot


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
    slot = SnapshotSlot()
    assert not transfer.pull(slot, HEADER, [serve(filled(bad())).address], "secret", 10)
    assert slot.header is None
    assert transfer.pull(
        slot, HEADER, [serve(filled(bad())).address, serve(filled(SnapshotSlot())).address], "secret", 10
    )
    assert (slot.header, slot.data(len(DATA)) == DATA) == (HEADER, True)


def test_one_reset_connection_does_not_cost_the_only_donor(serve):
    class ResetOnce(SnapshotSlot):
        def send(self, *arguments):
            if next(calls) == 0:
                raise ConnectionResetError
            super().send(*arguments)

    calls, slot = itertools.count(), SnapshotSlot()
    data = DATA[:100]
    (donor := ResetOnce()).data(100)[:] = data
    donor.seal(header := dataclasses.replace(HEADER, size=100), b"{}")
    assert transfer.pull(slot, header, [serve(donor).address], "secret", 10)
    assert slot.data(100) == data


def test_a_pull_draws_on_its_donors_at_the_same_time(serve):
    class Meeting(SnapshotSlot):
        def send(self, *arguments):
            asked[self].set()
            assert all(event.wait(30) for event in asked.values())
            super().send(*arguments)

    asked = {filled(Meeting()): threading.Event() for _ in range(2)}
    assert transfer.pull(SnapshotSlot(), HEADER, [serve(slot).address for slot in asked], "secret", 60)


def test_a_host_of_another_job_gets_nothing(serve):
    with pytest.raises(PeerError, match="does not belong to this job"):
        Connection.open(serve(filled(SnapshotSlot())).address, "another secret", 10)


def test_a_message_of_the_wrong_type_is_an_error_on_either_side(serve):
    with Connection.open(serve().address, "secret", 10) as connection:
        connection.send(messages.FindExecutable(key="key"))
        with pytest.raises(PeerError, match="unexpected message"):
            connection.receive(messages.Done)
        connection.send(messages.Checksum(xxh3=1))
        with pytest.raises(PeerError, match="closed the connection"):
            connection.receive(messages.Done)


def test_a_slot_whose_write_was_cut_short_holds_nothing():
    slot = SnapshotSlot()
    slot.seal(SnapshotHeader(step=1, layout="layout", size=0, metadata_size=2), b"{}")
    slot.clear()
    assert SnapshotSlot(slot.descriptor).header is None


def test_members_resume_from_the_newest_step_that_they_all_can_get():
    def holds(host, layout, *steps):
        headers = [SnapshotHeader(step=step, layout=layout, size=1, metadata_size=0) for step in steps]
        return Holding(agent=Address(host=host, port=1), headers=headers)

    def select(layouts, newest=99):
        offers = select_snapshot(layouts, holdings, lambda step, _: step <= newest, history=0)
        return [(offer.header.step, [donor.host for donor in offer.donors]) for offer in offers.values()]

    holdings = [
        holds("a0", "first", 10, 20),
        holds("a1", "second", 10),
        holds("b0", "first", 20, 30),
        holds("b1", "second", 20),
    ]
    assert select({"first", "second"}) == [(20, ["a0", "b0"]), (20, ["b1"])]
    assert select({"first", "second"}, newest=19) == [(10, ["a0"]), (10, ["a1"])]
    assert select({"first", "third"}) == []


def test_a_donor_touches_only_the_chunk_that_it_serves(serve):
    """Mapping 100 GB at once would stop the agent's heartbeats for longer than the operator waits."""
    slot = SnapshotSlot()
    slot.seal(SnapshotHeader(step=10, layout="layout", size=64 * transfer.CHUNK, metadata_size=2), b"{}")
    with Connection.open(serve(slot).address, "secret", 10) as connection:
        connection.call(messages.GetChunk(header=slot.header, start=0, end=transfer.CHUNK))
        connection.receive_into(memoryview(bytearray(transfer.CHUNK)))
        assert connection.receive(messages.Checksum).xxh3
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

    def snapshots(slots, **orders):
        directive = Directive(secret="secret", leader=server.address, rank=0, slices=(0,), **orders)
        return SlotSnapshots(
            slots, Assignment(directive=directive, agent=server.address), RendezvousClient(directive), True
        )

    def take(slots, step, since):
        flat = layout.to_flat(step, layout.flatten(np.full(2, step, "f")))
        flat = dataclasses.replace(flat, metadata=StateMetadata(health=Health(since=since)))
        snapshots(slots, epoch=1).take(layout, flat, lambda: None)

    for step, since in [(10, {}), (20, {"state": 20}), (30, {"state": 20})]:
        take(own, step, since), take(parked, step, since)
    assert sorted(slot.header.step for slot in own) == [10, 30]
    rollback = snapshots(own, epoch=2, rollback_epoch=2, donors=(donor.address,))
    assert rollback.newest(layout, RestoreFilter(max_restore_step=30, skip_suspect=True)) == 10
    assert rollback.load(layout, 10)[0].arrays[0].tolist() == [10, 10]
    assert snapshots(own, epoch=3, rollback_epoch=2, donors=(donor.address,)).newest(layout, RestoreFilter()) == 10
