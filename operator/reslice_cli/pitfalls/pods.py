"""Renders the job's pods, and checks what the API server, the scheduler and the kubelet need of them.

JobSet accepts all of these mistakes, and then no pod ever starts. Some arise only with what the operator adds.
"""

import re
from collections.abc import Iterator
from typing import Any

from reslice_cli.pitfalls.template import Finding, Template
from reslice_cli.rendering import jobsets
from reslice_operator.api.model import Json
from reslice_operator.backends.kubernetes.manifests.jobset import mappings

Mistake = tuple[str, str]
"""A field of the pod or of a container, and what is wrong with it."""
LABEL = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
LABEL_KEY = rf"([a-z0-9]([-a-z0-9.]{{0,251}}[a-z0-9])?/)?{LABEL}"
_NAME = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_PORT_NAME = r"(?=.{1,15}$)(?=.*[a-z])[a-z0-9]+(-[a-z0-9]+)*"
_UNITS = {
    **{unit: 1000.0**power for power, unit in enumerate(["n", "u", "m", "", "k", "M", "G", "T", "P", "E"], -3)},
    **{f"{unit}i": 1024.0**power for power, unit in enumerate("KMGTPE", 1)},
}
_MAX_HOST_NAME = 64
_SERVERS = {"pathways-rm": "resourceManager", "pathways-proxy": "proxy", "pathways-worker": "worker"}


def rendered_pods(template: Template) -> Iterator[Json]:
    """The last pod of each of the JobSet's Jobs, which has the longest name."""
    jobset = next(jobsets(template.metadata, template.spec))
    group, namespace = jobset["metadata"]["name"], jobset["metadata"]["namespace"]
    for job in jobset["spec"]["replicatedJobs"]:
        pod, hosts = job["template"]["spec"]["template"], job["template"]["spec"]["completions"]
        hostname = f"{group}-{job['name']}-{job['replicas'] - 1}-{hosts - 1}"
        yield {
            "metadata": pod["metadata"] | {"name": hostname, "namespace": namespace},
            "spec": pod["spec"] | {"hostname": hostname, "subdomain": group},
        }


def errors(template: Template) -> Iterator[Finding]:
    found = []
    for pod in rendered_pods(template):
        spec, written = pod["spec"], template.pod
        mistakes = (*_names(pod), *_network(spec), *_placement(spec))
        found += [(written.lines.get(key, written.line), message) for key, message in mistakes]
        for container in _containers(spec):
            name = str(container.get("name"))
            place = next((c for c in template.containers if str(c.get("name")) == name), None)
            place = template.server(_SERVERS.get(name, "")) if place is None else place
            mistakes = (*_resources(container, spec), *_start(container, spec), *_text(container))
            found += [(place.lines.get(key, place.line), f"in {name!r}, {message}") for key, message in mistakes]
    yield from dict.fromkeys(found)  # Pathways' workers share some fields with the head.


def _part(parent: Json, *keys: str) -> Json:
    for key in keys:
        parent = found if isinstance(found := parent.get(key), dict) else {}
    return parent


def _containers(spec: Json) -> list[Json]:
    return [*mappings(spec, "initContainers"), *mappings(spec, "containers")]


def _names(pod: Json) -> Iterator[Mistake]:
    spec, metadata = pod["spec"], pod["metadata"]
    full_name = f"{spec['hostname']}.{spec['subdomain']}.{metadata['namespace']}.svc.cluster.local"
    if spec.get("setHostnameAsFQDN") and not spec.get("hostNetwork") and len(full_name) > _MAX_HOST_NAME:
        problem = f"Linux allows a host name of {_MAX_HOST_NAME} characters, and {full_name} has {len(full_name)}"
        yield "setHostnameAsFQDN", f"{problem}; leave out setHostnameAsFQDN, or shorten the job's name"
    for field, labels in (("labels", metadata["labels"]), ("nodeSelector", _part(spec, "nodeSelector"))):
        for key, value in labels.items():
            if not (re.fullmatch(LABEL_KEY, key) and isinstance(value, str) and re.fullmatch(f"({LABEL})?", value)):
                rule = "a key and a value are each text of at most 63 letters, digits, dashes, dots and underscores"
                yield field, f"{key!r}: {value!r} is not valid in {field}; {rule}"
    for key in metadata.get("annotations", ()):
        if not re.fullmatch(LABEL_KEY, key.lower()):
            yield "annotations", f"{key!r} is not a valid key for an annotation"
    for field in ("initContainers", "volumes", "resourceClaims"):
        for each in mappings(spec, field):
            if not re.fullmatch(_NAME, name := str(each.get("name") or "")):
                yield field, f"the name {name!r} in {field} must be 1 to 63 lower-case letters, digits and dashes"


