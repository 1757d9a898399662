"""The JobSets of a job that has not been applied, for `reslice render` and `reslice validate`."""

from collections.abc import Iterator

from reslice_operator.api.model import Json
from reslice_operator.api.spec import Spec
from reslice_operator.backends.kubernetes.manifests.jobset import render
from reslice_operator.backends.kubernetes.manifests.trainer import Owner
from reslice_operator.control.environment import Endpoint
from reslice_operator.plan.actions import Create
from reslice_operator.plan.capacity.fleet import group_name
from reslice_operator.plan.runtimes import policy_of


def name_of(metadata: Json) -> str:
    return metadata.get("name") or f"{metadata.get('generateName')}xxxxx"


def jobsets(metadata: Json, spec: Spec, namespace: str | None = None) -> Iterator[Json]:
    """What the operator would create first, with placeholders for the job's UID and the operator's certificate."""
    namespace, uid = metadata.get("namespace") or namespace or "default", metadata.get("uid") or "uid-of-the-job"
    owner = Owner.of(metadata | {"name": name_of(metadata), "namespace": namespace, "uid": uid, "creationTimestamp": 0})
    endpoint = Endpoint("https://reslice.reslice-system.svc:8443", "the operator's CA certificate")
    policy = policy_of(spec)
    count, slices = (1, spec.slices.total) if policy.has_controller else (spec.slices.total, 1)
    for serial in range(count):
        yield render(spec, owner, Create(group_name(owner.name, owner.uid, serial, policy), slices), endpoint)
