"""Checks a document against the CRD's own schema, so that the verdict is the API server's.

jsonschema does the checking. Three keywords are replaced, because Kubernetes reads them differently.
"""

import re
from collections.abc import Iterator
from typing import Any

from jsonschema import Draft4Validator, ValidationError, validators

from reslice_cli.documents import Mapping
from reslice_cli.problems import Problem, suggestion
from reslice_operator.api.model import Json

_TYPE_NAMES = {
    "object": "a mapping",
    "array": "a list",
    "string": "text",
    "integer": "a whole number",
    "boolean": "true or false",
}


def _unknown_fields(mapping: Json, schema: Json) -> list[str]:
    """Kubernetes refuses fields that the schema does not name, unless the schema says otherwise."""
    if schema.keys() & {"additionalProperties", "x-kubernetes-preserve-unknown-fields"}:
        return []
    return [key for key in mapping if key not in schema["properties"]]


def _properties(validator: Any, properties: Json, value: Any, schema: Json) -> Iterator[ValidationError]:
    yield from Draft4Validator.VALIDATORS["properties"](validator, properties, value, schema)
    if isinstance(value, dict):
        for key in _unknown_fields(value, schema):
            yield ValidationError(f"unknown field{suggestion(key, properties)}", path=[key])


def _required(_validator: Any, required: list[str], value: Any, schema: Json) -> Iterator[ValidationError]:
    """A null counts as missing. A field that is only misspelt is already reported as unknown."""
    if isinstance(value, dict):
        suggested = {suggestion(key, schema["properties"]) for key in _unknown_fields(value, schema)}
        for key in required:
            if value.get(key) is None and suggestion(key, [key]) not in suggested:
                yield ValidationError("is required", path=[key])


def _pattern(_validator: Any, pattern: str, value: Any, schema: Json) -> Iterator[ValidationError]:
    r"""In Go, `$` does not match before a final newline, and `\w` matches only ASCII."""
    if isinstance(value, str) and not re.search(pattern.replace("$", r"\Z"), value, re.ASCII):
        yield ValidationError(f"{value[:80]!r} does not match {pattern}. {schema.get('description', '')}".strip())


_Validator = validators.extend(Draft4Validator, {"properties": _properties, "required": _required, "pattern": _pattern})


def check(document: Mapping, schema: Json) -> Iterator[Problem]:
    validator = _Validator(schema)
    for error in validator.iter_errors(document):
        is_null_field = error.instance is None and isinstance(error.path[-1], str)  # The API server drops those.
        follows_type_error = error.validator != "type" and not validator.is_type(error.instance, error.schema["type"])
        if not is_null_field and not follows_type_error:
            field = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in error.path).removeprefix(".")
            yield Problem(document.line_of(error.path), field, _message(error))


def _message(error: Any) -> str:
    value, schema = error.instance, error.schema
    match error.validator:
        case "type" if isinstance(value, dict | list):
            return f"must be {_TYPE_NAMES[schema['type']]}, not {'a list' if isinstance(value, list) else 'a mapping'}"
        case "type":
            advice = "; put it in quotes" if schema["type"] == "string" and value is not None else ""
            return f"must be {_TYPE_NAMES[schema['type']]}, not {repr(value)[:80]}{advice}"
        case "enum":
            return f"must be {' or '.join(schema['enum'])}, not {value[:80]!r}{suggestion(value, schema['enum'])}"
        case "minimum" | "maximum":
            return f"must be from {schema.get('minimum', 0)} to {schema.get('maximum')}, not {value}"
        case "minLength" | "maxLength" | "minItems" | "maxItems":
            size, unit = ("Length", "characters") if isinstance(value, str) else ("Items", "items")
            return f"must be from {schema.get(f'min{size}', 0)} to {schema.get(f'max{size}')} {unit}, not {len(value)}"
    return str(error.message)
