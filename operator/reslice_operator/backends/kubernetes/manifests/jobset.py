"""Builds a JobSet from our skeleton and the user's pod template."""

import json
import re

import jinja2
import yaml

from reslice_operator import api
from reslice_operator.api.model import Json
from reslice_operator.api.spec import Server, Spec
from reslice_operator.backends.kubernetes.manifests.trainer import (
    TOKEN_MOUNT,
    TOKEN_VOLUME,
    Owner,
    runtime_env,
    sdk_env,
    wrapped_command,
)
from reslice_operator.control.environment import Endpoint
from reslice_operator.plan.actions import Create
from reslice_operator.plan.runtimes import policy_of

EXCLUSIVE = "alpha.jobset.sigs.k8s.io/exclusive-topology"
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
HEAD_SIDECARS = ("pathways-rm", "pathways-proxy")
HEAD_PORTS = (29000, 29001, 29002)
"""What `pathways.yaml.j2` takes in the pod that it shares with the user's containers."""
_TOPOLOGY_REQUEST = re.compile(r"kueue\.x-k8s\.io/podset-(.*topology|slice-size)")
_SHARED_WITH_WORKERS = [
    "serviceAccountName",
    "priorityClassName",
    "imagePullSecrets",
    "terminationGracePeriodSeconds",
    "hostNetwork",
    "dnsPolicy",
    "tolerations",
]
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."), undefined=jinja2.StrictUndefined, autoescape=False
)


def _json_that_is_yaml(value: object, **_: object) -> str:
    """YAML has no surrogate pairs, which is how JSON escapes what lies beyond U+FFFF."""
    return re.sub(r"[^ -~]", lambda match: f"\\U{ord(match[0]):08x}", json.dumps(value, ensure_ascii=False))


_TEMPLATES.policies["json.dumps_function"] = _json_that_is_yaml


def topology_requests(spec: Spec) -> dict[str, str]:
    """The template's annotations that ask Kueue to choose the nodes."""
    annotations = spec.template.metadata.annotations
    return {key: value for key, value in annotations.items() if _TOPOLOGY_REQUEST.match(key)}


def render(spec: Spec, owner: Owner, order: Create, endpoint: Endpoint, *, claimed: bool = False) -> Json:
    """`claimed` says that the trainer has its accelerators from a DRA claim, and must not ask for them again."""
    shape, has_head = spec.shape, policy_of(spec).has_controller
    labels = {api.JOB_LABEL: owner.name, api.JOB_UID_LABEL: owner.uid}
    limits = {shape.resource: str(shape.chips_per_host)} if shape.resource and not claimed else {}
    if shape.kind == "cpu" and has_head:
        limits = {"cpu": str(shape.chips_per_host)}
    # Where Kueue chooses the nodes, JobSet's own placement would hold the pods to other ones, and none would start.
    topology = topology_requests(spec)
    scratch = spec.scratch_directory and f"{spec.scratch_directory.rstrip('/')}/{owner.name}-{owner.uid}"
    skeleton = _TEMPLATES.get_template("pathways.yaml.j2" if has_head else "slice.yaml.j2").render(
        shape=shape,
        slices=order.slices,
        labels=labels,
        limits=limits,
        exclusive={EXCLUSIVE: shape.exclusive_topology} if shape.exclusive_topology and not topology else {},
        exclusive_head={} if topology else {EXCLUSIVE: api.HOSTNAME_LABEL},
        selectors=dict(shape.selectors),
        tolerations=[{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in shape.taints],
        pathways=spec.pathways,
        scratch=scratch and scratch.replace("$", "$$"),
        head_taint=api.HEAD_TAINT,
    )
    body = yaml.load(skeleton, yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader)
    first, *workers = (job["template"]["spec"] for job in body["replicatedJobs"])

    users = _users_pod(spec, owner, endpoint, {} if has_head else limits)
    for job in workers:
        manager, proxy = first["template"]["spec"]["initContainers"]
        _configure(manager, spec.pathways.resource_manager, {})
        _configure(proxy, spec.pathways.proxy, {})
        _configure(job["template"]["spec"]["containers"][0], spec.pathways.worker, limits)
        job["template"]["spec"]["nodeSelector"] |= spec.pathways.worker_node_selector
        if topology:  # It is the accelerators that are to be close together, and the head has none.
            job["template"]["metadata"]["annotations"] = {k: users["metadata"]["annotations"].pop(k) for k in topology}
        shared = {key: users["spec"][key] for key in _SHARED_WITH_WORKERS if key in users["spec"]}
        job["template"] = _merge({"spec": shared}, job["template"])
    first["template"] = _merge(users, first["template"])
    for job in (workers or [first]) if order.avoid else ():
        avoidance = _avoidance(shape.exclusive_topology or api.HOSTNAME_LABEL, order.avoid)
        job["template"] = _merge(job["template"], avoidance)
    if order.exclude:
        _exclude(first["template"]["spec"], order.exclude)

    reference = {"apiVersion": api.API_VERSION, "kind": api.KIND, "name": owner.name, "uid": owner.uid}
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {
            "name": order.name,
            "namespace": owner.namespace,
            "labels": owner.queue_labels | labels,
            **({"annotations": owner.queue_annotations} if owner.queue_annotations else {}),
            "ownerReferences": [reference | {"controller": True}],
        },
        "spec": body,
    }


