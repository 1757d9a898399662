"""What is wrong with a manifest, and where."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    line: int
    field: str
    message: str
    warning: bool = False


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """The end of a message that proposes the closest known word, or nothing if none is close."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word[:100].lower(), by_lower_case, n=1, cutoff=cutoff)
    return f"; did you mean {by_lower_case[close[0]]}?" if close else ""
