"""What a host measures of itself: its share of the waiting, its replicas, its loss and its reads."""

import ast
import gc
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from reslice._host.control import events
from reslice._host.control.progress import Progress
from reslice._host.errors import ReplicasDiffer, ResliceError
from reslice._host.peers.selection import Holding, differing_snapshots
from reslice._host.peers.slots import SnapshotHeader
from reslice._host.program.imports import leading_imports
from reslice._host.stacks import current_frames, stack_of
from reslice._host.threads import in_background
from reslice._jax.pathways.cleanup import CleanupWatchdog
from reslice._jax.pathways.snapshots import PinnedSnapshots
from reslice._trainer.copies.losses import LossTracker
from reslice._trainer.data.batches import Rows
from reslice._trainer.health.device_probe import DeviceProbe
from reslice._trainer.health.timing import StepTimer
from reslice._trainer.source import source_digests
from reslice._trainer.state.encoding import digest_of_json
from reslice.protocol import Address, Deadlines
from reslice_sandbox.sandbox import wait_for
from tests.support.probe import with_flipped_bit
from tests.support.worlds import Epoch, saved


class Clock:
    now = 0.0

    def __call__(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.mark.parametrize(
    ("is_leader", "uses_run_jit", "idle", "own"), [(False, True, 7, 7), (True, True, 7, 3), (True, False, 5, 1)]
)
def test_a_hosts_own_time_leaves_out_saves_evaluations_and_the_leaders_logging(is_leader, uses_run_jit, idle, own):
    clock = Clock()
    timer = StepTimer(is_leader=is_leader, has_peers=True, clock=clock)
    for step in range(25):
        timer.read_input(lambda: clock.sleep(1))
        clock.sleep(2)
        timer.dispatch(lambda: clock.sleep(8)) if uses_run_jit else clock.sleep(8)
        timer.end_step([])
        with timer.paused():
            clock.sleep(100)
        clock.sleep(4 + 1000 * (step % 10 == 0))
    timing = timer.timing(())
    assert (timing.step_seconds, timing.idle_seconds, timing.own_seconds) == (15, idle, own)


def test_time_in_which_the_devices_still_work_is_not_the_hosts():
    clock, release = Clock(), threading.Event()

    class Running(jax.Array):
        dtype, is_deleted, is_ready, block_until_ready = jnp.float32, bool, release.is_set, release.wait

    timer = StepTimer(is_leader=False, has_peers=True, clock=clock)
    for _ in range(21):
        release.clear()
        timer.dispatch(Running)
        clock.sleep(5)
        assert timer.is_waiting
        release.set()
        wait_for(lambda: not timer.is_waiting, "the step to finish")
        clock.sleep(1)
        timer.end_step([])
    assert timer.timing(()).own_seconds == 1


@pytest.mark.parametrize(("apart", "counts"), [(20, [1, 2, 3, 3]), (5, [0, 0, 0, 1]), (7, [0, 0, 0, 1])])
def test_hosts_probe_at_the_same_snapshots_and_keep_their_last_three_times(apart, counts):
    probe = DeviceProbe(jax.devices()[:2], clock := Clock())
    assert [clock.sleep(apart) or probe.run_if_due() or len(probe.seconds) for _ in counts] == counts
    assert min(probe.seconds) > 0


def test_no_garbage_is_collected_while_the_threads_frames_are_listed(monkeypatch):
    monkeypatch.setattr(sys, "_current_frames", lambda: {0: gc.isenabled()})
    assert (current_frames(), gc.isenabled()) == ({0: False}, True)


def test_nor_while_a_heads_watchdog_lists_their_exceptions(monkeypatch):
    enabled = []
    monkeypatch.setattr(sys, "_current_exceptions", lambda: enabled.append(gc.isenabled()) or {})
    watchdog = in_background(CleanupWatchdog).result()  # Outside the main thread it sets no signal handler.
    watchdog.call(lambda _: watchdog.watch(), None)
    assert (enabled, gc.isenabled()) == ([False], True)


@pytest.mark.parametrize("read", [source_digests, lambda: leading_imports([sys.modules["__main__"].__file__], [])])
def test_nor_while_the_script_is_parsed(monkeypatch, tmp_path, read):
    (script := tmp_path / "train.py").touch()
    enabled, parse = set(), ast.parse
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(script), raising=False)
    monkeypatch.setattr(ast, "parse", lambda source: enabled.add(gc.isenabled()) or parse(source))
    read()
    monkeypatch.undo()
    assert (enabled, gc.isenabled()) == ({False}, True)


