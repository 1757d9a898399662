"""The sandbox's Node objects, labelled and tainted as GKE's are."""

from reslice_operator.api import HEAD_TAINT, HOSTNAME_LABEL, POOL_LABEL
from reslice_operator.api.accelerators import Shape
from reslice_operator.api.model import Json

SIMULATED = "sandbox.reslice.dev/simulated"
"""The label of the nodes that the stand-in kubelet runs."""
POWER = "sandbox.reslice.dev/power"
"""Setting this annotation to `off` kills the node with no warning. Removing it brings the node back."""
SYSTEM_POOL = "cpu-np"
_SYSTEM_NODES = 3


def _node(name: str, pool: str, labels: Json, taints: dict[str, str], capacity: Json) -> Json:
    labels = {
        HOSTNAME_LABEL: name,
        POOL_LABEL: pool,
        SIMULATED: "true",
        "kubernetes.io/os": "linux",
        **labels,
    }
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
        "spec": {"taints": [{"key": k, "value": v, "effect": "NoSchedule"} for k, v in taints.items()]},
        "status": {
            "capacity": capacity,
            "allocatable": capacity,
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }


def system_nodes() -> list[Json]:
    """For the operator and Pathways heads. The taint keeps `cpu` slices off them."""
    capacity = {"cpu": "128", "memory": "1Ti", "pods": "32", "ephemeral-storage": "1Ti"}
    return [_node(f"system-{i}", SYSTEM_POOL, {}, {HEAD_TAINT: "true"}, capacity) for i in range(_SYSTEM_NODES)]


def slice_nodes(pool: str, shape: Shape) -> list[Json]:
    """Each node takes one pod, so the pool fits exactly one slice. A Pathways head needs more cores than it has."""
    capacity = {"cpu": "16", "memory": "256Gi", "pods": "1", "ephemeral-storage": "1Ti"}
    if shape.resource:
        capacity[shape.resource] = str(shape.chips_per_host)
    return [_node(f"{pool}-{host}", pool, dict(shape.selectors), shape.taints, capacity) for host in range(shape.hosts)]
