"""`python -m reslice.maxtext`, against MaxText's own trainer in one process."""

import pytest

from tests.frameworks import runs
from tests.frameworks.tiny_maxtext import ENV, flags, plain

STEPS = 300


def start(launch, directory, records, *more, **spec):
    program = ["reslice.maxtext", *flags(directory / "output", records, f"steps={STEPS}", *more)]
    return runs.start(launch, directory / "elastic", program, ENV, devicesPerHost=1, **spec)


def test_it_keeps_the_global_batch_and_the_data_order_while_it_shrinks_and_grows(launch, tmp_path, records):
    larger = "vocab_size=2048"  # A step is split only if that saves a megabyte.
    job = start(launch, tmp_path, records, larger, "checkpoint_period=3", slices=(2, 3))
    runs.lose_a_slice_and_grow_back(job, 3)
    assert runs.finish(job).donation.startswith("split")
    runs.assert_same_losses(job, plain(tmp_path, records, larger, f"steps={STEPS}", devices=3))


def test_a_spare_takes_over_a_share_of_the_state_of_a_run_from_maxtexts_own_parameters(launch, tmp_path, records):
    pretrained = plain(tmp_path, records, "steps=50", "run_name=pretrained", devices=2)
    load = f"load_parameters_path={tmp_path}/plain/pretrained/checkpoints/49/items"
    across = "dcn_data_parallelism=1", "dcn_fsdp_parallelism=-1"
    job = start(launch, tmp_path, records, load, *across, slices=(2, 2, 1), checkpoint={})
    assert job.protected(2, spares=1).reason == "BackedUp"
    victim = next(record.index for record in job.status().slices if record.state == "Active")
    swap = job.resize(lambda: job.kill(victim))
    assert (swap.cause, swap.to, swap.restored_from) == ("SliceLost", 2, "peer")
    runs.finish(job)
    expected = plain(tmp_path, records, f"steps={STEPS}", load, devices=2)
    assert expected[1] < 0.9 * pretrained[1]
    runs.assert_same_losses(job, expected)


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("target_eval_loss=2", "cannot honour target_eval_loss"),
        ("per_device_batch_size=0.5", "a whole per_device_batch_size"),
        ("grain_use_elastic_iterator=false", "grain_use_elastic_iterator=true"),
        ("dcn_data_parallelism=1", "dcn_*_parallelism"),
    ],
)
def test_a_flag_that_it_cannot_honour_is_refused_by_name(tmp_path, records, flag, named):
    done = runs.python("-m", "reslice.maxtext", *flags(tmp_path, records, "steps=2", flag), env=ENV)
    assert done.returncode
    assert named in done.stderr.splitlines()[-1]