@pytest.mark.parametrize(("steps", "learned"), [([0.1] * 9, 20), ([5] * 9, 50), ([1] * 8 + [70], 140), ([1] * 3, None)])
def test_the_step_deadline_is_learned_and_ends_nothing(steps, learned):
    clock = Clock()
    progress = Progress("job", lambda: None, clock)
    progress.apply(events.Restored(step=0, source=None))
    progress.apply(events.Entered(phase="step"))
    for number, seconds in enumerate([500, *steps], 1):
        clock.sleep(seconds)
        progress.apply(events.Committed(step=number, loss=None, replayed=False))
    for seconds, overdue in [((learned or 200) - 1, None), (2, learned)]:
        clock.sleep(seconds)
        progress.check_deadline(Deadlines(), handover=False)
        assert (progress.current.training.overdue, progress.current.training.fault) == (overdue, None)
    progress.apply(events.Committed(step=99, loss=None, replayed=False))
    assert progress.current.training.overdue is None


def test_a_loop_that_waits_for_its_batch_shows_where_the_reader_is():
    stacks, loop = [], threading.get_ident()

    class Stuck:
        def __len__(self):
            return 100

        def __getitem__(self, index):
            if index == 50 and not stacks:
                stacks.append(wait_for(stack_that_reaches_the_reader, "the loop to wait", 20))
            return index

    def stack_that_reaches_the_reader():
        stack = stack_of(loop, "", waiting=False)
        return any(frame.endswith("in __getitem__") for frame in stack.frames) and stack

    def main(run):
        state = run.restore(lambda: jnp.zeros(2))
        for _ in run.batches(Stuck(), global_batch=4, steps=20):
            run.commit(state)

    Epoch(1).run(main)
    assert any(frame.endswith("in main") for frame in stacks[0].frames)


def flipping(steps, *devices, spec=None, last=30):
    """At these steps, each of the devices gets a value of its own."""

    def main(run):
        state = run.restore(lambda: {"a": jnp.zeros(4), "w": jnp.ones(4)}, spec)
        for _ in run.batches(np.zeros(8), global_batch=12, steps=last):
            state = jax.tree.map(lambda leaf: leaf + 1, state)
            for turn, device in enumerate(devices if run.step + 1 in steps else ()):
                shifted = with_flipped_bit(state["w"] + turn, jax.devices()[device])
                state["w"] = shifted - turn
            run.commit(state)
        return state["w"]

    return main


@pytest.mark.parametrize("spec", [jax.P(), jax.P("fsdp")])
def test_a_flipped_bit_is_found_at_the_next_snapshot_and_nothing_of_it_is_kept(tmp_path, spec):
    snapshots, settings = PinnedSnapshots(1), {"checkpoint_directory": str(tmp_path), "checkpoint_every_steps": 10}
    with pytest.raises(ReplicasDiffer, match=r"at step 20, the replicas of \['w'\] differ on device 3$") as caught:
        Epoch(3, snapshots=snapshots, compares_replicas=True).run(flipping([13], 3, spec=spec), **settings)
    assert (caught.value.leaves, saved(tmp_path)) == ((1,), [10])
    second = Epoch(2, snapshots=snapshots, compares_replicas=True, epoch=2, reached=20, ceiling=19)
    assert second.run(flipping([], spec=spec), **settings).tolist() == [31] * 4
    assert second.emitted("restored")[0].step == 10


def test_two_replicas_name_nobody():
    with pytest.raises(ReplicasDiffer, match=r"differ$"):
        Epoch(2, per_slice=1, snapshots=PinnedSnapshots(2), compares_replicas=True).run(flipping([13], 1))


