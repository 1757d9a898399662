"""MultiController's loop goes on while its snapshot is searched and copied."""

import threading

import jax
import jax.numpy as jnp
import pytest

from reslice._host.peers.slots import SnapshotSlot, headers_of
from reslice._jax.multicontroller import reading
from reslice._jax.multicontroller.shards import Shards
from tests.support.slots import alone
from tests.support.worlds import Epoch


@pytest.fixture
def host(serve):
    slots = [SnapshotSlot(), SnapshotSlot()]
    server = serve(*slots)

    def epoch(number, *, on_cpu=True, **directive):
        server.rendezvous.advance(number)
        return Epoch(1, snapshots=alone(server, slots, on_cpu=on_cpu, epoch=number), **directive)

    epoch.headers = lambda: sorted(headers_of(slots), key=lambda header: header.step)
    return epoch


def restored(epoch):
    return epoch.run(lambda run: run.restore(lambda: jnp.zeros(1000))[0].item())


@pytest.mark.parametrize("on_cpu", [True, False])
def test_later_steps_run_during_the_copy_and_do_not_change_it(host, monkeypatch, on_cpu):
    go, write, epoch = threading.Event(), Shards.write, host(1, on_cpu=on_cpu)

    def main(run):
        state = run.restore(lambda: jnp.zeros(1000))
        monkeypatch.setattr(Shards, "write", lambda *arguments: go.wait(60) and write(*arguments))
        step = jax.jit(lambda state: state + 1)
        for _ in range(15):
            run.commit(state := jax.block_until_ready(step(state)))
        assert [header.step for header in host.headers()] == [0]
        go.set()
        epoch.snapshots.wait()
        raise InterruptedError

    with pytest.raises(InterruptedError):
        epoch.run(main)
    assert restored(host(2, reached=15)) == 10


@pytest.mark.parametrize("on_cpu", [True, False])
def test_a_state_that_is_donated_has_left_the_devices_before_the_next_step(host, monkeypatch, on_cpu):
    monkeypatch.setattr(reading, "WINDOW", 1)
    epoch = host(1, on_cpu=on_cpu)

    def main(run):
        state = run.restore(lambda: [jnp.zeros(1000)] * 3)
        step = jax.jit(lambda state: [leaf + 1 for leaf in state], donate_argnums=0)
        for _ in range(15):
            run.commit(state := step(state))
        epoch.snapshots.wait()
        raise InterruptedError

    with pytest.raises(InterruptedError):
        epoch.run(main)
    assert host(2, reached=15).run(lambda run: run.restore(lambda: [jnp.zeros(1000)] * 3)[2][0].item()) == 10


def test_a_script_that_begins_to_donate_during_a_copy_never_gets_a_wrong_snapshot(host):
    epoch = host(1)

    def main(run):
        state = run.restore(lambda: jnp.zeros(1000))
        keeping, donating = jax.jit(lambda state: state + 1), jax.jit(lambda state: state + 1, donate_argnums=0)
        for _ in range(15):
            run.commit(state := (keeping if run.step < 10 else donating)(state))
        epoch.snapshots.wait()
        raise InterruptedError

    with pytest.raises(InterruptedError):
        epoch.run(main)
    assert restored(host(2, reached=15)) == 10


def test_a_leaf_that_has_just_turned_nan_makes_its_snapshot_suspect_and_is_named(host):
    epoch, seen = host(1), []

    def main(run):
        state = run.restore(lambda: {"w": jnp.zeros(4), "mask": jnp.full(4, -jnp.inf)})
        for _ in range(30):
            run.commit(state := state | {"w": state["w"] + (jnp.nan if run.step == 15 else 1)})
            if run.step % 10 == 0:
                epoch.snapshots.wait()
                seen.append(([(h.step, h.is_suspect) for h in host.headers()], len(epoch.warnings("NonFiniteState"))))

    epoch.run(main)
    assert seen == [([(0, False), (10, False)], 0), ([(10, False), (20, True)], 1), ([(10, False), (30, True)], 1)]
