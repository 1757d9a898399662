"""Reduces Kubernetes objects to the few facts that matter here. The cache keeps these, not the objects.

Each view extends a type of the planner. `observation.py` fills in what depends on the job, or on the time.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from reslice.protocol import MAX_TEXT
from reslice_operator.api import POOL_LABEL, TRAINER_ANNOTATION
from reslice_operator.api.model import Json, parse_time
from reslice_operator.backends.kubernetes.manifests.jobset import HEAD_SIDECARS
from reslice_operator.backends.kubernetes.node_signals import WITHOUT_VALUE, Mark, NodeSignals
from reslice_operator.plan import observed
from reslice_operator.plan.observed import Exit, Group, Host

_MAINTENANCE_TIME = "cloud.google.com/scheduled-maintenance-time"
_RACK = "cloud.google.com/gce-topology-subblock"
_COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
_FATAL_PROBES = ("startupProbe", "livenessProbe")


@dataclass(frozen=True, slots=True)
class Node(observed.Node):
    pool: str | None = None
    ready: str = "True"
    shutting_down: bool = False
    network_down: bool = False
    warnings: Mapping[str, float | None] = field(default_factory=dict)
    """The signals that it is about to go, and when each appeared. None if before the operator first looked."""
    maintenance_at: float | None = None


@dataclass(frozen=True, slots=True)
class Pod(Host):
    kind: str = "pod"
    node: Node | None = None
    node_name: str | None = None
    index: int = 0
    disruption: str | None = None


@dataclass(frozen=True, slots=True)
class PodGroup(Group):
    """A Job with all of its pods, or a JobSet with all of its Jobs as `workers` and its queue's `obstacle`."""

    hosts: tuple[Pod, ...] = ()
    workers: Mapping[str, "PodGroup"] = field(default_factory=dict)
    created: float = 0


_FORCED = Exit(None, "deleted by force")


def conditions_of(body: Json) -> dict[str, Json]:
    return {condition["type"]: condition for condition in body.get("status", {}).get("conditions") or ()}


def holds(body: Json, *kinds: str) -> bool:
    return any(conditions_of(body).get(kind, {}).get("status") == "True" for kind in kinds)


def node(body: Json, earlier: Node | None, now: float, signals: NodeSignals = WITHOUT_VALUE) -> Node:
    """A NoSchedule taint has no time, so it is dated by when the operator sees it appear. A label is always new."""
    metadata, conditions = body["metadata"], conditions_of(body)
    labels, ready = metadata.get("labels", {}), conditions.get("Ready", {})
    marks = {f"label {key}": Mark(value, math.inf) for key, value in labels.items()}
    for kind, condition in conditions.items():
        marks[f"condition {kind}"] = Mark(condition["status"], parse_time(condition.get("lastTransitionTime")))
    for taint in body.get("spec", {}).get("taints") or ():
        marks[f"taint {taint['key']}"] = Mark(taint.get("value", ""), parse_time(taint.get("timeAdded")))
    sources = [source for source in signals.values() if source]
    warnings = {
        str(signal): marks[signal.name].since or (earlier.warnings.get(str(signal), now) if earlier else None)
        for source in sources
        for signal in source.leaving
        if signal.is_among(marks)
    }
    failed = next((signal for source in sources for signal in source.failed if signal.is_among(marks)), None)
    maintenance = labels.get(_MAINTENANCE_TIME, "")
    return Node(
        name=metadata["name"],
        uid=metadata["uid"],
        pool=labels.get(POOL_LABEL),
        rack=labels.get(_RACK),
        ready=ready.get("status", "Unknown"),
        shutting_down=ready.get("status") == "False" and "node is shutting down" in ready.get("message", ""),
        network_down=holds(body, "NetworkUnavailable"),
        failure=f"node {metadata['name']} has failed: it has the {failed}" if failed else None,
        warnings=warnings,
        maintenance_at=float(maintenance) if maintenance.isdecimal() else None,
    )


