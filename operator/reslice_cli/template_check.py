"""Mistakes in a pod template. The API server lets these through; they would surface only once the job runs."""

from collections.abc import Iterator

from reslice_cli.documents import Mapping
from reslice_cli.schema_check import Problem, suggestion
from reslice_operator.api.spec import Spec

_COMMON_FIELDS = [
    "activeDeadlineSeconds",
    "affinity",
    "args",
    "automountServiceAccountToken",
    "command",
    "containers",
    "env",
    "envFrom",
    "ephemeralContainers",
    "hostAliases",
    "hostIPC",
    "hostNetwork",
    "hostPID",
    "hostUsers",
    "hostname",
    "hostnameOverride",
    "image",
    "imagePullPolicy",
    "imagePullSecrets",
    "initContainers",
    "name",
    "nodeName",
    "nodeSelector",
    "ports",
    "preemptionPolicy",
    "priority",
    "priorityClassName",
    "resourceClaims",
    "resources",
    "runtimeClassName",
    "schedulerName",
    "securityContext",
    "serviceAccount",
    "serviceAccountName",
    "terminationGracePeriodSeconds",
    "terminationMessagePath",
    "terminationMessagePolicy",
    "tolerations",
    "volumeDevices",
    "volumeMounts",
    "volumes",
    "workingDir",
]


def warnings(pod: Mapping, spec: Spec) -> Iterator[Problem]:
    for line, message in (*_likely_typos(pod), *(() if spec.on_pathways else _conflicts(pod, spec))):
        yield Problem(line, "spec.template", message, warning=True)


def _likely_typos(pod: Mapping) -> Iterator[tuple[int, str]]:
    for place in (pod, *pod["containers"]):
        for key in place:
            if key not in _COMMON_FIELDS and (hint := suggestion(key, _COMMON_FIELDS, cutoff=0.8)):
                yield place.lines[key], f"{key!r} may be misspelt{hint}"


def _conflicts(pod: Mapping, spec: Spec) -> Iterator[tuple[int, str]]:
    shape, selectors = spec.shape, _inside(pod, "nodeSelector")
    for key, needed in shape.selectors.items():
        if selectors and selectors.get(key, needed) != needed:
            yield selectors.lines[key], f"the accelerator needs {key}: {needed}, which replaces this selector"
    for container in pod["containers"]:
        limits, chips = _inside(container, "resources", "limits"), str(shape.chips_per_host)
        if limits and shape.resource and str(limits.get(shape.resource, chips)) != chips:
            yield limits.lines[shape.resource], f"a host of {spec.accelerator} has {chips} of {shape.resource}"


def _inside(place: Mapping, *keys: str) -> Mapping | None:
    found: object = place
    for key in keys:
        found = found.get(key) if isinstance(found, Mapping) else None
    return found if isinstance(found, Mapping) else None
