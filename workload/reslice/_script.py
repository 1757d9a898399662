"""The user's `main`, with what was said about it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from reslice._settings import Settings


@dataclass(frozen=True)
class Script:
    main: Callable[[Any], Any]
    axes: dict[str, int]
    seed: int
    settings: Settings
    first_states: dict[str, Any] = field(default_factory=dict)
    """Of tracked objects, which may outlive `main` in a process that enters it again."""
