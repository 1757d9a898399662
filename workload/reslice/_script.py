"""The user's `main`, with the decorator's arguments and the settings."""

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
    source: str | None = None
    """A digest of its code, as this process imported it."""
    first_states: dict[str, Any] = field(default_factory=dict)
    """The initial state of each tracked object. On Pathways, such an object may outlive one call of `main`."""
