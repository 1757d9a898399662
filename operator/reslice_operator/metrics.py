"""Prometheus metrics. They are read off each job's status, so counters survive a restart of the operator."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import get_args

from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from reslice.protocol import Activity
from reslice_operator.api.status import Phase, SliceState, Status
from reslice_operator.plan.observed import Observed

Sample = tuple[str, dict[str, str], float]

METRICS = {
    "reslice_phase": "1 for the job's phase, 0 for the others.",
    "reslice_epoch": "The number of the current membership.",
    "reslice_steps_total": "Steps committed, each counted once however often it was replayed.",
    "reslice_steps_lost_total": "Steps that had to be taken again.",
    "reslice_loss": "The latest loss.",
    "reslice_step_seconds": "The median time of the last steps.",
    "reslice_slice_wait_ratio": "The share of a step that is spent waiting for a slice.",
    "reslice_slice_slow": "1 for a slice that holds the others up.",
    "reslice_slices": "Slices by state.",
    "reslice_resizes_total": "Resizes completed.",
    "reslice_restarts_total": "Crashes and hangs of the user's code.",
    "reslice_last_resize_seconds": "How long the last resize took, by part.",
    "reslice_seconds_total": "Wall time by activity.",
    "reslice_chip_seconds_total": "Chip time held, spares included.",
    "reslice_goodput_ratio": "The productive share, by time and by chip.",
    "reslice_snapshot_age_seconds": "The age of the newest snapshot.",
    "reslice_snapshot_gigabytes": "The size of the newest snapshot.",
    "reslice_snapshot_gigabytes_per_second": "How fast the newest snapshot was taken.",
    "reslice_checkpoint_age_seconds": "The age of the newest checkpoint.",
    "reslice_checkpoint_gigabytes": "The size of the newest checkpoint.",
    "reslice_checkpoint_gigabytes_per_second": "How fast the newest checkpoint was saved.",
    "reslice_checkpoint_failing": "1 if the last attempt to save a checkpoint failed.",
}


def _samples(status: Status, now: float) -> Iterator[Sample]:
    states = Counter(record.state for record in status.slices)
    yield from (("phase", {"phase": phase}, phase == status.phase) for phase in get_args(Phase))
    yield from (("slices", {"state": state}, states[state]) for state in get_args(SliceState))
    yield from (("seconds_total", {"activity": a}, status.goodput.seconds.get(a, 0)) for a in get_args(Activity))
    yield "epoch", {}, status.epoch
    yield "steps_total", {}, status.reached_step
    yield "steps_lost_total", {}, status.steps_lost
    yield "resizes_total", {}, status.resize_count
    yield "restarts_total", {}, status.restarts
    yield "chip_seconds_total", {}, status.goodput.chip_seconds
    yield "goodput_ratio", {"by": "time"}, status.goodput.by_time
    yield "goodput_ratio", {"by": "chip"}, status.goodput.by_chip
    yield "checkpoint_failing", {}, status.control.save_error is not None
    if status.loss is not None:
        yield "loss", {}, status.loss
    if status.timing and status.phase == "Running":
        yield "step_seconds", {}, status.timing.step_seconds
        for each in status.timing.slices:
            yield "slice_wait_ratio", {"slice": str(each.index)}, each.wait_share
            yield "slice_slow", {"slice": str(each.index)}, each.slow
    if status.resizes and (seconds := status.resizes[-1].seconds):
        yield from (("last_resize_seconds", {"part": part}, value) for part, value in seconds.to_json().items())
    for kind, copy in (("snapshot", status.snapshot), ("checkpoint", status.checkpoint)):
        if copy:
            yield f"{kind}_age_seconds", {}, max(0.0, now - copy.time)
            yield f"{kind}_gigabytes", {}, copy.gigabytes
            yield f"{kind}_gigabytes_per_second", {}, copy.gigabytes_per_second


class JobCollector(Collector):
    def __init__(self, jobs: Callable[[], Iterable[tuple[Observed, Status]]]) -> None:
        self._jobs = jobs

    def collect(self) -> Iterable[Metric]:
        families = {
            name: Metric(name.removesuffix("_total"), text, "counter" if name.endswith("_total") else "gauge")
            for name, text in METRICS.items()
        }
        now = time.time()
        for job, status in self._jobs():
            # Prometheus uses `job` and `namespace` for the scrape target, which is the operator.
            identity = {"etj_namespace": job.namespace, "etj": job.name}
            for suffix, labels, value in _samples(status, now):
                families[f"reslice_{suffix}"].add_sample(f"reslice_{suffix}", identity | labels, float(value))
        return families.values()
