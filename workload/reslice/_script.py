"""The user's `main`, with what was said about it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from reslice._settings import Settings


@dataclass(frozen=True)
class Script:
    main: Callable[[Any], Any]
    axes: dict[str, int]
    seed: int
    settings: Settings
