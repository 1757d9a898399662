"""What the operator adds to the container that runs the user's script."""

from dataclasses import dataclass

from reslice.protocol import AUDIENCE
from reslice_operator.api.model import Json
from reslice_operator.api.spec import Spec

HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
"""On CPU, arrays come from malloc, and a new trainer's page faults would be much of its recovery."""
_TOKEN_DIRECTORY = "/var/run/reslice"
_TOKEN_SOURCE = {"serviceAccountToken": {"audience": AUDIENCE, "expirationSeconds": 3600, "path": "token"}}
TOKEN_VOLUME = {"name": "reslice-token", "projected": {"sources": [_TOKEN_SOURCE]}}
TOKEN_MOUNT = {"name": "reslice-token", "mountPath": _TOKEN_DIRECTORY, "readOnly": True}


@dataclass(frozen=True)
class Endpoint:
    """Where workloads find the operator."""

    url: str
    ca: str


@dataclass(frozen=True)
class Owner:
    name: str
    namespace: str
    uid: str
    created: float
    queue_labels: Json


def queue_labels(metadata: Json) -> Json:
    """Kueue's labels pass from a job to its JobSets."""
    labels = metadata.get("labels") or {}
    return {key: value for key, value in labels.items() if key.startswith("kueue.x-k8s.io/")}


def _literal(values: Json) -> list[Json]:
    # Kubernetes expands $(NAME) in values, and reads $$ as one $.
    return [{"name": name, "value": str(value).replace("$", "$$")} for name, value in values.items()]


def runtime_env(spec: Spec) -> list[Json]:
    if spec.on_pathways:
        return _literal(
            {
                "JAX_PLATFORMS": "proxy",
                "JAX_BACKEND_TARGET": "grpc://localhost:29000",
                "IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS": "true",
            }
        )
    if spec.shape.kind == "cpu":
        return _literal({"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": spec.shape.chips_per_host, **HUGE_PAGES})
    return []


def sdk_env(spec: Spec, owner: Owner, endpoint: Endpoint) -> list[Json]:
    """The fields of the SDK's `Settings`."""
    settings = {
        "RUNTIME": spec.runtime,
        "ACCELERATOR_KIND": spec.shape.kind,
        "OPERATOR_URL": endpoint.url,
        "OPERATOR_CA": endpoint.ca,
        "TOKEN_PATH": f"{_TOKEN_DIRECTORY}/token",
        "JOB_UID": owner.uid,
        "JOB_CREATED": int(owner.created),
        "SNAPSHOT_EVERY_STEPS": spec.snapshot.every_steps,
        "SNAPSHOT_COPIES": spec.snapshot.copies,
    }
    if spec.checkpoint:
        settings |= {f"CHECKPOINT_{name.upper()}": value for name, value in spec.checkpoint}
    return [
        *_literal({f"RESLICE_{name}": value for name, value in settings.items()}),
        {"name": "RESLICE_POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        {"name": "RESLICE_MEMORY_LIMIT", "valueFrom": {"resourceFieldRef": {"resource": "limits.memory"}}},
    ]


def termination_env(container: Json) -> list[Json]:
    """The SDK notes in the termination message that the script has finished, so it must know of another path."""
    path = container.get("terminationMessagePath")
    return _literal({"RESLICE_TERMINATION_LOG": path}) if path else []
