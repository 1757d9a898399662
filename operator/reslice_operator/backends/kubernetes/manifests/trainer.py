"""What the operator adds to the container that runs the user's script."""

import re
from dataclasses import dataclass, field
from typing import Self

from reslice.protocol import AUDIENCE
from reslice_operator.api.model import Json, parse_time
from reslice_operator.api.spec import Spec
from reslice_operator.control.environment import PROGRAM_AGENT, Endpoint, runtime_variables, sdk_variables

_TOKEN_DIRECTORY = "/var/run/reslice"
_TOKEN_SOURCE = {"serviceAccountToken": {"audience": AUDIENCE, "expirationSeconds": 3600, "path": "token"}}
TOKEN_VOLUME = {"name": "reslice-token", "projected": {"sources": [_TOKEN_SOURCE]}}
TOKEN_MOUNT = {"name": "reslice-token", "mountPath": _TOKEN_DIRECTORY, "readOnly": True}


@dataclass(frozen=True)
class Owner:
    name: str
    namespace: str
    uid: str
    created: float
    queue_labels: Json
    queue_annotations: Json = field(default_factory=dict)
    """Kueue reads these labels and annotations from a JobSet, so they pass there from the job."""

    @classmethod
    def of(cls, metadata: Json) -> Self:
        annotations = metadata.get("annotations") or {}
        provisioning = {key: value for key, value in annotations.items() if key.startswith("provreq.kueue.x-k8s.io/")}
        created, labels = parse_time(metadata["creationTimestamp"]), metadata.get("labels") or {}
        queue = {key: value for key, value in labels.items() if key.startswith("kueue.x-k8s.io/")}
        return cls(metadata["name"], metadata["namespace"], metadata["uid"], created, queue, provisioning)


def _literal(values: Json) -> list[Json]:
    # Kubernetes expands $(NAME) in values, and reads $$ as one $.
    return [{"name": name, "value": str(value).replace("$", "$$")} for name, value in values.items()]


def runtime_env(spec: Spec) -> list[Json]:
    return _literal(runtime_variables(spec))


def sdk_env(spec: Spec, owner: Owner, endpoint: Endpoint, container: Json) -> list[Json]:
    """The SDK notes in the termination message that the script has finished, so it must know of another path."""
    path = container.get("terminationMessagePath")
    return [
        *_literal(sdk_variables(spec, owner.uid, owner.created, endpoint, f"{_TOKEN_DIRECTORY}/token")),
        {"name": "RESLICE_POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        {"name": "RESLICE_MEMORY_LIMIT", "valueFrom": {"resourceFieldRef": {"resource": "limits.memory"}}},
        *_literal({"RESLICE_TERMINATION_LOG": path} if path else {}),
    ]


def wrapped_command(container: Json) -> Json:
    """An image's entry point is unknown here. Without a `command`, the agent gets none, and says so."""
    command = container.get("command")
    if not (isinstance(command, list) and command):
        return {"command": ["python3", *PROGRAM_AGENT], "args": []}
    python = command[0] if re.fullmatch(r"(.*/)?python[\d.]*", str(command[0])) else "python3"
    return {"command": [python, *PROGRAM_AGENT, *command]}