def pod(body: Json) -> Pod:
    metadata, status, conditions = body["metadata"], body.get("status", {}), conditions_of(body)
    annotations = metadata.get("annotations", {})
    main = annotations.get(TRAINER_ANNOTATION) or body["spec"]["containers"][0]["name"]
    container: Json = next((c for c in status.get("containerStatuses") or () if c["name"] == main), {})
    state = container.get("state", {})
    scheduled = conditions.get("PodScheduled", {})
    unschedulable = scheduled.get("reason") == "Unschedulable"
    init_states = _init_states(body)
    blocked = scheduled.get("message", "") if unschedulable else ""
    if busy := next((name for name, its_state in init_states.items() if "running" in its_state), None):
        blocked = f"the init container {busy} of pod {metadata['name']} is still running"
    for other in (container, *(status.get("initContainerStatuses") or ())):
        if (waiting := other.get("state", {}).get("waiting", {})).get("message"):
            blocked = f"{waiting.get('reason')}: {waiting['message']}"
    trainer: Json = next((c for c in body["spec"].get("containers") or () if c["name"] == main), {})
    node_name, created = body["spec"].get("nodeName"), parse_time(metadata["creationTimestamp"])
    owner: Json = next(iter(metadata.get("ownerReferences") or ()), {})
    return Pod(
        name=metadata["name"],
        uid=metadata["uid"],
        index=int(index) if (index := annotations.get(_COMPLETION_INDEX, "")).isdecimal() else 0,
        created=created,
        node_name=node_name,
        scheduled_at=(parse_time(scheduled.get("lastTransitionTime")) or created) if node_name else None,
        running="running" in state,
        restarts=container.get("restartCount", 0),
        exit=_exit(status, state, init_states)
        or (_FORCED if metadata.get("deletionGracePeriodSeconds") == 0 else None),
        deadline=parse_time(metadata.get("deletionTimestamp")),
        disruption=conditions["DisruptionTarget"].get("reason", "unknown") if holds(body, "DisruptionTarget") else None,
        unschedulable=unschedulable,
        blocked=blocked[:300],
        fatal_probes=tuple(probe for probe in _FATAL_PROBES if trainer.get(probe)),
        sidecar_failure=None if "terminated" in state else _sidecar_failure(body, {main, *init_states}),
        server_failure=_server_failure(body, state),
        slice_name=owner.get("name"),
        slice_uid=owner.get("uid"),
    )


def _init_states(body: Json) -> dict[str, Json]:
    """The state of each init container that the trainer waits for. Sidecars are left out, since they keep running."""
    sidecars = {c["name"] for c in body["spec"].get("initContainers") or () if c.get("restartPolicy") == "Always"}
    statuses = body.get("status", {}).get("initContainerStatuses") or ()
    return {c["name"]: c.get("state", {}) for c in statuses if c["name"] not in sidecars}


def _sidecar_failure(body: Json, others: set[str]) -> str | None:
    """The kubelet restarts a sidecar that is among the init containers, which moves its exit to `lastState`."""
    status = body.get("status", {})
    for each in [*(status.get("containerStatuses") or ()), *(status.get("initContainerStatuses") or ())]:
        end = each.get("state", {}).get("terminated") or each.get("lastState", {}).get("terminated")
        if end and end["exitCode"] and each["name"] not in others and status.get("phase") != "Failed":
            how = f"exited with code {end['exitCode']} ({end.get('reason', 'Error')})"
            return f"the container {each['name']} of pod {body['metadata']['name']} {how}"
    return None


def _server_failure(body: Json, trainer: Json) -> str | None:
    """One of Pathways' servers that has ended while the trainer ran. An earlier end is harmless."""
    began = trainer.get("running", {}).get("startedAt")
    for each in body.get("status", {}).get("initContainerStatuses") or ():
        end = each.get("state", {}).get("terminated") or each.get("lastState", {}).get("terminated")
        if began and end and each["name"] in HEAD_SIDECARS and (end.get("finishedAt") or began) >= began:
            how = f"exited with code {end['exitCode']} ({end.get('reason', 'Error')})"
            return f"the container {each['name']} of pod {body['metadata']['name']} {how}"
    return None


def _exit(status: Json, state: Json, init_states: Mapping[str, Json]) -> Exit | None:
    if status.get("reason") == "Evicted":  # By the kubelet, for using too much. A node's shutdown says Terminated.
        return Exit(None, status.get("message", "")[-MAX_TEXT:], exceeded="node")
    if end := state.get("terminated"):
        return _termination(end)
    if status.get("phase") != "Failed":
        return None
    for name, its_state in init_states.items():
        if (end := its_state.get("terminated")) and end["exitCode"]:
            return _termination(end, f"Its init container {name} failed.\n")
    return Exit(None, status.get("reason", "Failed"))


def _termination(end: Json, preface: str = "") -> Exit:
    output = end.get("message", "")[len(preface) - MAX_TEXT :]
    if end["exitCode"] < 0:  # The runtime does not know the container's own.
        return Exit(None, end.get("reason", ""))
    return Exit(end["exitCode"], preface + output, exceeded="memory" if end.get("reason") == "OOMKilled" else None)


def job(body: Json) -> PodGroup:
    metadata = body["metadata"]
    return PodGroup(
        name=metadata["name"],
        uid=metadata["uid"],
        deleting="deletionTimestamp" in metadata,
        failure=f"Job {metadata['name']} failed" if holds(body, "Failed") else None,
        created=parse_time(metadata["creationTimestamp"]),
    )


def jobset(body: Json) -> PodGroup:
    metadata = body["metadata"]
    return PodGroup(
        name=metadata["name"],
        uid=metadata["uid"],
        queued=bool(body["spec"].get("suspend")),
        finished=holds(body, "Completed", "Failed"),
        created=parse_time(metadata["creationTimestamp"]),
        deleting="deletionTimestamp" in metadata,
    )
