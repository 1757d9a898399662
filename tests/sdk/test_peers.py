"""Agents' servers on loopback: who may talk to them, and what survives a donor's failure."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from reslice._mesh import build_mesh
from reslice.multicontroller import transfer
from reslice.multicontroller.board import DRAIN, BoardClient
from reslice.multicontroller.child import Release
from reslice.multicontroller.executables import Executables, key_of
from reslice.multicontroller.joining import megascale_environment
from reslice.multicontroller.server import PeerServer
from reslice.multicontroller.slots import Header, Slot
from reslice.multicontroller.snapshots import newest_complete
from reslice.multicontroller.stopping import StopAgreement
from reslice.multicontroller.wire import PeerError, Wire
from reslice.protocol import Address, Directive

DATA = os.urandom(5 * transfer.CHUNK + 123)


@pytest.fixture
def serve():
    servers = []

    def start(slot=None):
        slot = slot or Slot()
        slot.data(len(DATA))[:] = DATA
        slot.seal(10, "layout", len(DATA), b"{}")
        servers.append(PeerServer("127.0.0.1", [slot], lambda: "secret"))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


HEADER = Header(step=10, layout="layout", size=len(DATA), extras_size=2)


class Dying(Slot):
    def send(self, socket_descriptor, start, end):
        super().send(socket_descriptor, start, start + 100)
        raise OSError("the donor has died")


class Corrupting(Slot):
    def send(self, socket_descriptor, start, end):
        os.write(socket_descriptor, bytes([DATA[start] ^ 1]))
        super().send(socket_descriptor, start + 1, end)


@pytest.mark.parametrize("bad", [Dying, Corrupting])
def test_a_pull_moves_to_another_donor_when_one_fails(serve, bad):
    slot = Slot()
    assert not transfer.pull(slot, HEADER, [serve(bad()).address], "secret", 10)
    assert slot.header is None
    assert transfer.pull(slot, HEADER, [serve(bad()).address, serve().address], "secret", 10)
    assert (slot.header, slot.data(len(DATA)) == DATA) == (HEADER, True)


def test_a_pull_draws_on_its_donors_at_the_same_time(serve):
    both = threading.Barrier(2, timeout=30)

    class Meeting(Slot):
        first = None

        def send(self, *arguments):
            if vars(self).setdefault("first", arguments) is arguments:
                both.wait()
            super().send(*arguments)

    assert transfer.pull(Slot(), HEADER, [serve(Meeting()).address, serve(Meeting()).address], "secret", 60)


def test_a_host_of_another_job_gets_nothing(serve):
    with pytest.raises(PeerError, match="does not belong to this job"):
        Wire.dial(serve().address, "another secret", 10)


def test_a_slot_whose_write_was_cut_short_holds_nothing():
    slot = Slot()
    slot.seal(1, "layout", 0, b"{}")
    slot.clear()
    assert Slot(slot.descriptor).header is None


def test_members_resume_from_the_newest_step_that_they_all_can_get():
    def holds(host, layout, *steps):
        return Address(host=host, port=1), [Header(step=s, layout=layout, size=1, extras_size=0) for s in steps]

    holdings = [
        holds("a0", "first", 10, 20),
        holds("a1", "second", 10),
        holds("b0", "first", 20, 30),
        holds("b1", "second", 20),
    ]
    offers = newest_complete({"first", "second"}, holdings, None)
    assert [(o.header.step, [donor.host for donor in o.donors]) for o in offers] == [
        (20, ["a0", "b0"]),
        (20, ["b1"]),
    ]
    assert {offer.header.step for offer in newest_complete({"first", "second"}, holdings, ceiling=19)} == {10}
    assert newest_complete({"first", "third"}, holdings, None) == []


def directive(server, rank, ranks, epoch=1):
    return Directive(epoch=epoch, secret="secret", leader=server.address, rank=rank, slices=tuple(range(ranks)))


def test_all_ranks_stop_at_one_step_however_far_apart_they_are(serve):
    server = serve()
    boards = [BoardClient(directive(server, rank, 3)) for rank in range(3)]
    agreements = [StopAgreement(board) for board in boards]
    assert not any(agreement.reached(step) for agreement, step in zip(agreements, (5, 7, 6), strict=True))
    boards[1].raise_flags(DRAIN)

    def loop(agreement, step):
        while not agreement.reached(step := step + 1):
            pass
        return step

    with ThreadPoolExecutor(3) as threads:
        assert len(set(threads.map(loop, agreements, (5, 7, 6)))) == 1


def test_the_board_refuses_an_old_epoch_and_releases_whoever_waits_on_it(serve):
    server = serve()
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(BoardClient(directive(server, 1, 2)).agree, "topic", None, len)
        server.board.advance(2)
        with pytest.raises(PeerError, match="epoch 1 is over"):
            waiting.result()


def test_slices_are_renumbered_for_libtpu_without_gaps():
    leader = Address(host="192.0.2.7", port=1)
    assert megascale_environment(Directive(epoch=4, slices=(1, 3), hosts_per_slice=4, rank=5, leader=leader)) == {
        "MEGASCALE_NUM_SLICES": "2",
        "MEGASCALE_SLICE_ID": "1",
        "MEGASCALE_COORDINATOR_ADDRESS": "192.0.2.7",
    }


def lower(function, slices=8):
    mesh = build_mesh([[device] for device in jax.devices()[:slices]], {"data": 1})
    argument = jax.ShapeDtypeStruct((8,), "f", sharding=jax.NamedSharding(mesh, jax.P()))
    lowered = jax.jit(function, keep_unused=True).lower(argument, argument)
    return key_of(lowered, mesh, None), lowered


def test_any_change_to_the_program_is_another_executable():
    table = np.arange(4000, dtype="f")
    other = np.where(table == 2000, 0, table)
    variants = [
        lower(lambda a, b: a * 2),
        lower(lambda a, b: a * 3),
        lower(lambda a, b: b * 2),
        lower(lambda a, b: a * 2, slices=7),
        lower(lambda a, b: a[0] * table),
        lower(lambda a, b: a[0] * other),
    ]
    assert len({key for key, _ in variants}) == len(variants)
    assert all(key for key, _ in variants)
    assert lower(lambda a, b: a * 2)[0] == variants[0][0]
    first, second = (
        lower(lambda a, b, on_device=values: a[0] * on_device)[0] for values in map(jnp.array, (table, other))
    )
    assert first is None or first != second
    assert lower(lambda a, b: jax.debug.print("{}", a))[0] is None


def test_an_executable_that_does_not_load_means_compiling(serve):
    server = serve()
    release = Release(directive=directive(server, 0, 1), agent=server.address)
    executables = Executables(release, BoardClient(release.directive), [server.address])
    key, lowered = lower(lambda a, b: a + b)
    executables.keep(key, b"not an executable")
    assert executables.holds(key)
    assert executables.load(key, lowered) is None
