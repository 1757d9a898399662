"""One writer at a time changes the checkpoint directory, on a disk, in a bucket, and in a mounted bucket."""

import errno
import os
from contextlib import suppress
from unittest import mock

import pytest

from reslice._trainer.checkpoints import files
from reslice._trainer.checkpoints.entry import ABANDONED
from reslice._trainer.checkpoints.manifest import Manifest
from reslice._trainer.checkpoints.pruning import prune
from reslice._trainer.checkpoints.store import Store
from reslice._trainer.checkpoints.terms import Superseded, TakenOver, Term
from reslice._trainer.state.flat import StateMetadata
from tests.support.counting import train
from tests.support.worlds import Epoch, saved


def manifest(step):
    return Manifest(step=step, leaves={}, checksums=[], extras=StateMetadata())


def claimed(directory, epoch=1, created=1, job="a"):
    store = Store(str(directory), Term(created, job, epoch))
    store.claim()
    return store


def put(store, step):
    store.commit(store.stage(step), manifest(step))


def refuse_to_rename_directories(monkeypatch, most_files=0):
    """As gcsfuse does on a flat bucket, where `most_files` is its rename-dir-limit."""
    rename = os.rename

    def limited(source, target):
        if os.path.isdir(source) and sum(len(names) for *_, names in os.walk(source)) > most_files:  # noqa: PTH112
            raise OSError(errno.EMFILE, "Too many open files")
        rename(source, target)

    monkeypatch.setattr(os, "rename", limited)


@pytest.fixture(params=[pytest.param("plain", marks=pytest.mark.bucket), "no renames"])
def place(request, directory, monkeypatch):
    if request.param == "no renames":
        refuse_to_rename_directories(monkeypatch)
    return directory


@pytest.mark.ci
def test_an_old_epoch_can_neither_commit_nor_delete(place):
    old = claimed(place)
    put(old, 10), put(old, 20)
    staged = old.stage(30)
    new = claimed(place, epoch=2)
    for attempt in (
        lambda: old.commit(staged, manifest(30)),
        lambda: prune(old, manifest(20), 1),
        lambda: old.mark(20, ABANDONED),
        lambda: old.stage(40),
        old.claim,
    ):
        with pytest.raises(Superseded):
            attempt()
    assert saved(place) == [20, 10]
    put(new, 30)
    prune(new, manifest(30), 2)
    assert saved(place) == [30, 20]


def test_what_a_lost_writer_had_half_written_is_deleted(place):
    half = claimed(place).stage(10) / "state" / "half"
    half.write_text("half")
    new = claimed(place, epoch=2)
    put(new, 20)
    prune(new, manifest(20), 2)
    assert (saved(place), half.exists()) == ([20], False)


def test_late_writes_of_a_failed_round_trip_do_not_reach_the_next(place):
    store = claimed(place)
    store.delete(failed := store.scratch())
    again = store.scratch()
    files.put(failed / "state" / "late")
    assert not files.names(again / "state")


def test_late_writes_of_a_failed_save_do_not_reach_the_next_attempt(tmp_path):
    store = claimed(tmp_path)
    store.unstage(10, failed := store.stage(10))
    again = store.stage(10)
    files.put(failed / "state" / "late")
    store.commit(again, manifest(10))
    assert (saved(tmp_path), files.names(store.path(10) / "state")) == ([10], set())


def test_late_writes_of_a_failed_save_are_not_taken_for_a_damaged_checkpoint(place):
    store = claimed(place)
    store.unstage(10, failed := store.stage(10))
    files.put(failed / "state" / "late")
    assert saved(place) == []
    put(store, 20)
    prune(store, manifest(20), 2)
    assert files.names(store.root) == {"20", ".reslice"}


@pytest.mark.parametrize("stopped_at", ["_rename", "_discard", "put", "require_term"])
def test_a_step_that_is_saved_again_has_a_whole_copy_wherever_its_writer_stops(place, stopped_at):
    def write(store, version):
        staging = store.stage(10)
        files.put(staging / "state" / "deep" / "data", version)
        return staging

    def held(store):
        (entry,) = store.entries()
        assert store.read_manifest(entry)
        return (store.path(entry) / "state" / "deep" / "data").read_text()

    for calls in range(4):
        store = claimed(place, epoch=2 * calls + 1)
        store.commit(write(store, "old"), manifest(10))
        staging = write(store, "new")
        assert held(store) == "old"
        answers, owner = [mock.DEFAULT] * calls + [KeyboardInterrupt], files if stopped_at == "put" else store
        stopping = mock.patch.object(owner, stopped_at, wraps=getattr(owner, stopped_at), side_effect=answers)
        with stopping, suppress(KeyboardInterrupt):
            store.commit(staging, manifest(10))
        with suppress(FileNotFoundError):
            store.unstage(10, staging)
        store = claimed(place, epoch=2 * calls + 2)
        assert held(store) in ("old", "new")
    store.commit(write(store, "last"), manifest(10))
    prune(store, manifest(10), 1)
    assert (held(store), files.names(store.root)) == ("last", {"10", ".reslice"})


def test_a_recreated_job_supersedes_a_higher_epoch_of_the_job_before(place):
    claimed(place, epoch=99, job="z")
    put(claimed(place, created=2), 10)
    assert saved(place) == [10]


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_of_two_jobs_that_were_created_in_one_second_just_one_may_write(place, order):
    with pytest.raises(TakenOver, match=r"another job \(b\) has taken over"):
        stores = {job: claimed(place, job=job) for job in order}
        put(stores["a"], 10)
    put(claimed(place, job="b"), 20)
    assert saved(place) == [20]


def test_a_job_that_is_upgraded_takes_over_from_its_own_writer_of_format_1(tmp_path):
    (tmp_path / ".reslice" / "000000000001-000000007").mkdir(parents=True)
    put(claimed(tmp_path, epoch=8), 10)
    assert len(list((tmp_path / ".reslice").iterdir())) == 1


def test_on_a_file_system_even_a_writer_frozen_after_its_check_changes_nothing(tmp_path, monkeypatch):
    old = claimed(tmp_path)
    put(old, 10), put(old, 20)
    staged = old.stage(30)
    claimed(tmp_path, epoch=2)
    monkeypatch.setattr(old, "require_term", lambda: None)
    for attempt in (lambda: old.commit(staged, manifest(30)), lambda: prune(old, manifest(20), 1)):
        with pytest.raises(FileNotFoundError):
            attempt()
    assert saved(tmp_path) == [20, 10]


@pytest.mark.parametrize("most_files", [0, 2])
def test_a_mounted_bucket_that_cannot_rename_saves_prunes_and_resumes(tmp_path, monkeypatch, most_files):
    refuse_to_rename_directories(monkeypatch, most_files)
    train(tmp_path, 30, epoch=(epoch := Epoch(2)), checkpoint_keep=2)
    assert (saved(tmp_path), epoch.learned("save_error")) == ([30, 20], [])
    assert train(tmp_path, 30, epoch=Epoch(2, epoch=2)) == (30, 30)
