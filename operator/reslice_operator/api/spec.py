"""What the user asks for. Rules that span fields are in `rules.py`."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from reslice.protocol import MAX_REDUNDANCY, MAX_SLICES, Deadlines
from reslice_operator.api.accelerators import Shape, shape_of
from reslice_operator.api.model import Json, Model

MAX_HOSTS = 4096
REVISED = ("template", "snapshot", "checkpoint", "pathways")
"""The fields that a host is created with, so that an edit of one replaces every host."""

SliceCount = Annotated[int, Field(ge=1, le=MAX_SLICES)]
Positive = Annotated[int, Field(ge=1, le=2**31 - 1)]
Natural = Annotated[int, Field(ge=0, le=2**31 - 1)]
Name = Annotated[str, Field(min_length=1, max_length=1024)]
Argument = Annotated[str, Field(max_length=4096)]
Directory = Annotated[str, Field(pattern=r"^(/|(gs|s3)://[^/])", max_length=1024)]
_DEFAULT = Deadlines()


def _without_default(schema: Json) -> None:
    del schema["default"]


class Slices(Model):
    min: SliceCount
    """The fewest slices to train on. With fewer, the job waits."""
    max: SliceCount
    """The most slices to train on. `kubectl scale` sets this."""
    spares: int = Field(default=0, ge=0, le=MAX_SLICES)
    """Slices beyond `max` that are kept started and idle, to take over at once."""
    sizes: list[SliceCount] | None = Field(default=None, min_length=1, max_length=64)
    """If given, the job trains only on these numbers of slices, within `min` and `max`."""
    settle_seconds: int = Field(default=10, ge=0, le=3600)
    """How long a new slice must stay healthy before a running job grows onto it."""

    @property
    def total(self) -> int:
        return self.max + self.spares

    @property
    def allowed(self) -> tuple[int, ...]:
        return tuple(size for size in range(self.min, self.max + 1) if self.sizes is None or size in self.sizes)


class Snapshot(Model):
    every_steps: Positive | None = None
    """Steps between snapshots, which a crash with no rescue may lose. By default, as few as 1% of the time allows."""
    copies: int = Field(default=2, ge=1, le=2)
    """1 halves host memory, but frees the old snapshot first: a loss just then can rewind to the checkpoint."""
    redundancy: int = Field(default=1, ge=0, le=MAX_REDUNDANCY)
    """How many slices may be lost at once without losing a snapshot. With 0, sharded state uses only checkpoints."""
    rescue: Literal["Auto", "Always", "Never"] = "Auto"
    """Whether a crash saves the survivors' live state, which takes another copy on the devices. `Auto`: if it fits."""


class ResumeFrom(Model):
    directory: Directory | None = None
    """The checkpoint directory to read, by default the job's own. Another one is never changed."""
    step: Natural | None = None
    """The checkpoint's step, by default the newest."""
    partial: bool = False
    """Take the leaves whose path, shape and dtype match. The others come from `init`, and an Event lists them."""


class Checkpoint(Model):
    directory: Directory
    """A `gs://` or `s3://` URL, or an absolute path that all of the job's pods share."""
    every_steps: Positive = 1000
    """Steps between checkpoints. One is also taken at the end, and before the job stops or waits."""
    every_seconds: Positive = 1800
    """The longest time between checkpoints, however few steps were taken in it."""
    keep: Positive = 3
    """How many checkpoints to keep."""
    keep_every_steps: Positive | None = None
    """A checkpoint is taken at every multiple of this step, and is never pruned."""
    resume_from: ResumeFrom | None = None
    """Start from this checkpoint, once. The job's own later checkpoints are set aside when it next saves one."""


