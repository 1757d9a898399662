"""Builds the CustomResourceDefinition from the models."""

from reslice_operator.api import GROUP, KIND, PLURAL, VERSION
from reslice_operator.api.model import Json
from reslice_operator.api.rules import EDIT_RULES, NAME_MESSAGE, NAME_PATTERN, RULES
from reslice_operator.api.spec import Spec
from reslice_operator.api.status import Status

_KEPT = "description type format enum pattern minimum maximum minLength maxLength minItems maxItems required"
_OPEN = "x-kubernetes-preserve-unknown-fields"
_COLUMNS = [
    ("Phase", "string", ".status.phase", 0),
    ("Slices", "integer", ".status.activeSlices", 0),
    ("Min", "integer", ".spec.slices.min", 0),
    ("Max", "integer", ".spec.slices.max", 0),
    ("Step", "integer", ".status.step", 0),
    ("Epoch", "integer", ".status.epoch", 0),
    ("Goodput", "number", ".status.goodput.byTime", 0),
    ("Age", "date", ".metadata.creationTimestamp", 0),
    ("Runtime", "string", ".spec.runtime", 1),
    ("Accelerator", "string", ".spec.accelerator", 1),
    ("Message", "string", ".status.message", 1),
]


def _structural(node: Json, definitions: Json, defaults: bool) -> Json:
    """Kubernetes takes a subset of JSON Schema: no references, no unions, a type on every node."""
    if "anyOf" in node:
        node = node["anyOf"][0] | node  # The models' only unions are `X | None`.
    if "$ref" in node:
        node = definitions[node["$ref"].rpartition("/")[2]] | node
    schema = {key: node[key] for key in _KEPT.split() if key in node}
    if defaults and node.get("default") is not None:
        schema["default"] = {} if node["type"] == "object" else node["default"]
    if "items" in node:
        schema["items"] = _structural(node["items"], definitions, defaults)
    if "properties" in node:
        schema["properties"] = {
            name: _structural(child, definitions, defaults) for name, child in node["properties"].items()
        }
    if node.get("additionalProperties") is True:
        schema[_OPEN] = True
    elif "additionalProperties" in node:
        schema["additionalProperties"] = _structural(node["additionalProperties"], definitions, defaults)
    return schema


def _schema(schema: Json, description: str, *, defaults: bool) -> Json:
    return _structural(schema | {"description": description}, schema["$defs"], defaults)


def spec_schema() -> Json:
    return _schema(Spec.model_json_schema(), "What to train, and on which slices.", defaults=True)


def status_schema() -> Json:
    schema = _schema(Status.adapter().json_schema(), "What the operator knows of the job.", defaults=False)
    fields = schema["properties"]
    fields["control"] = {"description": fields["control"]["description"], "type": "object", _OPEN: True}
    fields["conditions"] |= {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    return schema


def crd() -> Json:
    rules = [
        {"rule": rule.cel, "message": rule.message, "fieldPath": f".{rule.field}"} for rule in (*RULES, *EDIT_RULES)
    ]
    schema = {
        "description": "A JAX training job that keeps running while its slices come and go.",
        "type": "object",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": spec_schema() | {"x-kubernetes-validations": rules},
            "status": status_schema(),
        },
        "x-kubernetes-validations": [
            {"rule": f"self.metadata.name.matches('{NAME_PATTERN}')", "message": NAME_MESSAGE}
        ],
    }
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {
            "status": {},
            "scale": {"specReplicasPath": ".spec.slices.max", "statusReplicasPath": ".status.activeSlices"},
        },
        "additionalPrinterColumns": [
            {"name": name, "type": kind, "jsonPath": path, "priority": priority}
            for name, kind, path, priority in _COLUMNS
        ],
        "schema": {"openAPIV3Schema": schema},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # Deleting the CRD would delete every job, so `helm uninstall` must leave it.
        "metadata": {"name": f"{PLURAL}.{GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": KIND, "plural": PLURAL, "singular": KIND.lower(), "shortNames": ["etj"]},
            "versions": [version],
        },
    }
