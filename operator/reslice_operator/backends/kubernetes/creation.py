"""Creates a JobSet, or says why it cannot be created."""

from urllib.parse import quote

from reslice_operator.api.model import Json
from reslice_operator.api.spec import Spec
from reslice_operator.backends.kubernetes.client import JOBSETS, ApiError, Kube
from reslice_operator.backends.kubernetes.manifests.jobset import mappings, render
from reslice_operator.backends.kubernetes.manifests.trainer import Owner
from reslice_operator.control.backend import Refused
from reslice_operator.control.environment import Endpoint
from reslice_operator.plan.actions import Create
from reslice_operator.plan.runtimes import policy_of

_ACCELERATOR_CLASSES = ("gpu.nvidia.com", "mig.nvidia.com", "tpu.google.com")
_CLAIM_SOURCES = {"resourceClaimTemplateName": "resourceclaimtemplates", "resourceClaimName": "resourceclaims"}


async def create_jobset(kube: Kube, spec: Spec, owner: Owner, order: Create, endpoint: Endpoint) -> None:
    try:
        claimed = any(name in _ACCELERATOR_CLASSES for name in await _claimed_classes(kube, spec, owner.namespace))
        try:
            body = render(spec, owner, order, endpoint, claimed=claimed)
        except Exception as error:  # No schema has checked the template, so a field may have any type.
            raise _refusal(f"no JobSet can be made from the spec; run reslice validate on it ({error!r})") from error
        # Strict, so that a misspelt field in the pod template is refused and not silently pruned.
        await kube.request("POST", JOBSETS.path(owner.namespace), body, query={"fieldValidation": "Strict"})
    except ApiError as error:
        if not error.status:
            raise
        if error.status != 409:
            why = str(error).replace(order.name, owner.name)  # So that it is the same for every slice.
            raise _refusal(f"the JobSet was refused: {why}") from error


def _refusal(message: str) -> Refused:
    return Refused("JobSetRefused", message[:1000])


async def _claimed_classes(kube: Kube, spec: Spec, namespace: str) -> list[str]:
    """The device classes of the trainer's DRA claims. Only these tell accelerators from a NIC or an NVLink channel."""
    if policy_of(spec).has_controller:
        return []
    pod = spec.template.spec
    used = [claim.get("name") for claim in mappings(pod.containers[spec.trainer_position].resources, "claims")]
    claims = [claim for claim in mappings(pod.model_extra or {}, "resourceClaims") if claim.get("name") in used]
    classes = []
    for plural, name in [(plural, c[key]) for c in claims for key, plural in _CLAIM_SOURCES.items() if c.get(key)]:
        if resource := await kube.find("resource.k8s.io", plural):
            found = await kube.get(resource.path(namespace, quote(str(name), safe="")))
            if found is None:
                raise _refusal(f"the trainer's claim needs {plural}/{name}; create it in the namespace {namespace}")
            classes += _classes_of(found["spec"].get("spec", found["spec"]))
    return classes


def _classes_of(claim: Json) -> list[str]:
    """Where a request names its class depends on the API's version, and on whether it has alternatives."""
    requests = mappings(claim.get("devices", {}), "requests")
    choices = [each for one in requests for each in (one, one.get("exactly", {}), *one.get("firstAvailable", ()))]
    return [each["deviceClassName"] for each in choices if "deviceClassName" in each]
