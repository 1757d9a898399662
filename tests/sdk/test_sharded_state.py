"""State that is sharded across slices, with Pathways' snapshots: what survives, and which sizes it fits."""

import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import reslice
from reslice._host.errors import TooFewSlices, UnfitState, fault_of
from reslice._host.peers.rendezvous import RendezvousClient
from reslice._host.peers.slots import SnapshotSlot
from reslice._jax.multicontroller import snapshots as slot_snapshots
from reslice._jax.multicontroller.shards import Shards
from reslice._jax.pathways.snapshots import PinnedSnapshots
from reslice._jax.pathways.spanning import SpanningSnapshot
from reslice._trainer.checkpoints.saving import Saver
from reslice._trainer.mesh import build_mesh
from reslice._trainer.state.layout import Layout
from reslice._trainer.state.sizes import shares
from tests.support.messages import make_directive
from tests.support.slots import alone
from tests.support.worlds import Epoch, Paused, saved

EVERYWHERE = P(("slice", "fsdp"))
SPECS = {
    "rows": EVERYWHERE,
    "columns": P(None, ("fsdp", "slice")),
    "both": P("fsdp", "slice"),
    "replicated": P(),
    "offloaded": EVERYWHERE,
    "keys": P("slice"),
    "small": EVERYWHERE,
}


def init():
    values = jnp.arange(24 * 48).reshape(24, 48)
    return {
        "rows": values.astype(jnp.float32),
        "columns": values.astype(jnp.int16),
        "both": (values % 200).astype(jnp.bfloat16),
        "replicated": values,
        "offloaded": jax.device_put(values, jax.memory.Space.Host),
        "keys": jax.random.split(jax.random.key(1), 12),
        "small": [jnp.arange(8.0), jnp.arange(6.0), jnp.zeros(0), jnp.float32(3)],  # Each divides at other sizes.
    }


def as_numpy(state):
    return jax.tree.map(lambda x: np.asarray(x).tolist(), state | {"keys": jax.random.key_data(state["keys"])})


def count_to(steps, init=init, specs=SPECS):
    """The function keeps the state as it was restored."""

    def main(run):
        state = run.restore(init, specs)
        main.restored = state
        while run.step < steps:
            run.commit(state)

    return main


def lose(*indexes):
    """As Pathways does, and the sandbox: every array with a shard on those slices is gone."""
    devices = {device for index in indexes for device in Epoch([index]).slices[0]}
    for array in jax.live_arrays():
        if "pinned_host" in str(array.sharding.memory_kind) and not array.is_deleted() and array.devices() & devices:
            array.delete()


def protection(epoch):
    return [(protection.reason, protection.slices) for protection in epoch.learned("protection")]


