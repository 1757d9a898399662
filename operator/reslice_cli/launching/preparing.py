"""Puts the job in its directory: as a new job, or as the continuation of the one that is there."""

import os
import shlex
import shutil
import time
import uuid
from dataclasses import replace
from pathlib import Path

from reslice_cli import CliError
from reslice_cli.job import TrainingJob
from reslice_cli.launched import Launched
from reslice_operator.api import API_VERSION, KIND
from reslice_operator.api.control import Control
from reslice_operator.api.epoch import Idle
from reslice_operator.api.health import HealthNotes
from reslice_operator.api.model import Json, format_time
from reslice_operator.api.requests import COMMAND, DIRECTORY, LAUNCH
from reslice_operator.api.resize import Resize
from reslice_operator.api.rules import EDITABLE
from reslice_operator.api.spec import REVISED, Spec
from reslice_operator.api.status import Status
from reslice_operator.api.terms import Terms
from reslice_operator.backends.local.command import Command
from reslice_operator.backends.local.directory import JobDirectory, write_json
from reslice_operator.plan.reporting import history
from reslice_operator.plan.runtimes import policy_of

_LEAP = 1000
"""A status that could not be stored may have had later epochs, and their checkpoints would fence out a lower one."""


def prepare(directory: JobDirectory, name: str, spec: Spec, *, has_manifest: bool = True) -> list[str]:
    """Returns what the user should be told. The caller holds the directory's lock."""
    was_asked_to_stop = bool(directory.stop_requests())
    directory.withdraw_stop()
    if policy_of(spec).has_sdk:  # So that Ctrl-C can save.
        spec = Spec.model_validate({"checkpoint": {"directory": str(directory.checkpoints)}} | spec.to_json())
    checkpoints, where = _checkpoints(spec), f"--dir {shlex.quote(str(directory.root))}"
    notes = [
        f"Logs are in {directory.logs}" + (f", and checkpoints in {checkpoints}." if checkpoints else "."),
        f"Ctrl-C or `reslice stop` saves and stops the job. See `reslice status {where}`.",
    ]
    metadata: Json = {
        "name": name,
        "uid": str(uuid.uuid4()),
        "generation": 1,
        "creationTimestamp": format_time(time.time()),
        "annotations": {DIRECTORY: str(directory.root)},
    }
    if directory.job_file.exists():
        earlier = Launched(directory.root).job(None)
        if earlier.name != name:
            raise CliError(f"{directory.root} holds the job {earlier.name}, not {name}; choose another --dir")
        if why := _why_not_continue(earlier, directory, spec):
            start = _where_it_starts(earlier.status) if checkpoints else "The program may resume by itself."
            notes.append(f"{why}, so this is a new job. {start}")
            _set_aside(directory, earlier.resource)
        else:
            metadata = earlier.resource["metadata"]
            metadata["generation"] = max(metadata["generation"], earlier.status.observed_generation) + 1
            _continue(directory, earlier, spec, was_stopped=was_asked_to_stop or earlier.spec.suspend)
            notes.append(f"Continuing the job, which had reached step {earlier.status.step}.")
    metadata["annotations"][COMMAND] = "launch" if has_manifest else "run"
    # The user may have edited the script before running this again. Nobody has asked for that when Slurm requeues.
    if os.environ.get("SLURM_RESTART_COUNT", "0") == "0":
        metadata["annotations"][LAUNCH] = str(metadata["generation"])
    resource = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec.to_json()}
    write_json(directory.job_file, resource)
    return notes


def _checkpoints(spec: Spec) -> str | None:
    if spec.checkpoint is None:
        return None
    return Command.of(spec).env.get("RESLICE_CHECKPOINT_DIRECTORY", spec.checkpoint.directory)


