"""`reslice validate`: find the jobs in a file, and check them with no cluster."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from reslice_cli import CliError, documents, files, pitfalls
from reslice_cli.documents import Mapping
from reslice_cli.pitfalls.pods import LABEL, LABEL_KEY
from reslice_cli.problems import Problem, suggestion
from reslice_cli.rendering import name_of
from reslice_operator.api import API_VERSION, GROUP, KIND, rules
from reslice_operator.api.accelerators import SHAPES
from reslice_operator.api.crd import spec_schema
from reslice_operator.api.spec import Spec

_TEXT = {"type": "string"}
_ANY_OBJECT = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
_PLAIN_METADATA = (
    "name",
    "generateName",
    "uid",
    "resourceVersion",
    "selfLink",
    "creationTimestamp",
    "deletionTimestamp",
)
_METADATA = {
    **dict.fromkeys(_PLAIN_METADATA, _TEXT),
    **{name: {"type": "integer"} for name in ("generation", "deletionGracePeriodSeconds")},
    **{name: {"type": "array", "items": _ANY_OBJECT} for name in ("ownerReferences", "managedFields")},
    "namespace": _TEXT | {"pattern": "^([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?)?$"},
    "finalizers": {"type": "array", "items": _TEXT},
    "labels": {"type": "object", "additionalProperties": _TEXT | {"pattern": f"^({LABEL})?$"}},
    "annotations": {"type": "object", "additionalProperties": _TEXT},
}


@dataclass(frozen=True)
class Checked:
    name: str
    document: Mapping
    problems: list[Problem]
    spec: Spec | None
    """None unless the API server would accept the job. With a pitfall it still does, and `reslice launch` runs it."""

    @property
    def is_valid(self) -> bool:
        return all(problem.warning for problem in self.problems)


def check_file(path: str, complete: Callable[[Mapping], None] | None = None) -> list[Checked]:
    """`complete` may change each job before it is checked."""
    name = files.display_name(path)
    found = list(_jobs_among(documents.parse(name, files.read_text(path, documents.MAX_BYTES))))
    if not found:
        raise CliError(f"{name} holds no {KIND}")
    for document in found:
        if complete:
            complete(document)
    return [_check_job(document, complete is not None) for document in found]


def _jobs_among(candidates: list[Any]) -> Iterator[Mapping]:
    """Includes any document of our API group, so that a misspelt kind is reported and not skipped."""
    for document in candidates:
        if isinstance(document, list):
            yield from _jobs_among(document)
        elif isinstance(document, Mapping):
            kind, version = str(document.get("kind")), str(document.get("apiVersion"))
            if kind.endswith("List") and isinstance(document.get("items"), list):
                yield from _jobs_among(document["items"])
            elif kind.lower() == KIND.lower() or version.startswith(GROUP):
                yield document


def _check_job(document: Mapping, is_completed: bool) -> Checked:
    from reslice_cli import schema_check  # Imported late, so that other commands do not wait for jsonschema.

    properties = {
        "apiVersion": _TEXT | {"enum": [API_VERSION]},
        "kind": _TEXT | {"enum": [KIND]},
        "metadata": {"type": "object", "properties": _METADATA},
        "spec": spec_schema(),
        "status": _ANY_OBJECT,
    }
    schema = {
        "type": "object",
        "properties": properties,
        "required": ["apiVersion", "kind", "metadata", "spec"],
    }
    problems = sorted(schema_check.check(document, schema), key=lambda problem: problem.line)
    if problems:
        hint = "" if is_completed else " (only `reslice launch` takes a relative directory, or none)"
        problems = [replace(p, message=p.message + hint * (p.field == "spec.checkpoint.directory")) for p in problems]
        return Checked("", document, problems, None)
    metadata, spec = document["metadata"], Spec.model_validate(_without_nulls(document["spec"]))
    problems = [*_metadata_problems(metadata), *_rule_problems(document["spec"], spec)]
    found = [] if problems else list(pitfalls.find(document, spec))
    return Checked(name_of(metadata), document, problems + found, None if problems else spec)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _metadata_problems(metadata: Mapping) -> Iterator[Problem]:
    name = metadata.get("name") or (metadata.get("generateName") and f"{metadata['generateName'][:58]}xxxxx")
    if not re.fullmatch(rules.NAME_PATTERN, name or ""):
        yield Problem(metadata.lines.get("name", metadata.line), "metadata.name", rules.NAME_MESSAGE)
    for section in ("labels", "annotations"):
        for key in metadata.get(section) or ():
            if not re.fullmatch(LABEL_KEY, key if section == "labels" else key.lower()):
                yield Problem(metadata[section].lines[key], f"metadata.{section}", f"{key!r} is not a valid key")


def _rule_problems(written: Mapping, spec: Spec) -> Iterator[Problem]:
    for rule in rules.broken_rules(spec):
        hint = suggestion(spec.accelerator, SHAPES) if rule is rules.KNOWN_ACCELERATOR else ""
        yield Problem(
            written.line_of(rule.field.split(".")),
            f"spec.{rule.field}",
            f"unknown accelerator {spec.accelerator!r}{hint}" if hint else rule.message,
        )