def test_a_leaf_that_agreed_once_is_never_put_down_to_the_script():
    with pytest.raises(ReplicasDiffer, match="at step 20"):
        Epoch(3, per_slice=1, snapshots=PinnedSnapshots(2), compares_replicas=True).run(flipping([13], 1, 2, 2, 2))


def test_a_leaf_that_differs_after_the_first_step_is_refused_by_name_and_not_rolled_back():
    epoch = Epoch(3, per_slice=1, compares_replicas=True)
    with pytest.raises(ResliceError, match=r"\['w'\] in the state differs .* after step 1") as caught:
        epoch.run(flipping([1], 1))
    assert (type(caught.value), epoch.emitted("committed")) == (ResliceError, [])


@pytest.mark.parametrize(("since", "when"), [(0, "as init makes it"), (1, "after step 1"), (4, "after step 5")])
def test_a_python_value_that_differs_between_hosts_is_refused_by_name(since, when):
    class WithPeer(Epoch):
        """The other host's clock stays at 0."""

        def agree(self, topic, value, decide):
            return decide([value, value | {"['clock']": digest_of_json(0)}] if topic == "values" else [value])

    def main(run):
        state = run.restore(lambda: {"clock": int(since == 0), "name": "same"})
        while run.step < 9:
            run.commit(state | {"clock": int(run.step + 1 >= since)})

    with pytest.raises(ResliceError, match=rf"^\['clock'\] in the state differs .* {when}"):
        WithPeer(1, snapshots=PinnedSnapshots(2), stop_at=5, compares_replicas=True).run(main)


def test_rescued_shares_are_compared_only_with_the_same_share():
    def holding(position, checksum):
        header = SnapshotHeader(step=7, epoch=1, geometry="g", positions=(position,), size=1, checksum=checksum)
        return Holding(agent=Address(host="h", port=1), headers=[header])

    agreeing = [holding(0, 5), holding(1, 6), holding(0, 5), holding(1, None)]
    assert (differing_snapshots(agreeing), differing_snapshots([*agreeing, holding(1, 7)])) == (set(), {(7, 1, "g")})


def test_a_spike_gets_one_event_and_the_checkpoint_before_it_stays_across_a_resize(tmp_path):
    def main(run):
        state = run.restore(lambda: jnp.zeros(2))
        for _ in run.batches(np.zeros(8), global_batch=4, steps=60):
            run.commit(state, loss={30: 50.0, 31: 60.0}.get(run.step, 1 + run.step % 3 / 10))

    settings = {"checkpoint_directory": str(tmp_path), "checkpoint_every_steps": 10, "checkpoint_keep": 1}
    first = Epoch(1, stop_at=35, save=True)
    first.run(main, **settings)
    Epoch(1, epoch=2, reached=35).run(main, **settings)
    (message,) = first.warnings("LossSpike")
    assert (message.partition(",")[0], saved(tmp_path)) == ("the loss of step 31 is 50", [60, 20])


@pytest.mark.parametrize("shape", [np.ones(5000), np.geomspace(10, 0.01, 5000), -np.linspace(1, 9, 5000)])
def test_ordinary_noise_is_no_spike(shape):
    spikes = []
    tracker = LossTracker(on_spike=lambda *spike: spikes.append(spike))
    for step, loss in enumerate(shape * np.random.default_rng(0).lognormal(0, 0.4, len(shape)), 1):
        tracker.add(step, loss)
    assert not spikes


@pytest.mark.parametrize(("error", "failures", "reads"), [(OSError, 2, 3), (OSError, 99, 7), (KeyError, 1, 1)])
def test_a_passing_read_error_is_retried(monkeypatch, error, failures, reads):
    class Flaky(list):
        def __getitem__(self, index):
            tried.append(index)
            if len(tried) <= failures:
                raise error("not now")
            return index

    tried = []
    monkeypatch.setattr(Rows.read.retry, "sleep", lambda _: None)
    if reads > failures:
        assert Rows(Flaky([0, 1])).read(np.array([1])).tolist() == [1]
    else:
        with pytest.raises(error):
            Rows(Flaky([0, 1])).read(np.array([1]))
    assert len(tried) == reads
