"""From the name of an accelerator to the hosts, selectors and resources of one slice."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations_with_replacement
from typing import Literal

from reslice_operator.api import POOL_LABEL

_GKE = "cloud.google.com/"
_RESOURCES = {"tpu": "google.com/tpu", "gpu": "nvidia.com/gpu", "cpu": None}


@dataclass(frozen=True)
class Shape:
    """What one slice is made of."""

    kind: Literal["tpu", "gpu", "cpu"]
    hosts: int = 1
    chips_per_host: int = 1
    selectors: Mapping[str, str] = field(default_factory=dict)
    pathways_type: str = "cpu"
    topology: str = "1x1"
    arm: bool = False

    @property
    def chips(self) -> int:
        return self.hosts * self.chips_per_host

    @property
    def resource(self) -> str | None:
        return _RESOURCES[self.kind]

    @property
    def taints(self) -> dict[str, str]:
        """The NoSchedule taints that GKE puts on such nodes."""
        taints = {self.resource: "present"} if self.resource else {}
        return taints | ({"kubernetes.io/arch": "arm64"} if self.arm else {})

    @property
    def exclusive_topology(self) -> str | None:
        """A multi-host TPU slice or NVLink domain is one node pool; a single-host pool holds many slices."""
        return POOL_LABEL if self.hosts > 1 and (self.kind == "tpu" or self.arm) else None


def _tpu(label: str, pathways_type: str, sides: tuple[int, ...]) -> Shape:
    chips, topology = math.prod(sides), "x".join(map(str, sides))
    selectors = {f"{_GKE}gke-tpu-accelerator": label, f"{_GKE}gke-tpu-topology": topology}
    return Shape("tpu", max(1, chips // 4), min(4, chips), selectors, pathways_type, topology)


def _flat_tpus() -> Iterator[tuple[str, Shape]]:
    for family, label, pathways_type in [
        ("v5e", "tpu-v5-lite-podslice", "tpuv5e"),
        ("v5litepod", "tpu-v5-lite-podslice", "tpuv5e"),
        ("v6e", "tpu-v6e-slice", "tpuv6e"),
    ]:
        for sides in [(1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16)]:
            shape = _tpu(label, pathways_type, sides)
            yield f"{family}-{shape.chips}", shape
            yield f"{family}-{shape.topology}", shape


def _cubic_tpus() -> Iterator[tuple[str, Shape]]:
    """These are named by cores, two to a chip. A count that fits several shapes gets the most compact."""
    small = [(2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4)]
    large = sorted(combinations_with_replacement(range(4, 33, 4), 3), key=sum, reverse=True)
    for family, label, pathways_type, most_chips in [
        ("v4", "tpu-v4-podslice", "tpuv4", 3072),
        ("v5p", "tpu-v5p-slice", "tpuv5", 8960),
        ("tpu7x", "tpu7x", "tpu7x", 9216),
    ]:
        for sides in [*small, *large]:
            shape = _tpu(label, pathways_type, sides)
            if shape.chips <= most_chips:
                yield f"{family}-{2 * shape.chips}", shape
                yield f"{family}-{shape.topology}", shape


def _gpus() -> Iterator[tuple[str, Shape]]:
    for machine, model, count in [
        ("a3-highgpu-8g", "h100-80gb", 8),
        ("a3-megagpu-8g", "h100-mega-80gb", 8),
        ("a3-ultragpu-8g", "h200-141gb", 8),
        ("a4-highgpu-8g", "b200", 8),
        ("a4x-highgpu-4g", "gb200", 4),
    ]:
        shape = Shape("gpu", 1, count, {f"{_GKE}gke-accelerator": f"nvidia-{model}"}, arm=model == "gb200")
        yield machine, shape
        yield f"{model}-{count}", shape


SHAPES: Mapping[str, Shape] = dict(
    [*_flat_tpus(), *_cubic_tpus(), *_gpus(), ("gpu", Shape("gpu")), ("cpu", Shape("cpu"))]
)
EIGHT_CHIP_TPUS = tuple(name for name, shape in SHAPES.items() if shape.topology == "2x4")
"""The one ambiguous TPU shape: two hosts of four chips, or one host of eight."""


def shape_of(accelerator: str, hosts: int | None = None, devices_per_host: int | None = None) -> Shape:
    shape = SHAPES[accelerator]
    if shape.kind != "tpu":
        return replace(shape, hosts=hosts or 1, chips_per_host=devices_per_host or shape.chips_per_host)
    if accelerator in EIGHT_CHIP_TPUS and hosts == 1:
        return replace(shape, hosts=1, chips_per_host=8, pathways_type=f"{shape.pathways_type}1t")
    return shape
