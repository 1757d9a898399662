"""`reslice.json`: what a checkpoint holds, and what may be wrong with it."""

import json
from typing import Any, Literal

from pydantic import ConfigDict, Field

from reslice._errors import ResliceError
from reslice._state.flat import StateMetadata, StoredModel
from reslice._state.layout import PYTHON_VALUE, Layout

FORMAT = 2


class Manifest(StoredModel):
    model_config = ConfigDict(serialize_by_alias=True)

    format: Literal[1, 2] = 2
    step: int
    leaves: dict[str, str]
    checksums: list[int]
    """One for each array, in the order of `leaves`."""
    metadata: StateMetadata = Field(alias="extras")
    """The alias is the name in the stored format."""
    differing: list[str] = []
    """The leaves whose replicas did not agree. The checkpoint holds one replica of each."""

    @property
    def array_paths(self) -> list[str]:
        return [path for path, description in self.leaves.items() if description != PYTHON_VALUE]

    @property
    def defects(self) -> set[tuple[str, str]]:
        """What may be wrong with it. Format 1 records none, so only a checkpoint without defects replaces it."""
        non_finite = self.metadata.health.since if self.metadata.health else ()
        return {("not finite", path) for path in non_finite} | {("differs", path) for path in self.differing}

    def require_model(self, path: Any, layout: Layout) -> None:
        ours, theirs = layout.describe(), self.leaves
        for leaf in ours | theirs:
            if ours.get(leaf) != theirs.get(leaf):
                raise ResliceError(
                    f"{path} holds a different model: {leaf} is {theirs.get(leaf, 'missing')} there, and"
                    f" {ours.get(leaf, 'missing')} here. Give this job a checkpoint directory of its own, or carry"
                    " the leaves that match over with resumeFrom.partial. That acts once; to repeat it, add its step"
                )


def parse(path: Any, data: bytes) -> Manifest:
    """Raises ValueError if the data is corrupt."""
    found = json.loads(data)
    if isinstance(found, dict) and isinstance(found.get("format"), int) and found["format"] > FORMAT:
        raise ResliceError(f"{path} has format {found['format']}, from a newer Reslice; upgrade to read it")
    return Manifest.model_validate(found)
