"""What Reslice asks of Slurm. All of it needs only the rights of the job's owner."""

import os
import re
import subprocess
from dataclasses import dataclass, replace

from reslice_operator.control.backend import BackendError

_TIMEOUT = 20


class SlurmError(BackendError):
    pass


def _run(*command: str) -> str:
    env = os.environ | {"SLURM_TIME_FORMAT": "%s"}
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"cannot run {command[0]}: {error}") from error
    if done.returncode:
        raise SlurmError(f"`{' '.join(command)}` failed: {(done.stderr or done.stdout).strip()}")
    return done.stdout


def _fields(record: str) -> dict[str, str]:
    """The first of each name counts. The user's own text, such as a comment, comes after Slurm's fields."""
    return dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", record)))


@dataclass(frozen=True)
class SlurmJob:
    id: str
    """For a task of an array, it names that task alone."""
    state: str
    restarts: int
    nodes: tuple[str, ...]
    batch_host: str | None
    """None under `salloc`."""
    can_requeue: bool
    is_preempted: bool
    has_timed_out: bool
    started: int
    ends: int | None
    submit_line: str
    """Slurm tells it from version 25.11 on."""

    @property
    def is_running(self) -> bool:
        return self.state == "RUNNING"


def parse_job(job_id: str, shown: str) -> tuple[SlurmJob, str]:
    """Also returns the nodes, in Slurm's short form. For one task of an array, `scontrol` shows all the others too."""
    record = next(
        (each for each in re.split(r"^(?=JobId=)", shown, flags=re.M) if each.startswith(f"JobId={job_id} ")), ""
    )
    title, _, rest = record.partition("\n")
    names, fields = _fields(title.partition(" JobName=")[0]), _fields(rest)
    if "JobState" not in fields:
        raise SlurmError(f"scontrol does not show job {job_id}")
    is_batch, is_limited = fields["BatchFlag"] != "0", fields["TimeLimit"] != "UNLIMITED"
    job = SlurmJob(
        id=f"{names['ArrayJobId']}_{names['ArrayTaskId']}" if "ArrayJobId" in names else job_id,
        state=fields["JobState"],
        restarts=int(fields["Restarts"]),
        nodes=(),
        batch_host=fields.get("BatchHost") if is_batch else None,
        can_requeue=is_batch and fields["Requeue"] == "1",
        is_preempted=fields.get("PreemptTime", "").isdigit(),
        has_timed_out=fields["Reason"] == "TimeLimit",
        started=int(fields["StartTime"]) if fields["StartTime"].isdigit() else 0,
        ends=int(fields["EndTime"]) if is_limited and fields["EndTime"].isdigit() else None,
        submit_line=rest.partition("SubmitLine=")[2].partition("\n")[0],
    )
    return job, fields.get("NodeList", "").removeprefix("(null)")


def show_job(job_id: str) -> SlurmJob:
    job, nodes = parse_job(job_id, _run("scontrol", "show", "job", job_id))
    return replace(job, nodes=tuple(_run("scontrol", "show", "hostnames", nodes).split())) if nodes else job


def batch_script(job_id: str) -> str:
    return _run("scontrol", "write", "batch_script", job_id, "-")


def node_address(node: str) -> str:
    return _fields(_run("scontrol", "show", "node", node)).get("NodeAddr", node)


def is_down(node: str) -> bool:
    return "DOWN" in _fields(_run("scontrol", "show", "node", node))["State"].replace("*", "").split("+")


def requeue(job: SlurmJob) -> None:
    _run("scontrol", "requeue", job.id)
