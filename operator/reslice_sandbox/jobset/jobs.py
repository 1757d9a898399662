"""Builds a JobSet's child Jobs, with upstream's labels and its exclusive placement."""

import copy
import hashlib

from reslice_operator.api.model import Json
from reslice_operator.backends.kubernetes.manifests.jobset import EXCLUSIVE

PREFIX = "jobset.sigs.k8s.io/"


def job_name(jobset: Json, replicated: Json, index: int) -> str:
    return f"{jobset['metadata']['name']}-{replicated['name']}-{index}"


def child_job(jobset: Json, replicated: Json, index: int) -> Json:
    owner, name = jobset["metadata"], job_name(jobset, replicated, index)
    key = hashlib.sha1(f"{owner['namespace']}/{name}".encode()).hexdigest()
    identity = {
        "jobset-name": owner["name"],
        "jobset-uid": owner["uid"],
        "replicatedjob-name": replicated["name"],
        "replicatedjob-replicas": str(replicated.get("replicas", 1)),
        "job-index": str(index),
        "job-key": key,
        "restart-attempt": "0",
    }
    if coordinator := jobset["spec"].get("coordinator"):
        identity["coordinator"] = f"{owner['name']}-{coordinator['replicatedJob']}-0-0.{owner['name']}"

    job: Json = copy.deepcopy(replicated["template"])
    pod = job["spec"]["template"]
    for metadata in (job.setdefault("metadata", {}), pod.setdefault("metadata", {})):
        for kind in ("labels", "annotations"):
            metadata[kind] = metadata.get(kind, {}) | {PREFIX + field: value for field, value in identity.items()}
    pod["spec"].setdefault("restartPolicy", "OnFailure")
    pod["spec"]["subdomain"] = owner["name"]
    if topology := job["metadata"]["annotations"].get(EXCLUSIVE):
        _place_exclusively(pod["spec"].setdefault("affinity", {}), topology, key)
    reference = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "controller": True}
    job["metadata"] |= {
        "name": name,
        "ownerReferences": [reference | {"name": owner["name"], "uid": owner["uid"]}],
    }
    job["spec"] = {"completionMode": "Indexed", **job["spec"], "suspend": bool(jobset["spec"].get("suspend"))}
    return job


def _place_exclusively(affinity: Json, topology: str, key: str) -> None:
    """The Job's pods share one domain, and no other Job's pods are in it."""
    label = f"{PREFIX}job-key"
    expressions = {
        "podAffinity": [{"key": label, "operator": "In", "values": [key]}],
        "podAntiAffinity": [
            {"key": label, "operator": "Exists"},
            {"key": label, "operator": "NotIn", "values": [key]},
        ],
    }
    for kind, match in expressions.items():
        term = {
            "topologyKey": topology,
            "namespaceSelector": {},
            "labelSelector": {"matchExpressions": match},
        }
        affinity.setdefault(kind, {}).setdefault("requiredDuringSchedulingIgnoredDuringExecution", []).append(term)
