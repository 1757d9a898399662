"""`python -m reslice.selftest`, on CPU devices."""

import io
import json
import os
import subprocess
import sys

import pytest

from reslice._host.errors import ResliceError
from reslice._host.peers.slots import SnapshotSlot
from reslice.selftest._results import REMEDIES
from reslice.selftest._trainers import Trainer


def selftest(*arguments, **env):
    command = [sys.executable, "-m", "reslice.selftest", "--json", "--megabytes=1", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"} | env, capture_output=True, text=True)
    return done.returncode, {each["check"]: each for each in json.loads(done.stdout)["checks"]}


def test_every_check_passes_and_is_timed_and_a_runs_checkpoints_are_left_alone(tmp_path):
    (tmp_path / "1000").mkdir()
    code, checks = selftest(RESLICE_CHECKPOINT_DIRECTORY=str(tmp_path), RESLICE_RUNTIME="MultiController")
    assert (code, {name: each["verdict"] for name, each in checks.items()}) == (0, dict.fromkeys(REMEDIES, "pass"))
    assert all(each["seconds"] is not None for each in checks.values())
    assert [path.name for path in tmp_path.iterdir()] == ["1000"]


def test_missing_devices_and_a_bad_directory_fail_with_remedies(tmp_path):
    (tmp_path / "file").touch()
    code, checks = selftest("--expect=gpu", "--checkpoint-directory", tmp_path / "file")
    failed = {name: each["remedy"] for name, each in checks.items() if each["verdict"] != "skip"}
    assert (code, failed) == (1, {name: REMEDIES[name] for name in ("devices", "checkpoint")})


def test_a_directory_of_an_unknown_scheme_is_named_with_those_that_work():
    with pytest.raises(ResliceError, match=r"foo://bar/x\. Give a path, or a gs:// or s3:// URL"):
        Trainer.checkpoint(None, "foo://bar/x")


def test_a_trainer_that_hangs_fails_its_check():
    code, checks = selftest("--timeout=0.01")
    assert (code, checks["devices"]["detail"]) == (1, "no result within 0.01 s")


@pytest.mark.parametrize("check", ["restore", "determinism"])
def test_one_changed_bit_in_the_snapshot_is_noticed(tmp_path, check):
    results, slot = io.StringIO(), SnapshotSlot()
    trainer = Trainer(results, slot, (tmp_path / "executable", tmp_path / "findings"), 1)
    trainer.devices("cpu")
    trainer.snapshot()
    slot.view(8)[2] ^= 1
    trainer.check("restore", trainer.restore)
    assert not trainer.check(check, getattr(trainer, check))
    assert REMEDIES[check] in results.getvalue()