def _network(spec: Json) -> Iterator[Mistake]:
    taken = []
    for port in (port for container in mappings(spec, "containers") for port in mappings(container, "ports")):
        on_host = port.get("hostPort") or (spec.get("hostNetwork") and port.get("containerPort"))
        if spec.get("hostNetwork") and on_host != port.get("containerPort"):
            yield "hostNetwork", f"with hostNetwork, the hostPort {on_host} must equal its containerPort"
        if on_host and (address := (on_host, port.get("protocol", "TCP"), port.get("hostIP"))) in taken:
            yield "containers", f"the host's port {on_host} is asked for twice"
        elif on_host:
            taken.append(address)
    for key in ("hostNetwork", "hostPID", "hostIPC"):
        if spec.get(key) and spec.get("hostUsers") is False:
            yield key, f"{key} cannot be used with hostUsers: false"
    if spec.get("dnsPolicy") == "None" and not _part(spec, "dnsConfig").get("nameservers"):
        yield "dnsPolicy", "dnsPolicy: None needs dnsConfig.nameservers"


def _placement(spec: Json) -> Iterator[Mistake]:
    selectors = _part(spec, "nodeSelector")

    def contradicts(expression: Json) -> bool:
        key, values, operator = str(expression.get("key")), expression.get("values"), str(expression.get("operator"))
        is_listed = isinstance(values, list) and selectors.get(key) in values
        return key in selectors and {"In": not is_listed, "NotIn": is_listed, "DoesNotExist": True}.get(operator, False)

    required = _part(spec, "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")
    terms = [mappings(term, "matchExpressions") for term in mappings(required, "nodeSelectorTerms")]
    if terms and all(any(map(contradicts, term)) for term in terms):
        key = str(next(filter(contradicts, terms[0])).get("key"))
        yield "affinity", f"no node can match both this affinity and the pods' selector {key}: {selectors[key]}"


def _quantity(value: Any) -> float | None:
    found = re.fullmatch(r"\+?((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)(\w*)", str(value).strip())
    return float(found[1]) * _UNITS[found[2]] if found and found[2] in _UNITS else None


def _resources(container: Json, spec: Json) -> Iterator[Mistake]:
    requests, limits = (_part(container, "resources", part) for part in ("requests", "limits"))
    for name, value in (*requests.items(), *limits.items()):
        if _quantity(value) is None:
            yield "resources", f"{name}: {value!r} is not a quantity, such as 500m, 8 or 64Gi"
    for name, value in requests.items():
        request, limit = _quantity(value), _quantity(limits.get(name))
        is_exact = ("/" in name and "kubernetes.io/" not in name) or name.startswith("hugepages-")
        if request is not None and is_exact and request != limit:
            yield "resources", f"the request for {value} of {name} must equal its limit ({limits.get(name, 'unset')})"
        elif request is not None and limit is not None and round(request, 3) > round(limit, 3):
            yield "resources", f"the request for {value} of {name} exceeds its limit of {limits[name]}"
    known = [claim.get("name") for claim in mappings(spec, "resourceClaims")]
    for claim in mappings(_part(container, "resources"), "claims"):
        if claim.get("name") not in known:
            yield "resources", f"the claim {claim.get('name')!r} is not among the pod's resourceClaims"


def _start(container: Json, spec: Json) -> Iterator[Mistake]:
    if not container.get("image"):
        yield "name", "there is no image"
    security = _part(spec, "securityContext") | _part(container, "securityContext")
    if security.get("runAsNonRoot") and security.get("runAsUser") == 0:
        yield "securityContext", "runAsNonRoot forbids runAsUser: 0"
    if container in mappings(spec, "initContainers") and container.get("restartPolicy") != "Always":
        for key in ("livenessProbe", "readinessProbe", "startupProbe", "lifecycle"):
            if container.get(key):
                yield key, f"{key} needs restartPolicy: Always, which makes an init container a sidecar"
    for port in mappings(container, "ports"):
        if port.get("name") and not re.fullmatch(_PORT_NAME, str(port["name"])):
            yield "ports", f"the port's name {port['name']!r} must be at most 15 lower-case letters, digits and dashes"


def _text(container: Json) -> Iterator[Mistake]:
    values = [("env", variable.get("value")) for variable in mappings(container, "env")]
    values += [
        (key, word) for key in ("command", "args") if isinstance(container.get(key), list) for word in container[key]
    ]
    for key, value in values:
        if not isinstance(value, str | None):
            yield key, f"{key} takes text, and {repr(value)[:80]} is not; put it in quotes"
