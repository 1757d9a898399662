"""Slices that the platform cannot join together, or may schedule only in part."""

from collections.abc import Iterator

from reslice_cli.documents import Mapping
from reslice_cli.pitfalls.template import inside
from reslice_cli.problems import Problem
from reslice_operator.api import QUEUE_LABEL
from reslice_operator.api.spec import Spec


def check(job: Mapping, spec: Spec) -> Iterator[Problem]:
    shape, written = spec.shape, job["spec"]
    if shape.kind == "tpu" and shape.hosts == 1 and spec.slices.max > 1:
        message = f"a slice of {spec.accelerator} is one host, and GKE's Multislice supports only multi-host slices"
        yield Problem(written.lines["accelerator"], "spec.accelerator", message, warning=True)
    queued = QUEUE_LABEL in inside(job, "metadata", "labels")
    own_scheduler = inside(written, "template", "spec").get("schedulerName") not in (None, "default-scheduler")
    if shape.kind == "gpu" and shape.hosts > 1 and not (queued or own_scheduler):
        message = (
            "without Kueue, a slice's pods are scheduled one by one, so slices can each hold some GPUs and none"
            f" start; give the job the label {QUEUE_LABEL}"
        )
        yield Problem(written.lines["hostsPerSlice"], "spec.hostsPerSlice", message, warning=True)
