"""The job that is training keeps its checkpoint directory, which must be one that lasts and that all hosts see."""

import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import pytest

import reslice
from reslice._host.errors import NonFiniteLoss
from reslice._host.settings import Settings
from reslice._trainer.checkpoints import checkpoints, lease, storage
from reslice._trainer.checkpoints.lease import Lease
from reslice._trainer.checkpoints.store import Store
from reslice._trainer.checkpoints.terms import TakenOver, Term
from reslice_operator.backends.kubernetes.manifests.trainer import TOKEN_MOUNT
from reslice_sandbox.sandbox import wait_for
from tests.support import counting
from tests.support.worlds import Epoch, saved


@pytest.mark.bucket
@pytest.mark.parametrize("created", [1, 3])
def test_an_older_or_newer_job_waits_for_the_one_that_trains_and_goes_on_from_its_end(directory, monkeypatch, created):
    monkeypatch.setattr(checkpoints, "_POLL_SECONDS", 0.05)
    second, started = Epoch(1, job="team/second"), []

    def main(run):
        state = run.restore(counting.init)
        started.append(pool.submit(counting.train, directory, 14, epoch=second, job_uid="b", job_created=created))
        wait_for(lambda: second.warnings() or started[0].done(), "the second job to wait")
        while run.step < 12:
            run.commit(state := state | {"w": state["w"] + 1})

    with ThreadPoolExecutor(1) as pool:
        Epoch(1, job="team/first").run(main, checkpoint_directory=str(directory), job_uid="a", job_created=2)
        assert started[0].result() == (12, 12)
    assert (saved(directory), second.warnings()) == ([14, 12], ["CheckpointDirectoryInUse"])
    assert "in use by job team/first" in second.warnings("CheckpointDirectoryInUse")[0]
    assert [event.timeout for event in second.emitted("entered") if event.phase == "user"] == [None]
    assert counting.train(directory, 14, epoch=Epoch(1, epoch=2, reached=14), job_uid="b", job_created=created) == (
        14,
        14,
    )


@pytest.fixture
def job(tmp_path):
    """Makes the lease of a job under an operator."""
    leases = []

    def make(uid, name=None, *, created=1, ca="ca"):
        settings = Settings(job_created=created, operator_ca=ca)
        leases.append(Lease(Store(str(tmp_path), Term(created or 1, uid, 1)), settings, name or uid))
        return leases[-1]

    yield make
    for each in leases:
        each.stop_renewing()


def rewrite_lease(directory, **changes):
    (path,) = directory.glob(".reslice/*/lease")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("leaving", "is_held", "is_told"),
    [
        ({"steps": 3}, False, False),
        ({"steps": 3, "init": lambda: counting.init() | {"count": None}}, False, False),
        ({"steps": 9, "stop_at": 2, "save": True}, False, True),
        ({"steps": 9, "stop_at": 2}, True, False),
        ({"steps": 9, "nan_at": 2}, True, False),
    ],
    ids=["finished", "failed", "stopped", "resizing", "rolling back"],
)
def test_a_job_releases_its_directory_unless_another_epoch_follows(tmp_path, job, leaving, is_held, is_told):
    leaving = dict(leaving)
    epoch = Epoch(1, job="first", stop_at=leaving.pop("stop_at", None), save=leaving.pop("save", False))
    with suppress(TypeError, NonFiniteLoss):
        counting.train(tmp_path, epoch=epoch, job_uid="a", **leaving)
    rewrite_lease(tmp_path, machine="another")
    assert bool(job("b").holder()) == is_held
    assert is_held or bool(job("b").acquire(outbid=True)) == is_told


def test_a_lease_lasts_while_it_is_renewed_and_then_lapses_with_a_notice(tmp_path, job, monkeypatch):
    monkeypatch.setattr(lease, "_RENEW_SECONDS", 0.01)
    monkeypatch.setattr(lease, "_machine", lambda: str(time.perf_counter_ns()))
    monkeypatch.setattr(lease, "time", clock := SimpleNamespace(time=time.time, monotonic=lambda: 0))
    (owner := job("a")).acquire(outbid=True)
    newcomer, (path,) = job("b"), tmp_path.glob(".reslice/*/lease")
    assert "in use by job a" in newcomer.holder()
    seen, clock.monotonic = path.read_text(), lambda: 1000
    wait_for(lambda: path.read_text() not in ("", seen), "a renewal")
    owner.stop_renewing()
    with pytest.raises(TakenOver, match="is in use by"):
        newcomer.acquire(outbid=True)
    clock.monotonic = lambda: 2000
    assert "job a (process" in newcomer.acquire(outbid=True)
    newcomer.release("ended")
    with pytest.raises(TakenOver, match=r"another job \(b\) has taken over"):
        job("a").acquire(outbid=False)


