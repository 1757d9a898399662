"""What Reslice asks of Slurm. All of it needs only the rights of the job's owner."""

import itertools
import os
import re
import subprocess
from dataclasses import dataclass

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
    batch_host: str | None = None
    """None under `salloc`."""
    can_requeue: bool = False
    is_preempted: bool = False
    has_timed_out: bool = False
    started: int = 0
    ends: int | None = None
    submit_line: str = ""
    """Slurm tells it from version 25.11 on."""
    gpu_shares: frozenset[int] = frozenset()
    """How many GPUs its nodes have, if it has asked for them other than by the node."""
    is_shown: bool = True
    """False if Slurm could not be asked, so that all this comes from the environment."""

    @property
    def is_running(self) -> bool:
        return self.state == "RUNNING"


def parse_job(job_id: str, shown: str) -> SlurmJob:
    """For one task of an array, `scontrol` shows all the others too."""
    record = next(
        (each for each in re.split(r"^(?=JobId=)", shown, flags=re.M) if each.startswith(f"JobId={job_id} ")), ""
    )
    title, _, rest = record.partition("\n")
    names, fields = _fields(title.partition(" JobName=")[0]), _fields(rest)
    if "JobState" not in fields:
        raise SlurmError(f"scontrol does not show job {job_id}")
    is_batch, is_limited = fields["BatchFlag"] != "0", fields["TimeLimit"] != "UNLIMITED"
    asks_otherwise = any("gpu" in fields.get(f"TresPer{each}", "") for each in ("Job", "Task", "Socket"))
    shares = re.findall(r"^ +Nodes=.* GRES=(.*)", rest, flags=re.M) if asks_otherwise else []
    return SlurmJob(
        id=f"{names['ArrayJobId']}_{names['ArrayTaskId']}" if "ArrayJobId" in names else job_id,
        state=fields["JobState"],
        restarts=int(fields["Restarts"]),
        nodes=hostnames(fields.get("NodeList", "").removeprefix("(null)")),
        batch_host=fields.get("BatchHost") if is_batch else None,
        can_requeue=is_batch and fields["Requeue"] == "1",
        is_preempted=fields.get("PreemptTime", "").isdigit(),
        has_timed_out=fields["Reason"] == "TimeLimit",
        started=int(fields["StartTime"]) if fields["StartTime"].isdigit() else 0,
        ends=int(fields["EndTime"]) if is_limited and fields["EndTime"].isdigit() else None,
        submit_line=rest.partition("SubmitLine=")[2].partition("\n")[0],
        gpu_shares=frozenset(sum(map(int, re.findall(r"\bgpu:(?:[^:,]+:)?(\d+)\(", each))) for each in shares),
    )


def hostnames(short: str) -> tuple[str, ...]:
    """Expands a list such as `a[08-11,15],b`, as `scontrol show hostnames` does where there is an scontrol."""

    def numbers(ranges: str) -> list[str]:
        bounds = (each.split("-") for each in ranges.split(","))
        return [str(n).zfill(len(each[0])) for each in bounds for n in range(int(each[0]), int(each[-1]) + 1)]

    names: list[str] = []
    for group in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", short):
        parts = (numbers(part) if index % 2 else [part] for index, part in enumerate(re.split(r"[\[\]]", group)))
        names += map("".join, itertools.product(*parts))
    return tuple(names)


def show_job(job_id: str) -> SlurmJob:
    return parse_job(job_id, _run("scontrol", "--details", "show", "job", job_id))


def isolates_steps() -> bool:
    """On Slingshot each step has a virtual network of its own, which no other step can reach."""
    return bool(re.search(r"^SwitchType *= .*slingshot", _run("scontrol", "show", "config"), flags=re.M))


def cluster_name() -> str:
    return str(re.findall(r"^ClusterName *= *(\S+)", _run("scontrol", "show", "config"), flags=re.M)[0])


def known_nodes() -> set[str]:
    return set(re.findall(r"^NodeName=(\S+)", _run("scontrol", "--all", "--oneliner", "show", "nodes"), flags=re.M))


def batch_script(job_id: str) -> str:
    return _run("scontrol", "write", "batch_script", job_id, "-")


def node_address(node: str) -> str:
    return _fields(_run("scontrol", "show", "node", node)).get("NodeAddr", node)


def is_down(node: str) -> bool:
    return "DOWN" in _fields(_run("scontrol", "show", "node", node))["State"].replace("*", "").split("+")


def requeue(job: SlurmJob) -> None:
    _run("scontrol", "requeue", job.id)
