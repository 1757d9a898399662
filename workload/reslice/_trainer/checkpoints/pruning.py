"""Which old checkpoints are deleted. None is, until a newer one has been read back."""

from collections.abc import Sequence

from reslice._trainer.checkpoints.entry import KEPT
from reslice._trainer.checkpoints.manifest import Manifest
from reslice._trainer.checkpoints.store import Store


def prune(store: Store, newest: Manifest, keep: int, keep_every: int | None = None, spikes: Sequence[int] = ()) -> None:
    """An older checkpoint stays if `newest` has a defect that it lacks.

    Later steps are left alone: they are from before a rewind, and must not push out what replaces them.
    """
    store.delete_leftovers(newest.step)
    committed = [entry for entry in store.entries() if entry.step <= newest.step and entry.is_committed]
    # The loss of step n is computed from the state after step n - 1, so that state may be spoiled already.
    kept = {next((entry for entry in committed if entry.step < spike - 1), None) for spike in spikes}
    if keep_every:  # If the save of a multiple has failed, the first one after it stands in.
        for entry in {entry.step // keep_every: entry for entry in committed if entry.step >= keep_every}.values():
            kept.add(entry)
            if not entry.is_kept:
                store.mark(entry.step, KEPT)
    for entry in [entry for entry in committed[keep:] if not (entry in kept or entry.is_kept)]:
        old = store.read_manifest(entry)
        if old is None or (store.is_own(entry, old) and newest.defects <= old.defects):
            store.delete(store.path(entry))
