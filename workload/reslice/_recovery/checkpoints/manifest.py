"""`reslice.json`: what a checkpoint holds, and how far it can be trusted."""

import json
from typing import Any, Literal

from reslice._errors import ResliceError
from reslice._state.flat import StateMetadata, Stored
from reslice._state.layout import Layout

FORMAT = 2


class Manifest(Stored):
    format: Literal[1, 2] = 2
    step: int
    leaves: dict[str, str]
    checksums: list[int]
    """Of the arrays, in the order of `leaves`."""
    extras: StateMetadata
    differing: list[str] = []
    """The leaves whose replicas did not agree. The checkpoint holds one replica of each."""

    @property
    def doubts(self) -> set[tuple[str, str]]:
        """What may be wrong with it. Format 1 does not say, and so is given up only for a checkpoint with no doubt."""
        non_finite = self.extras.health.since if self.extras.health else ()
        return {("not finite", path) for path in non_finite} | {("differs", path) for path in self.differing}

    def require_model(self, path: Any, layout: Layout) -> None:
        ours, theirs = layout.describe(), self.leaves
        for leaf in ours | theirs:
            if ours.get(leaf) != theirs.get(leaf):
                raise ResliceError(
                    f"{path} is of a different model: {leaf} is {theirs.get(leaf, 'missing')} there, and"
                    f" {ours.get(leaf, 'missing')} here. Give this job a checkpoint directory of its own"
                )


def parse(path: Any, data: bytes) -> Manifest:
    """Raises ValueError if it is garbled."""
    found = json.loads(data)
    if isinstance(found, dict) and isinstance(found.get("format"), int) and found["format"] > FORMAT:
        raise ResliceError(f"{path} has format {found['format']}, from a newer Reslice; upgrade to read it")
    return Manifest.model_validate(found)
