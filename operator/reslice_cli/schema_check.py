"""Checks a document against the CRD's own schema, so that the verdict is the API server's."""

import difflib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from reslice_cli.documents import Mapping
from reslice_operator.api.model import Json

_TYPES = {
    "object": (dict, "a mapping"),
    "array": (list, "a list"),
    "string": (str, "text"),
    "integer": (int, "a whole number"),
    "boolean": (bool, "true or false"),
}


@dataclass(frozen=True)
class Problem:
    line: int
    field: str
    message: str
    warning: bool = False


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    by_fold = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word[:100].lower(), by_fold, n=1, cutoff=cutoff)
    return f"; did you mean {by_fold[close[0]]}?" if close else ""


def check(value: Any, schema: Json, field: str, line: int) -> Iterator[Problem]:
    kind, described = _TYPES[schema["type"]]
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        found = next(
            (name for other, name in _TYPES.values() if other in (dict, list) and isinstance(value, other)),
            None,
        )
        advice = "; put it in quotes" if kind is str and not found and value is not None else ""
        yield Problem(line, field, f"must be {described}, not {found or repr(value)[:80]}{advice}")
    elif isinstance(value, Mapping):
        yield from _check_mapping(value, schema, field, line)
    else:
        yield from (Problem(line, field, message) for message in _violations(value, schema))
        for position, item in enumerate(value if isinstance(value, list) else ()):
            yield from check(item, schema["items"], f"{field}[{position}]", getattr(item, "line", line))


def _check_mapping(mapping: Mapping, schema: Json, field: str, line: int) -> Iterator[Problem]:
    properties, prefix = schema.get("properties", {}), f"{field}." if field else ""
    explained = set()
    for key, value in mapping.items():
        child = properties.get(key, schema.get("additionalProperties"))
        if child is None and not schema.get("x-kubernetes-preserve-unknown-fields"):
            hint = suggestion(key, properties)
            explained.add(hint)
            yield Problem(mapping.lines[key], prefix + key, f"unknown field{hint}")
        elif child is not None and value is not None:  # The API server drops a null.
            yield from check(value, child, prefix + key, mapping.lines[key])
    for key in schema.get("required", ()):
        if mapping.get(key) is None and suggestion(key, [key]) not in explained:
            yield Problem(line, prefix + key, "is required")


def _violations(value: Any, schema: Json) -> Iterator[str]:
    if "enum" in schema and value not in schema["enum"]:
        yield f"must be {' or '.join(schema['enum'])}, not {value!r}{suggestion(value, schema['enum'])}"
    # As in Go: `$` does not match before a final newline, and `\w` is ASCII.
    if "pattern" in schema and not re.search(schema["pattern"].replace("$", r"\Z"), value, re.ASCII):
        yield f"{value[:80]!r} does not match {schema['pattern']}. {schema.get('description', '')}".strip()
    measure = value if isinstance(value, int) else len(value)
    for low, high, unit in (
        ("minimum", "maximum", ""),
        ("minLength", "maxLength", " characters"),
        ("minItems", "maxItems", " items"),
    ):
        if not schema.get(low, measure) <= measure <= schema.get(high, measure):
            yield f"must be from {schema.get(low, 0)} to {schema.get(high)}{unit}, not {measure}"