@pytest.mark.parametrize(("behind", "is_held"), [(-(10**6), True), (600, True), (3600, False)])
def test_another_machines_clock_counts_only_when_it_is_far_behind(tmp_path, job, behind, is_held):
    job("a").acquire(outbid=True)
    rewrite_lease(tmp_path, machine="another", renewed=time.time() - behind)
    assert bool(job("b").holder()) == is_held


@pytest.mark.parametrize("created", [None, 1])
def test_an_owner_that_was_killed_on_this_machine_is_waited_for_only_by_who_saw_it_train(tmp_path, job, created):
    job("a", created=created).acquire(outbid=True)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        rewrite_lease(tmp_path, process=process.pid)
        assert (waiting := job("b")).holder()
        process.kill()
        wait_for(lambda: job("c").holder() is None, "the owner to count as dead before it is reaped")
    assert job("c").holder() is None
    assert bool(waiting.holder()) == bool(created), "only under an operator may it get a new leader"


@pytest.mark.parametrize(("ca", "is_held"), [("ca", False), ("another cluster's", True)])
def test_a_job_that_is_deleted_and_applied_again_does_not_wait_for_itself(job, ca, is_held):
    job("a", "team/job").acquire(outbid=True)
    assert bool(job("b", "team/job", ca=ca).holder()) == is_held


def test_jobs_that_come_at_once_take_turns(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_POLL_SECONDS", 0.05)
    gate = threading.Barrier(3)

    def add_one(uid):
        def main(run):
            gate.wait()
            run.commit(run.restore(lambda: 0) + 1)

        Epoch(1).run(main, checkpoint_directory=str(tmp_path), job_uid=uid)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(add_one, "abc"))
    assert reslice.load(tmp_path, lambda: 0) == 3


MOUNTS = """\
1 0 0:1 / / rw - overlay overlay rw
2 1 8:1 /var/lib/kubelet/pods/1/volumes/kubernetes.io~empty-dir/scratch {0}/scratch rw - ext4 /dev/sda1 rw
3 1 0:2 / {0}/shm rw shared:1 - tmpfs shm rw
4 1 0:3 / {0}/my\\040volume rw master:1 - nfs4 server:/export rw
5 2 0:4 / {0}/scratch/bucket rw - fuse.gcsfuse bucket rw
"""


@pytest.mark.parametrize(
    ("path", "refusal"),
    [
        ("run", "container's own disk"),
        ("my volumes", "container's own disk"),
        ("scratch/run", "emptyDir"),
        ("shm/run", "in memory"),
        ("my volume/run", None),
        ("scratch/bucket/run", None),
        ("link/run", None),
    ],
)
def test_in_a_pod_a_directory_that_goes_with_it_is_refused_before_step_0(tmp_path, monkeypatch, path, refusal):
    (tmp_path / "mounts").write_text(MOUNTS.format(tmp_path))
    (tmp_path / "link").symlink_to(tmp_path / "my volume")
    monkeypatch.setattr(storage, "_MOUNTS", tmp_path / "mounts")
    in_pod = {"token_path": f"{TOKEN_MOUNT['mountPath']}/token"}
    assert storage.why_temporary(Settings(checkpoint_directory=str(tmp_path / path))) is None
    if refusal:
        with pytest.raises(reslice.ResliceError, match=f"{refusal}.* deleted with the pod"):
            counting.train(tmp_path / path, 1, **in_pod)
    else:
        assert storage.why_temporary(Settings(checkpoint_directory=str(tmp_path / path), **in_pod)) is None


@pytest.mark.parametrize("reached", [0, 3])
def test_a_host_that_does_not_see_the_leaders_directory_says_so_at_a_start_and_a_resume(tmp_path, monkeypatch, reached):
    monkeypatch.setattr(storage, "_SIGHT_DELAYS", ())
    (leaders := Store(str(tmp_path / "leader"), Term(1, "", 1))).claim()

    class Follower(Epoch):
        is_leader = False

        def agree(self, topic, value, decide):
            verdicts = {"checkpoints": None, "term": [str(leaders.root), leaders.term.name]}
            return verdicts[topic] if topic in verdicts else decide([value])

    with pytest.raises(reslice.ResliceError, match=r"is not shared: .*/leader does not appear in .*/own on"):
        counting.train(tmp_path / "own", 5, epoch=Follower(1, reached=reached))