def _configure(container: Json, server: Server | None, accelerators: Json) -> None:
    if server is None:
        return
    given = server.to_json()
    container["args"] += given["args"]
    container["env"] = list({variable["name"]: variable for variable in (*container["env"], *given["env"])}.values())
    if server.resources is not None:
        container["resources"] = _merge({"limits": accelerators}, given["resources"], over_is_users=True)


def _users_pod(spec: Spec, owner: Owner, endpoint: Endpoint, limits: Json) -> Json:
    pod = spec.template.to_json()
    containers = pod["spec"]["containers"]
    position, policy = spec.trainer_position, policy_of(spec)
    ours: Json = {"env": runtime_env(spec), "terminationMessagePolicy": "FallbackToLogsOnError"}
    if limits:
        ours["resources"] = {"limits": limits}
    if policy.reports:
        ours = _merge(
            ours, {"env": sdk_env(spec, owner, endpoint, containers[position]), "volumeMounts": [TOKEN_MOUNT]}
        )
        pod = _merge(pod, {"spec": {"volumes": [TOKEN_VOLUME]}})
    # Our variables come first, so that the user's can refer to them. JobSet refuses a name that comes twice.
    taken = [variable.get("name") for variable in mappings(containers[position], "env")]
    ours["env"] = [variable for variable in ours["env"] if variable["name"] not in taken]
    trainer = containers[position] = _merge(ours, containers[position], over_is_users=True)
    if policy.wraps_command:
        trainer |= wrapped_command(trainer)
    for container in mappings(pod["spec"], "initContainers"):
        container.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")
    fixed = {"restartPolicy": "Never"}
    if pod["spec"].get("hostNetwork"):  # Or the pod could not resolve the operator's Service.
        pod["spec"].setdefault("dnsPolicy", "ClusterFirstWithHostNet")
    if policy.has_controller:  # The autoscaler would move the head to pack its CPU nodes, which restarts every slice.
        pod["metadata"]["annotations"].setdefault(SAFE_TO_EVICT, "false")
    return _merge(pod, {"metadata": {"annotations": {api.TRAINER_ANNOTATION: trainer["name"]}}, "spec": fixed})


def mappings(parent: Json, key: str) -> list[Json]:
    """The mappings in the list under `key`. The user's template has not been validated, so it may hold anything."""
    listed = parent.get(key)
    return [item for item in listed if isinstance(item, dict)] if isinstance(listed, list) else []


def _avoidance(label: str, places: tuple[str, ...]) -> Json:
    """A preference, not a requirement: a pool that keeps failing is still better than none."""
    expression = {"key": label, "operator": "NotIn", "values": list(places)}
    terms = [{"weight": 100, "preference": {"matchExpressions": [expression]}}]
    return {"spec": {"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}}}}


def _exclude(pod: Json, nodes: tuple[str, ...]) -> None:
    """A node needs to match only one of the user's terms, so each of them gets the exclusion."""
    required = pod
    for key in ("affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution"):
        required[key] = required = dict(required.get(key) or {})
    exclusion = {"matchExpressions": [{"key": api.HOSTNAME_LABEL, "operator": "NotIn", "values": list(nodes)}]}
    required["nodeSelectorTerms"] = [_merge(term, exclusion) for term in required.get("nodeSelectorTerms") or [{}]]


def _merge(base: Json, over: Json, *, over_is_users: bool = False) -> Json:
    """Maps merge and lists add up; `over` wins elsewhere. A user's value of the wrong type stays, to be refused."""
    merged = dict(base)
    for key, value in over.items():
        if isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = _merge(merged[key], value, over_is_users=over_is_users)
        elif isinstance(value, list) and isinstance(merged.get(key), list):
            merged[key] = merged[key] + value
        elif value is not None:
            ill_fitting = isinstance(value, dict | list) and merged.get(key) is not None
            if not ill_fitting or (over_is_users and value):
                merged[key] = value
    return merged
