"""Which checkpoints of a name, such as "best", are kept. They live in DIRECTORY/named/NAME, where no resume looks.

After a rewind, a script gives the name to steps that it had already improved on. So a later step stays, and is what a
reader gets, until the script saves the name there again, or training has passed it for good without doing so.
"""

from reslice._trainer.checkpoints.entry import ABANDONED, OUTDATED
from reslice._trainer.checkpoints.manifest import Manifest
from reslice._trainer.checkpoints.store import Store
from reslice.protocol import MAX_NAMED


def replace_others(store: Store, newest: Manifest) -> None:
    """Call it once `newest` has been read back."""
    store.delete_leftovers(newest.step)
    for entry in store.entries():
        if entry.step < newest.step:
            store.delete(store.path(entry))
        elif entry.step > newest.step and entry.is_committed:
            later = store.read_manifest(entry)
            if not (later and _may_come_again(later, newest)):
                store.mark(entry.step, ABANDONED)
            store.mark(entry.step, OUTDATED)


def _may_come_again(later: Manifest, newest: Manifest) -> bool:
    """Not if it is of another model, or of the history that a `resumeFrom` has left."""
    return later.leaves == newest.leaves and newest.metadata.origin in (None, later.metadata.origin)


def listing(parent: Store) -> tuple[tuple[str, int], ...]:
    """Each name with the step that a reader would get, latest first."""
    steps = ((store.root.name[:100], store.newest_step()) for store in parent.all_named())
    return tuple(sorted((each for each in steps if each[1] >= 0), key=lambda each: (-each[1], each[0]))[:MAX_NAMED])


def prune_passed(parent: Store, step: int) -> None:
    """Call it once the job can resume from `step`, so that the steps before it will not be trained again."""
    for store in parent.all_named():
        entries = [entry for entry in store.entries() if entry.is_committed]
        if not all(entry.is_outdated for entry in entries):
            for entry in entries:
                if entry.is_outdated and entry.step < step:
                    store.delete(store.path(entry))
