"""A MaxText that is small enough for a CPU."""

import json

from tests.frameworks import runs

ENV = {"DECOUPLE_GCLOUD": "TRUE"}
_TINY = (
    "hardware=cpu enable_goodput_recording=false monitor_goodput=false attention=dot_product enable_tensorboard=false"
    " base_emb_dim=48 base_mlp_dim=96 base_num_query_heads=2 base_num_kv_heads=2 head_dim=12 base_num_decoder_layers=1"
    " vocab_size=96 max_target_length=16 dtype=float32 learning_rate=3e-3"
    " grain_worker_count=0 tokenize_train_data=false num_epoch=10000"
)
_DATA = (
    "dataset_type=grain grain_file_type=arrayrecord grain_use_elastic_iterator=true packing=false use_truncation=true"
)


def tiny(directory, records):
    return [*_TINY.split(), f"base_output_directory={directory}", f"grain_train_files={records}"]


def flags(directory, records, *more):
    return [*tiny(directory, records), *_DATA.split(), "run_name=tiny", "per_device_batch_size=2", *more]


def plain(directory, records, *more, devices):
    """Runs MaxText's own trainer in one process. Returns each loss by the steps taken, as Reslice counts them."""
    metrics = directory / "metrics.jsonl"
    metrics.unlink(missing_ok=True)
    given = flags(directory / "plain", records, "skip_jax_distributed_system=true", f"metrics_file={metrics}", *more)
    done = runs.python(
        "-m", "maxtext.trainers.pre_train.train", *given, env=ENV | {"JAX_NUM_CPU_DEVICES": str(devices)}
    )
    assert done.returncode == 0, done.stderr[-3000:]
    lines = map(json.loads, metrics.read_text().splitlines())
    return {int(line["step"]) + 1: line["learning/loss"] for line in lines if "learning/loss" in line}