def _begins_afresh(earlier: TrainingJob, spec: Spec) -> bool:
    """What the planner has learned about the script, and about its failures, may no longer hold."""
    before, now, revision = earlier.spec.to_json(), spec.to_json(), earlier.status.control.revision
    is_changed = any(before.get(name) != now.get(name) for name in {*before, *now} - EDITABLE)
    return earlier.status.finished or is_changed or (revision is not None and revision.digest != spec.digest(*REVISED))


def _why_not_continue(earlier: TrainingJob, directory: JobDirectory, spec: Spec) -> str | None:
    """A job goes on for as long as it resumes from its own checkpoints."""
    status, checkpoints = earlier.status, _checkpoints(spec)
    ended = f"The job in this directory has {status.phase.lower()}"
    if earlier.resource["metadata"].get("annotations", {}).get(DIRECTORY) != str(directory.root):
        return "The directory has been moved or copied"  # Two copies with one UID could not share a checkpoint safely.
    if checkpoints != _checkpoints(earlier.spec):
        return "The checkpoint directory has changed"
    if not checkpoints:
        return ended if status.phase == "Succeeded" or (status.finished and not status.step) else None
    # Hosts that have lost their controller checkpoint by themselves, and the status does not hear of it.
    is_saved = any(Path(checkpoints).glob("[0-9]*/reslice.json"))
    if status.reached_step and not (is_saved or status.checkpoint or status.finished):
        return "The job in this directory was killed before its first checkpoint"
    if _begins_afresh(earlier, spec) and not (is_saved or ("://" in checkpoints and status.step)):
        return ended if status.finished else "There is no checkpoint to continue from"
    return None


def _continue(directory: JobDirectory, earlier: TrainingJob, spec: Spec, *, was_stopped: bool) -> None:
    status = earlier.status
    if status.epoch and not (status.finished or status.phase == "Suspended"):
        status = replace(status, epoch=status.epoch + _LEAP)
        if was_stopped:
            status = _as_suspended(status, Terms(str(directory.root)))
            _forget_slices(directory)
    if status.observed_spec is None:
        status = replace(status, observed_spec=history.outline(earlier.spec.model_copy(update={"suspend": False})))
    if _begins_afresh(earlier, spec):
        status = _only_history(status)
        _forget_slices(directory)
    write_json(directory.status_file, status.to_json())


def _as_suspended(status: Status, terms: Terms) -> Status:
    """A stop that was cut short has killed the controller with the hosts. The next one would find the slices lost."""
    control, resize = status.control, status.control.epoch.resize
    if control.size and resize is None:
        resize = Resize(
            time=status.updated_at or time.time(),
            epoch=status.epoch,
            step=status.step,
            from_=control.size,
            cause="Suspended",
            detail=terms.suspension,
        )
    return replace(status, phase="Suspended", slices=(), control=replace(control, epoch=Idle(resize=resize)))


def _only_history(status: Status) -> Status:
    """The hosts then start as a new job's would, from whatever the checkpoint directory holds."""
    if status.phase == "Failed":
        status = history.warn(status, "Failed", status.message, status.finished_at or time.time())
    return replace(
        status,
        phase="Suspended",
        finished_at=None,
        reached_step=0,
        slices=(),
        restarts_excused=status.restarts or None,
        timing=None,
        snapshot=None,
        checkpoint=None,
        control=Control(serial=status.control.serial, health=HealthNotes(verdicts=status.control.health.verdicts)),
    )


def _where_it_starts(earlier: Status) -> str:
    saved = f"checkpointed step {earlier.checkpoint.step}" if earlier.checkpoint else "recorded no checkpoint"
    return (
        f"The earlier one reached step {earlier.step} and {saved}."
        " This one resumes from its checkpoint directory, or starts at step 0 if that is empty."
    )


def _set_aside(directory: JobDirectory, resource: Json) -> None:
    write_json(directory.logs / f"job-{resource['metadata']['uid']}.json", resource)
    directory.job_file.unlink()
    directory.status_file.unlink(missing_ok=True)
    _forget_slices(directory)


def _forget_slices(directory: JobDirectory) -> None:
    shutil.rmtree(directory.slices)
    directory.create()