class Timeouts(Model):
    heartbeat_seconds: Positive = int(_DEFAULT.heartbeat)
    """A host that is silent for this long, while others are heard, loses its slice."""
    start_seconds: Positive = int(_DEFAULT.start)
    """The longest that a scheduled slice may take to start, or an epoch to join and restore."""
    compile_seconds: Positive = int(_DEFAULT.compile)
    """The longest that a compilation, or the first step of an epoch, may take."""
    step_seconds: Positive = int(_DEFAULT.step)
    """The longest that a step may take."""
    save_seconds: Positive = int(_DEFAULT.save)
    """The longest that a snapshot or a checkpoint may hold up the loop."""

    @property
    def deadlines(self) -> Deadlines:
        return Deadlines(**{name.removesuffix("_seconds"): value for name, value in self})


class Health(Model):
    slow_slices: Literal["Evict", "Report", "Ignore"] = "Report"
    """What to do about a slice that holds the others up. `Evict` drains it if a spare or a smaller job is faster."""
    corruption: Literal["Evict", "Report", "Ignore"] = "Evict"
    """What to do when replicas differ at a snapshot. `Report` rolls back, and `Evict` also replaces the odd slice."""
    check: list[Argument] | None = Field(default=None, min_length=1, max_length=64)
    """A command that a host must pass before it trains, run with no shell. `RESLICE_HOST` is the host's name."""


class PassedThrough(Model):
    """A Kubernetes type of which only the fields that the operator needs are named."""

    model_config = ConfigDict(extra="allow")


class Variable(PassedThrough):
    name: Name
    """The variable's name. It takes a `value` or a `valueFrom`, as in any container."""


class Server(Model):
    args: list[Argument] = Field(default=[], max_length=256)
    """More flags, which follow Reslice's own."""
    env: list[Variable] = Field(default=[], max_length=256)
    """More environment variables. One with the name of Reslice's own replaces it."""
    resources: dict[str, Any] | None = None
    """The container's `requests` and `limits`, in place of the default. Workers get their accelerators besides."""


class Pathways(Model):
    # Stored jobs have `latest`, which the API server used to fill in. It stays the default here to keep their digests.
    version: str = Field(default="latest", pattern=r"^\w[\w.-]*$", max_length=128, json_schema_extra=_without_default)
    """Required on TPUs: the images' tag, such as `20261111-jax_0.11.1`. It must name the JAX version of your image."""
    repository: Name = "us-docker.pkg.dev/cloud-tpu-v2-images/cloud-pathways"
    """Where the `server` and `proxy_server` images are. Some tags are under `pathways`, not `cloud-pathways`."""
    scratch_directory: str | None = Field(default=None, pattern=r"^gs://[^/]", max_length=1024)
    """Holds a scratch prefix for each job. By default, `pathways-scratch` in a `gs://` checkpoint directory."""
    elastic_flag: Literal["num_elastic_instances", "num_elastic_slices"] = "num_elastic_instances"
    """The proxy's flag for elasticity. Older images, as launched by pathwaysutils up to 0.1.13, take the second."""
    worker_node_selector: dict[str, str] = {}
    """More node labels for the workers, such as a reservation or a placement policy."""
    resource_manager: Server | None = None
    """The resource manager, in the head's pod. By default it has 8 cores and 32 GB."""
    proxy: Server | None = None
    """The proxy, in the head's pod. By default it has 16 cores and 100 GB."""
    worker: Server | None = None
    """The server on each of the accelerators' hosts."""


class Program(Model):
    processes_per_host: int = Field(default=1, ge=1, le=256)
    """How many copies of the command a host starts, as torchrun's `--nproc-per-node` does."""
    step_pattern: Name | None = None
    """A Python regular expression with the groups `step` and, optionally, `loss`. Common trainers need none."""
    save_signal: Literal["SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"] = "SIGTERM"
    """Sent before a planned stop, so that the program saves and exits."""


