"""Turns a job for a cluster into one that a few CPU processes can run, away from its checkpoint directory."""

import ast
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from reslice._host.settings import CheckPlan
from reslice_operator.api.model import Json
from reslice_operator.api.spec import Spec
from reslice_operator.api.wording import counted
from reslice_operator.backends.local.command import Command
from reslice_operator.plan.runtimes import policy_of

_MOST_SLICES = 3
"""Few batches divide by three, so that size also tries the padding."""
_MOST_DEVICES = 64
_NEVER_SECONDS = 3600
_MESH_ERROR = re.compile(r"mesh=(\{[^}]*\}) does not fit")


def sizes_to_try(spec: Spec, devices: int) -> range:
    """The planner takes the largest of these that the batch and the state fit."""
    sizes, most = spec.slices.allowed, _MOST_SLICES if devices <= 8 else 2
    return range(1, 1 + max((size for size in sizes if size <= most), default=most if len(sizes) > 1 else 2))


def fewest_devices(spec: Spec) -> int:
    """What divides over the devices of a real slice also divides over any divisor of their number."""
    return math.gcd(spec.shape.chips, 2)


def more_devices(spec: Spec, tried: int, error: str) -> int | None:
    """The devices of a slice with which to try a script again that has failed before its first step."""
    needed = min(spec.shape.chips, _MOST_DEVICES)
    if mesh := _MESH_ERROR.search(error):
        needed = abs(math.prod(ast.literal_eval(mesh[1]).values()))
    return needed if tried < needed <= _MOST_DEVICES and spec.shape.chips % needed == 0 else None


def _checkpoint_directories(spec: Spec) -> set[str]:
    named = [Command.of(spec).env.get("RESLICE_CHECKPOINT_DIRECTORY"), spec.checkpoint and spec.checkpoint.directory]
    return {name.rstrip("/") for name in named if name} - {""}


def _template(spec: Spec, plan: CheckPlan, checkpoints: Path) -> Json:
    """A script may be given the checkpoint directory too, to write its logs or its export there."""

    def moved(text: str) -> str:
        for name in _checkpoint_directories(spec):
            text = re.sub(rf"(?<![\w./-]){re.escape(name)}(?![\w.-])", lambda _: str(checkpoints), text)
        return text.replace("$", "$$")  # It has been expanded once already.

    command = Command.of(spec)
    env = {name: moved(value) for name, value in command.env.items()} | {"RESLICE_CHECK_PLAN": plan.model_dump_json()}
    trainer = {
        "name": "trainer",
        "image": "unused",
        "command": [moved(word) for word in command.arguments],
        "env": [{"name": name, "value": value} for name, value in env.items() if name != "JAX_COMPILATION_CACHE_DIR"],
        "workingDir": str(command.directory or Path.cwd()),
    }
    return {"spec": {"containers": [trainer]}}


def scaled_down(spec: Spec, plan: CheckPlan, sizes: Sequence[int], devices: int) -> Spec:
    """The job never grows back. Its timeouts are the defaults, because its own were chosen for faster chips."""
    checkpoints = plan.directory / "checkpoints"
    hosts = 2 if spec.slices.max == 1 and spec.shape.hosts > 1 and devices % 2 == 0 else 1
    cadence = spec.checkpoint.model_dump(include={"every_steps", "keep"}, by_alias=True) if spec.checkpoint else {}
    return Spec.model_validate(
        {
            "runtime": "MultiController",
            "accelerator": "cpu",
            "hostsPerSlice": hosts,
            "devicesPerHost": devices // hosts,
            "slices": {
                "min": min(sizes),
                "max": max(sizes),
                "sizes": sorted({*sizes}),
                "settleSeconds": _NEVER_SECONDS,
            },
            "snapshot": spec.snapshot.to_json(),
            "checkpoint": {**cadence, "directory": str(checkpoints)},
            "health": {"slowSlices": "Ignore"},
            "maxRestarts": 1,
            "template": _template(spec, plan, checkpoints),
        }
    )


def differences(spec: Spec, devices: int) -> Iterator[str]:
    """What the user should know of how the check differs from the job."""
    slices, most, has_head = spec.slices, sizes_to_try(spec, devices)[-1], policy_of(spec).has_controller
    if (spec.shape.kind, spec.shape.chips, slices.max, has_head) != ("cpu", devices, most, False):
        yield (
            f"Scaled down from {counted(slices.max, 'slice')} of {spec.accelerator}{' on Pathways' * has_head}"
            f" to {counted(most, 'slice')} of {counted(devices, 'CPU device')}"
            f"{' on MultiController' * has_head}."
        )
    if _checkpoint_directories(spec):
        ignored = ", and resumeFrom is ignored" * bool(spec.checkpoint and spec.checkpoint.resume_from)
        yield f"A temporary directory stands in for the job's checkpoint directory{ignored}."
