"""What the signs on a pod and its node mean: the host is lost, it is about to be, or all is well."""

from dataclasses import dataclass

from reslice_operator.plan.observed import Exit, Node, Pod
from reslice_operator.plan.situation import Situation

WARNING_TAINTS = {
    "cloud.google.com/impending-node-termination": "is about to be terminated",
    "ToBeDeletedByClusterAutoscaler": "is being removed by the autoscaler",
}
STUCK_AFTER = 600.0
"""A warning that nothing has followed for this long is stale. Some GKE patches leave taints behind."""
MAINTENANCE_LEAD = 300.0
RECONNECT_SECONDS = 30.0
_SIGNALLED = (137, 143)


@dataclass(frozen=True)
class Trouble:
    reason: str
    lost: bool
    crash: bool = False
    """The user's code is at fault, so this spends the failure budget."""


def trouble_of(pod: Pod, situation: Situation) -> Trouble | None:
    if pod.exit:
        return _exited(pod, pod.exit, situation)
    if reason := _node_loss(pod, situation) or _silence(pod, situation):
        return Trouble(reason, lost=True)
    if reason := warning_of(pod, situation.now):
        return Trouble(reason, lost=False)
    return None


def _exited(pod: Pod, end: Exit, situation: Situation) -> Trouble:
    if end.reason == "OOMKilled":
        return Trouble(f"pod {pod.name} ran out of memory", lost=True, crash=True)
    if end.reason == "Evicted":  # By the kubelet, for using too much. A node's shutdown says Terminated.
        return Trouble(f"pod {pod.name} was evicted: {end.message}", lost=True, crash=True)
    if end.code in _SIGNALLED or end.code < 0 or warning_of(pod, situation.now):
        how = f"exit code {end.code}" if end.code >= 0 else end.reason
        return Trouble(f"pod {pod.name} was killed ({how})", lost=True)
    if end.code == 0:
        how = "before its script had finished" if pod.heard else "without running a @reslice.elastic function"
        return Trouble(f"pod {pod.name} exited with code 0 {how}", lost=True, crash=True)
    return Trouble(f"pod {pod.name} exited with code {end.code}\n{end.message}".strip(), lost=True, crash=True)


def _node_loss(pod: Pod, situation: Situation) -> str | None:
    node = pod.node
    if node is None or node.shutting_down:
        return None  # A deleted node shows in the slice's fingerprint.
    if node.ready == "False" or (node.ready == "Unknown" and not situation.is_vouched_for(pod)):
        return f"node {node.name} is {'unreachable' if node.ready == 'Unknown' else 'not ready'}"
    return f"node {node.name} has no network" if node.network_down and pod.running else None


def _silence(pod: Pod, situation: Situation) -> str | None:
    """Silence is measured against the job's other pods, so that a deaf operator drops nobody."""
    if pod.heard is None:
        return None
    return silence_since(pod.name, pod.heard.at, situation)


def silence_since(name: str, heard_at: float, situation: Situation) -> str | None:
    listening, limit = situation.observed.listening_since, situation.deadlines.heartbeat
    if heard_at < listening:  # It may still be knocking at the operator that was there before.
        limit = max(limit, RECONNECT_SECONDS)
    if situation.last_heard - max(heard_at, listening) > limit:
        return f"pod {name} sent no heartbeat for {limit:g} s"
    # When all are silent they may be training out of earshot. Give up on them late, and only when there is
    # a checkpoint to go on from.
    if situation.spec.checkpoint and situation.now - situation.last_heard > situation.deadlines.start:
        return f"no pod of the job sent a heartbeat for {situation.deadlines.start:g} s"
    return None


def warning_of(pod: Pod, now: float) -> str | None:
    if pod.disruption:
        return f"pod {pod.name} is being disrupted ({pod.disruption})"
    if pod.node and (what := _node_warning(pod.node, pod.created, now)):
        return f"node {pod.node.name} {what}"
    if pod.deadline is not None:
        return f"pod {pod.name} is being deleted"
    if pod.heard and pod.heard.report.terminating:
        return f"pod {pod.name} got SIGTERM"
    return None


def _node_warning(node: Node, pod_created: float, now: float) -> str | None:
    if node.shutting_down:
        return "is shutting down"
    if node.in_maintenance:
        return "is under maintenance"
    if node.maintenance_at and -STUCK_AFTER < node.maintenance_at - now <= MAINTENANCE_LEAD:
        return "is due for maintenance"
    for key, meaning in WARNING_TAINTS.items():
        added = node.taints.get(key)
        if added is not None and added >= pod_created and now - added < STUCK_AFTER:
            return meaning
    return None