class Container(PassedThrough):
    name: str = Field(pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$", max_length=63)
    """The container's name."""
    image: Name
    """The container's image."""

    @property
    def resources(self) -> Json:
        """No schema has checked the types of what is in it."""
        resources = (self.model_extra or {}).get("resources")
        return resources if isinstance(resources, dict) else {}

    def asks_for(self, resource: str | None) -> bool:
        """Whether a limit or a request names the resource."""
        parts = [self.resources.get(part) for part in ("limits", "requests")]
        return any(isinstance(part, dict) and part.get(resource) not in (None, 0, "0") for part in parts)


class PodSpec(PassedThrough):
    containers: list[Container] = Field(min_length=1, max_length=32)
    """The script runs in the one named `trainer`, else in the one that asks for the accelerators, else in the first."""


class PodMetadata(Model):
    labels: dict[str, str] = {}
    """Labels for the pods."""
    annotations: dict[str, str] = {}
    """Annotations for the pods."""


class Template(Model):
    metadata: PodMetadata = PodMetadata()
    """Labels and annotations for the pods."""
    spec: PodSpec
    """An ordinary pod spec. `restartPolicy` is always `Never`: the operator does the restarting."""


class Spec(Model):
    runtime: Literal["Pathways", "MultiController", "Program"]
    """Pathways: one controller drives TPU slices. MultiController: every host runs the script. Program: no SDK."""
    accelerator: str = Field(max_length=32)
    """What one slice is: `v5e-32`, `v5p-128`, `tpu7x-4x4x8`, `h100-80gb-8`, `gpu`, `cpu` and so on."""
    hosts_per_slice: int | None = Field(default=None, ge=1, le=MAX_HOSTS)
    """For GPUs and `cpu`; 1 by default. For `v5e-8` and `v6e-8`, 1 picks the eight-chip host."""
    devices_per_host: int | None = Field(default=None, ge=1, le=64)
    """For the accelerators `gpu` and `cpu`; 1 by default."""
    slices: Slices
    """How many slices to use. Can be edited while the job runs."""
    snapshot: Snapshot = Snapshot()
    """Copies of the state in host memory, from which a resize restores. Can be edited, given a `checkpoint`."""
    checkpoint: Checkpoint | None = None
    """Orbax checkpoints, from which the job resumes when no snapshot survives. Can be edited, if it is set."""
    timeouts: Timeouts = Timeouts()
    """When slow work counts as a hang. Can be edited while the job runs."""
    health: Health = Health()
    """What to do about a host that is slow or computes wrongly. Can be edited while the job runs."""
    max_restarts: Natural = 3
    """How many crashes, hangs and failed starts to survive. Preemptions and resizes do not count. Can be edited."""
    suspend: bool = False
    """Checkpoint, then give back every slice. Can be edited."""
    ttl_seconds_after_finished: Natural | None = None
    """Delete the job this long after it succeeds or fails. Can be edited."""
    self_managed: bool = False
    """Pathways: the script has its own `elastic_retry` and no SDK. The operator only replaces slices."""
    pathways: Pathways = Pathways()
    """The Pathways servers. Can be edited, given a `checkpoint`."""
    program: Program = Program()
    """For `runtime: Program`, whose command does not use the SDK, and resumes from checkpoints of its own."""
    template: Template
    """The pod that runs the script: each host, or Pathways' head. Can be edited, given a `checkpoint`."""

    def _given(self, fields: set[str]) -> Json:
        """Stored jobs have `snapshot.everySteps: 10`, which was the default. Another digest would restart them."""
        given = super()._given(fields)
        if not fields or "snapshot" in fields:
            snapshot = {"everySteps": None} | given.pop("snapshot", {})
            snapshot = {key: value for key, value in snapshot.items() if (key, value) != ("everySteps", 10)}
            given |= {"snapshot": snapshot} if snapshot else {}
        return given

    @property
    def shape(self) -> Shape:
        return shape_of(self.accelerator, self.hosts_per_slice, self.devices_per_host)

    @property
    def trainer_position(self) -> int:
        """Which of the template's containers runs the script."""
        containers, resource = self.template.spec.containers, self.shape.resource
        ranks = [(c.name != "trainer", not c.asks_for(resource), not c.resources.get("claims")) for c in containers]
        return ranks.index(min(ranks))

    @property
    def scratch_directory(self) -> str | None:
        if self.pathways.scratch_directory or not self.checkpoint:
            return self.pathways.scratch_directory
        directory = self.checkpoint.directory.rstrip("/")
        return f"{directory}/pathways-scratch" if directory.startswith("gs://") else None
