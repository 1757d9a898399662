"""`resumeFrom`: starts a run from a chosen checkpoint, once.

Every state that descends from that checkpoint carries an `Origin`. So the request has been carried out exactly if the
newest checkpoint has its origin, whatever has become of the job or of its status.
"""

from dataclasses import replace

from reslice._host.errors import ResliceError
from reslice._host.settings import ResumeFrom
from reslice._trainer.checkpoints import plain_orbax
from reslice._trainer.checkpoints.adoption import adopt
from reslice._trainer.checkpoints.loading import Loader
from reslice._trainer.checkpoints.plain_orbax import PlainStep
from reslice._trainer.checkpoints.store import Store
from reslice._trainer.state.flat import FlatState, Origin
from reslice._trainer.state.layout import Layout
from reslice._trainer.world import RestoreFilter, World


def is_carried_out(request: ResumeFrom, store: Store) -> bool:
    manifests = (store.read_manifest(entry) for entry in store.entries() if not entry.is_abandoned)
    newest = next(filter(None, manifests), None)
    return newest is not None and newest.metadata.descends_from(request.name)


def load(request: ResumeFrom, world: World, own: Store, layout: Layout, allowed: RestoreFilter) -> FlatState | None:
    """All ranks must call this together. It never falls back to another step than the one that was asked for."""
    source = Store(request.directory, own.term) if request.directory else own
    loader = Loader(world, source, layout)
    what, step = f"list the checkpoints in {source.root}", request.step
    try:
        entry = loader.on_leader(what, lambda: _plain_step(source, step) or source.choose(step))
    except ResliceError as error:
        raise ResliceError(f"resumeFrom: {error}") from None
    if not allowed.allows(entry.step, suspect=False):
        return None
    if isinstance(entry, PlainStep):
        flat = adopt(world, loader, entry, layout, in_part=request.partial)
    else:
        flat = loader.load_exactly(entry, in_part=request.partial)
    return replace(flat, metadata=flat.metadata.updated(origin=Origin(request=request.name, step=entry.step)))


def _plain_step(source: Store, step: int | None) -> PlainStep | None:
    return None if any(entry.is_committed for entry in source.entries()) else plain_orbax.find(source.root, step)


def require_apart(request: ResumeFrom, own: Store) -> None:
    """A run that is adopted is only read, so this comes before the job claims its own directory."""
    if Store(request.directory or str(own.root), own.term).root == own.root and _plain_step(own, None):
        raise ResliceError(
            f"resumeFrom: Orbax wrote {own.root} without Reslice, so it is only read. Give it as resumeFrom.directory,"
            " and give the job a new checkpoint.directory"
        )


def adopt_relatives(store: Store, flat: FlatState) -> None:
    """The directory may hold the checkpoints of earlier jobs of this run, but not those of another run."""
    manifests = {entry: store.read_manifest(entry) for entry in store.entries()}
    others = {entry: found for entry, found in manifests.items() if found and not store.is_own(entry, found)}
    for entry, manifest in others.items():
        if set(manifest.metadata.lineage).isdisjoint(flat.metadata.lineage):
            raise ResliceError(
                f"resumeFrom: {store.path(entry)} is from another run. Give this job a directory of its own"
            )
    for entry in others:
        store.adopt(entry.step)


def set_aside_later(request: ResumeFrom, store: Store, origin: Origin) -> None:
    """Called before each save. Until the first, taking the request back loses nothing."""
    if not is_carried_out(request, store):
        store.abandon_after(origin.step)
