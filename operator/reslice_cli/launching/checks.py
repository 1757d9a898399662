"""Refuses a manifest that cannot run here, and names what will differ from a cluster."""

import os
import re
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from pydantic import ValidationError

from reslice_cli import CliError, FieldError
from reslice_cli.documents import Mapping
from reslice_cli.pitfalls import fields
from reslice_cli.pitfalls.template import Template, inside
from reslice_operator.api.model import first_problem
from reslice_operator.api.spec import Spec
from reslice_operator.api.terms import Terms
from reslice_operator.api.wording import counted
from reslice_operator.backends.local.command import Command, ignored_fields
from reslice_operator.backends.local.devices import usable_gpus
from reslice_operator.plan.runtimes import policy_of

_MAX_PATH = 1000
_RELATIVE = re.compile(r"(~/|[^/~$:\0])[^$:\0]*")
"""Not a mistyped URL or a variable, which would silently become a local directory."""
_BYTES_PER_HOST = 400e6
"""An agent, a trainer and a standby that have imported JAX, before they hold any state."""


def require_launchable(spec: Spec) -> None:
    if sys.platform != "linux":
        raise CliError("this command needs Linux")
    if policy_of(spec).has_controller:
        problem = "Pathways runs only on Google Cloud; set spec.runtime to MultiController, with the same script"
        raise FieldError(problem, "runtime")
    if spec.suspend:
        raise FieldError("spec.suspend is set, so nothing would run", "suspend")
    _require_command(spec)


def usable_path(directory: Path, name: str = "--dir") -> Path:
    """The path goes into the job's spec, and from there to TensorStore."""
    path = os.path.realpath(directory)
    if len(path) > _MAX_PATH or path != path.encode(errors="replace").decode():
        raise CliError(f"{name} must have a path in UTF-8, of at most {_MAX_PATH} characters, and it is {path}")
    return Path(path)


def place_checkpoints(document: Mapping, default: Path) -> None:
    """Here the directory may be left out, or be relative to the working directory, as the command's paths are."""
    checkpoint = inside(document, "spec", "checkpoint")
    if checkpoint.get("directory") is None:
        checkpoint["directory"], checkpoint.lines["directory"] = str(default), checkpoint.line
    for place in (checkpoint, inside(checkpoint, "resumeFrom")):
        if isinstance(path := place.get("directory"), str) and _RELATIVE.fullmatch(path):
            place["directory"] = str(usable_path(Path(path).expanduser(), "a checkpoint directory"))


def fit_to_machine(spec: Spec, terms: Terms) -> Iterator[str]:
    hosts = spec.slices.total * spec.shape.hosts
    most = int(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / _BYTES_PER_HOST)
    if hosts > most:
        remedy = "spec.slices, or set spec.accelerator to cpu, with hostsPerSlice and devicesPerHost"
        problem = f"the job has {hosts} hosts, and this machine has memory for at most {most}"
        raise FieldError(f"{problem}; lower {remedy if terms.has_manifest else '--nnodes or --spares'}", "slices")
    if spec.shape.kind != "cpu" and not usable_gpus(spec):
        needed = counted(spec.slices.min * spec.shape.chips, "GPU")
        why = f"fewer than {needed} are visible" if spec.shape.kind == "gpu" else "TPUs cannot be shared among hosts"
        if policy_of(spec).has_sdk:
            yield f"CPU devices stand in for {spec.accelerator}, {spec.shape.chips_per_host} on each host: {why}."
        else:
            yield f"The hosts get no devices of their own: {why}."


def _require_command(spec: Spec) -> None:
    pod = ("template", "spec")
    trainer = (*pod, "containers", spec.trainer_position)
    try:
        command = Command.of(spec)
    except ValidationError as error:
        path = error.errors()[0]["loc"]
        place = pod if path[0] == "terminationGracePeriodSeconds" else trainer
        raise FieldError(first_problem(error), *place, *path) from None
    except ValueError as error:
        raise FieldError(str(error), *trainer) from None
    if not command.arguments:
        problem = "the trainer has no `command`, and no image is used here; give it one, such as [python, train.py]"
        raise FieldError(problem, *trainer)
    if command.program is None:
        problem = f"the command starts with {command.arguments[0]!r}, which is not a program here"
        raise FieldError(problem, *trainer, "command")
    is_our_python = command.host_arguments != command.arguments and "PYTHONPATH" not in command.env
    if policy_of(spec).has_sdk and is_our_python and not find_spec("jax"):
        raise ModuleNotFoundError(name="jax")  # Otherwise each host would end with a traceback that names no extra.


def differences(document: Mapping, spec: Spec) -> Iterator[str]:
    template = Template(document["spec"], spec)
    for line, message in (*fields.errors(template), *fields.warnings(template)):
        yield f"Line {line} would go wrong on a cluster: {message}"
    if ignored := list(ignored_fields(document["metadata"], spec)):
        yield f"Ignored, because they have no meaning without Kubernetes: {', '.join(ignored)}."
    if replaced := [name for name in os.environ if name.startswith(("RESLICE_CHECKPOINT_", "RESLICE_SNAPSHOT_"))]:
        yield f"Ignored, because the manifest decides this: {', '.join(replaced)} in your environment."
