"""Python values as JSON and back, exactly. Pickle would let whoever writes a checkpoint run code."""

import base64
import hashlib
import json
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_SURROGATE = re.compile("[\ud800-\udfff]")


def encode(value: Any) -> Any:
    """Raises TypeError for a value that `decode` could not restore. A JAX array is decoded as a NumPy array."""
    if isinstance(value, jax.Array) and (value.is_fully_replicated or value.is_fully_addressable):
        value = np.asarray(jax.device_get(value))
    if isinstance(value, np.ndarray | np.generic) and not (value.dtype.hasobject or value.dtype.names):
        name = value.dtype.name if value.dtype.isbuiltin == 2 else value.dtype.str  # bfloat16 has only a name.
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        return {tag: [name, list(value.shape), base64.b64encode(value.tobytes()).decode()]}
    if type(value) is str and _SURROGATE.search(value):  # As in the name of a file that is not UTF-8.
        return {"text": base64.b64encode(value.encode(errors="surrogatepass")).decode()}
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, complex):
        return {"complex": repr(value)}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, list):
        return [encode(item) for item in value]
    if type(value) is tuple:
        return {"tuple": [encode(item) for item in value]}
    if isinstance(value, dict):
        return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
    raise TypeError(f"a {type(value).__name__} cannot be saved")


def encode_exactly(value: Any) -> Any:
    """Also refuses a subclass, which would come back as its base class."""
    encoded = encode(value)
    if type(decode(encoded)) is not type(value):
        raise TypeError(f"a {type(value).__name__} would come back as a {type(decode(encoded)).__name__}")
    return encoded


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return [decode(item) for item in data]
    if not isinstance(data, dict):
        return data
    ((tag, content),) = data.items()
    if tag in ("array", "scalar"):
        name, shape, text = content
        array = np.frombuffer(base64.b64decode(text), jnp.dtype(name)).reshape(shape).copy()
        return array if tag == "array" else array[()]
    if tag == "dict":
        return {decode(key): decode(item) for key, item in content}
    if tag == "text":
        return base64.b64decode(content).decode(errors="surrogatepass")
    if tag == "tuple":
        return tuple(decode(content))
    return base64.b64decode(content) if tag == "bytes" else {"float": float, "complex": complex}[tag](content)


def digest_of_json(encoded: Any) -> str:
    return hashlib.sha256(json.dumps(encoded).encode()).hexdigest()[:16]


def differing_keys(tables: list[dict[str, str]]) -> list[str]:
    return sorted({key for table in tables for key, _ in table.items() ^ tables[0].items()})
