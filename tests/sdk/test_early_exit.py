"""How the hosts that train on find out that one has left `main`."""

import queue
from concurrent.futures import ThreadPoolExecutor

import pytest

import reslice
from reslice._control import events
from reslice._runtimes.multicontroller.peers.rendezvous import RendezvousClient
from reslice._runtimes.multicontroller.trainer import early_exit
from reslice.protocol import Directive


@pytest.fixture
def pair(serve, monkeypatch):
    """Both hosts have committed step 7, and the second has left. Gives the first, and what it reports."""
    for name in ("_WATCH_AFTER_SECONDS", "_CALL_TIMEOUT", "_BATCH_TIMEOUT"):
        monkeypatch.setattr(early_exit, name, 0)
    server, reported, watches = serve(), queue.SimpleQueue(), []
    for rank in range(2):
        directive = Directive(epoch=1, secret="secret", leader=server.address, rank=rank, slices=(2, 5))
        watches.append(early_exit.EarlyExitWatch(RendezvousClient(directive), directive, reported.put))
        watches[-1].note_step(7)
    with ThreadPoolExecutor(1) as thread:
        left = thread.submit(watches[1].leave, 7)
        RendezvousClient(directive).await_proposal("left")
        yield watches[0], reported, left
        watches[0].stop()
        server.rendezvous.advance(2)


def call(watch):
    with watch.calling():
        pass


@pytest.mark.parametrize(
    ("go_on", "sign"),
    [
        (lambda watch: watch.note_step(8), "went on to step 8"),
        (lambda watch: watch.note_agreement(), "is waiting for it"),
        (call, "is waiting for it in a function of run.jit"),
        (lambda watch: watch.note_batch(True), "has been in the next step"),
    ],
)
def test_a_host_that_goes_on_names_the_one_that_left(pair, go_on, sign):
    watch, reported, left = pair
    go_on(watch)
    fault = reported.get(timeout=30).fault
    assert fault.kind == "error"
    assert f"host 0 of slice 5 left main() after step 7, but host 0 of slice 2 {sign}" in fault.message
    assert not left.done(), "its final save must not begin"


def test_hosts_that_finish_at_different_steps_save_nothing(pair):
    watch, _, left = pair
    with pytest.raises(reslice.ResliceError, match="after step 7, but host 0 of slice 2 left it after step 9"):
        watch.leave(9)
    assert not left.done()


def test_work_after_the_loop_or_in_a_phase_is_no_fault(pair):
    watch, reported, left = pair
    first = early_exit.Position(host="another", step=7, agreements=0, calls=0)
    assert watch._evidence_of_training(first) is None
    watch.note_event(events.Entered(phase="user"))
    watch.note_batch(True)
    assert watch._evidence_of_training(first) is None
    watch.leave(7)
    assert left.result(30) is None
    assert reported.empty()