@settings(max_examples=5)
@given(st.data())
def test_any_mix_of_leaves_survives_each_loss_that_the_redundancy_covers_and_any_resize_after_it(data):
    redundancy, slices = data.draw(st.integers(1, 2)), [0, 1, 2, 3]
    snapshots, main = PinnedSnapshots(data.draw(st.integers(1, 2)), redundancy), count_to(1)
    Epoch(slices, snapshots=snapshots).run(main, snapshot_redundancy=redundancy)
    expected = as_numpy(main.restored)
    for _ in range(2):
        lose(*data.draw(st.permutations(slices))[: min(redundancy, len(slices) - 1)])
        slices = data.draw(st.permutations(range(4)))[: data.draw(st.integers(1, 4))]  # A lost one is back, empty.
        (epoch := Epoch(slices, snapshots=snapshots, reached=1)).run(main, snapshot_redundancy=redundancy)
        assert as_numpy(main.restored) == expected
        assert main.restored["offloaded"].sharding.memory_kind == "pinned_host"
        assert main.restored["rows"].sharding.shard_shape((24, 48)) == (12 // len(slices), 48)
        covered = min(redundancy, len(slices) - 1)
        assert protection(epoch)[-1] == ("BackedUp" if covered else "OneSlice", covered)
        assert (epoch.emitted("restored")[0].step, epoch.warnings()) == (1, [])


def small():
    return jnp.arange(24.0)


@pytest.mark.parametrize("has_checkpoints", [True, False])
def test_losing_more_than_the_redundancy_falls_back_to_the_checkpoint_and_says_so(tmp_path, has_checkpoints):
    snapshots, main = PinnedSnapshots(2), count_to(7, small, EVERYWHERE)
    options = {"checkpoint_directory": str(tmp_path), "checkpoint_every_steps": 4} if has_checkpoints else {}
    Epoch(4, snapshots=snapshots, stop_at=6).run(main, **options)
    lose(0, 2)  # Each keeps the other's backup.
    after = Epoch([1, 3], snapshots=snapshots, epoch=2, reached=6)
    if has_checkpoints:
        after.run(main, **options)
        assert (after.emitted("restored")[0].step, after.emitted("restored")[0].source) == (4, "checkpoint")
        assert "checkpoint of step 4, although step 6 was reached" in after.warnings("SnapshotLost")[0]
    else:
        with pytest.raises(reslice.ResliceError, match=r"no snapshot survives.*redundancy is 1"):
            after.run(main)


def test_with_no_redundancy_it_warns_and_resizes_through_checkpoints(tmp_path):
    snapshots, main = PinnedSnapshots(2, 0), count_to(3, small, EVERYWHERE)
    options = {"checkpoint_directory": str(tmp_path), "snapshot_redundancy": 0}
    (first := Epoch(4, snapshots=snapshots, stop_at=2)).run(main, **options)
    (second := Epoch(3, snapshots=snapshots, epoch=2, reached=2)).run(main, **options)
    assert (
        "state is sharded across slices, and spec.snapshot.redundancy is 0" in first.warnings("ShardedAcrossSlices")[0]
    )
    assert (second.emitted("restored")[0].step, second.emitted("restored")[0].source) == (2, "checkpoint")
    assert protection(first) == [("NoSnapshots", 0)]


def test_a_size_that_a_leaf_does_not_divide_is_declined_with_the_sizes_that_fit():
    epoch, shapes = Epoch(3, snapshots=PinnedSnapshots(2)), {"a": 48, "b": 40}
    main = count_to(1, lambda: jax.tree.map(jnp.zeros, shapes), dict.fromkeys(shapes, EVERYWHERE))
    with pytest.raises(UnfitState, match=r"not fit 3 slices: \['b'\] has a side of 40, so .* must divide 20") as raised:
        epoch.run(main)
    assert fault_of(raised.value).kind == "unfit"
    assert [limit.sizes for limit in epoch.learned("size_limits")[0]] == [(1, 2, 3, 4, 6, 8, 12, 24), (1, 2, 4)]


def test_a_size_whose_share_is_too_large_for_a_device_is_ruled_out_before_step_0():
    def epoch_of(slices):
        epoch = Epoch(slices, snapshots=PinnedSnapshots(2))
        epoch.memory_stats = lambda: {"bytes_limit": 20}
        return epoch

    (fitting := epoch_of(4)).run(count_to(1, small, EVERYWHERE))
    assert fitting.learned("size_limits")[0][-1].sizes == (3, 4, 6, 12)
    with pytest.raises(UnfitState, match="not fit 2 slices: a device's share is more than"):
        epoch_of(2).run(count_to(1, small, EVERYWHERE))


@pytest.mark.parametrize(("trained_size", "committed", "waits"), [(3, 0, True), (2, 0, False), (3, 1, False)])
def test_running_out_of_memory_fails_the_job_unless_it_has_just_shrunk(trained_size, committed, waits):
    def main(run):
        count_to(committed, small, None)(run)
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")

    with pytest.raises(TooFewSlices if waits else jax.errors.JaxRuntimeError):
        Epoch(2, trained_size=trained_size).run(main)


@pytest.mark.parametrize("slices", [1, 2, 3, 4])
def test_the_share_that_is_predicted_for_a_size_is_the_one_that_a_device_gets_there(slices):
    def layout_on(count):
        return Layout(init, SPECS, build_mesh(Epoch(count).slices, {"fsdp": -1}))

    known = layout_on(4)
    predicted, layout = shares(known.sized_leaves, known.mesh), layout_on(slices)
    on_device = [leaf.raw for leaf in layout.arrays if leaf.raw.sharding.memory_kind != "pinned_host"]
    assert predicted.device[slices - 1] == sum(
        np.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in on_device
    )
    if slices == 1:  # Only then is this process one host of a slice. Pieces are padded to 64 bytes.
        assert predicted.host[0] == pytest.approx(Shards(layout).share.size, abs=64 * 2 * len(layout.arrays))


class TestHostMemory:
    """A host's share is 96,000 bytes over the slices. It needs five times that for two copies, each with a backup."""

    @pytest.fixture
    def run(self, serve, tmp_path):
        slots = [SnapshotSlot(), SnapshotSlot()]
        server, main = serve(*slots), count_to(9, lambda: jnp.arange(24_000.0), EVERYWHERE)

        def run(slices, number, limit, *, checkpoints=True, **orders):
            epoch = Epoch(
                slices, snapshots=alone(server, slots, epoch=number), epoch=number, sizes=(1, 2, 3, 4), **orders
            )
            epoch.run(main, memory_limit=limit, checkpoint_directory=str(tmp_path) if checkpoints else None)
            assert np.array_equal(main.restored, np.arange(24_000.0))
            return epoch

        run.slots = slots
        return run

    def test_if_the_backups_fit_at_no_size_it_warns_and_resizes_through_checkpoints(self, run):
        first, second = run(4, 1, 100_000, stop_at=2), run(2, 2, 100_000, reached=2)
        assert (
            "on 4 slices or fewer its snapshots and their backups need 0.00012 GB"
            in first.warnings("ShardedAcrossSlices")[0]
        )
        assert (protection(first), second.emitted("restored")[0].source) == ([("NoSnapshots", 0)], "checkpoint")

    def test_a_size_with_no_room_restores_from_memory_once_and_goes_on_with_checkpoints(self, run, tmp_path):
        first = run(4, 1, 130_000, stop_at=2)
        assert (protection(first)[-1], saved(tmp_path)) == (("BackedUp", 1), [])
        assert "on 3 slices or fewer" in first.warnings("ShardedAcrossSlices")[0]
        assert first.learned("size_limits")[0][-1].sizes[:3] == (2, 3, 4), "one slice could not even fetch it"
        second = run(3, 2, 130_000, reached=2, stop_at=3)
        assert (second.emitted("restored")[0].step, second.emitted("restored")[0].source) == (2, "snapshot")
        assert (saved(tmp_path), [slot.header for slot in run.slots]) == ([3, 2], [None, None])

    def test_with_no_checkpoints_a_size_with_no_room_is_ruled_out(self, run):
        first = run(4, 1, 130_000, checkpoints=False, stop_at=2)
        assert (first.learned("size_limits")[0][-1].sizes[0], first.warnings()) == (4, [])


def test_a_checkpoint_commits_only_after_the_backups_of_its_step(tmp_path, monkeypatch):
    back_up, may_back_up, validated = SpanningSnapshot.back_up, threading.Event(), []
    monkeypatch.setattr(SpanningSnapshot, "back_up", lambda *all_: may_back_up.wait(60) and back_up(*all_))
    monkeypatch.setattr(Saver, "validate_up_to", lambda _, step: validated.append(step))

    def main(run):
        may_back_up.set()
        state = run.restore(small, EVERYWHERE)
        snapshots.wait()
        may_back_up.clear()
        for _ in range(7):
            run.commit(state := state + 1)  # A state that is frozen would need no new backups.
        may_back_up.set()
        snapshots.wait()
        run.commit(state)

    snapshots = PinnedSnapshots(2)
    Epoch(2, snapshots=snapshots).run(main, checkpoint_directory=str(tmp_path), checkpoint_every_steps=4)
    assert validated[-4:] == [3, 3, 3, 7]


@pytest.mark.parametrize("is_handover_first", [False, True])
def test_the_only_copy_is_recut_only_if_no_planned_resize_can_end_the_trainer_meanwhile(
    serve, monkeypatch, is_handover_first
):
    monkeypatch.setattr(slot_snapshots, "wait_to_be_killed", mock.Mock(side_effect=Paused))
    server, main = serve(slot := SnapshotSlot()), count_to(1, small, EVERYWHERE)
    Epoch(4, snapshots=alone(server, [slot], epoch=1)).run(main)
    if is_handover_first:
        agent = RendezvousClient(make_directive(epoch=2, secret="secret", leader=server.address, rank=0, slices=(0,)))
        assert not agent.is_under_way(proposed=False)
    Epoch(3, snapshots=alone(server, [slot], epoch=2), reached=1).run(main)
    assert (slot.header.step, slot.header.epoch) == (1, 1 if is_handover_first else 2)
