"""Reads the signs that Kubernetes and GKE put on a pod and its node: a failure, or a warning of one."""

from reslice_operator.backends.kubernetes.views import Node, Pod

WARNING_TAINTS = {
    "cloud.google.com/impending-node-termination": "is about to be terminated",
    "ToBeDeletedByClusterAutoscaler": "is being removed by the autoscaler",
}
STALE_AFTER = 600.0
"""A warning that nothing has followed for this long is ignored. Some GKE patches leave taints behind."""
MAINTENANCE_LEAD = 300.0


def failure_of(node: Node, pod: Pod) -> str | None:
    if node.shutting_down:  # It is not ready either, but its pods still have their grace period.
        return None
    if node.ready == "False":
        return f"node {node.name} is not ready"
    return f"node {node.name} has no network" if node.network_down and pod.running else None


def warning_of(pod: Pod, now: float) -> str | None:
    if pod.disruption:
        return f"pod {pod.name} is being disrupted ({pod.disruption})"
    if pod.node and (what := _node_warning(pod.node, pod.created, now)):
        return f"node {pod.node.name} {what}"
    return None if pod.deadline is None else f"pod {pod.name} is being deleted"


def _node_warning(node: Node, pod_created: float, now: float) -> str | None:
    if node.shutting_down:
        return "is shutting down"
    if node.in_maintenance:
        return "is under maintenance"
    if node.maintenance_at and -STALE_AFTER < node.maintenance_at - now <= MAINTENANCE_LEAD:
        return "is due for maintenance"
    for key, meaning in WARNING_TAINTS.items():
        added = node.taints.get(key)
        if added is not None and added >= pod_created and now - added < STALE_AFTER:
            return meaning
    return None
