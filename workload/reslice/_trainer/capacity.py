"""Works out, before any step, at which sizes a state fits in memory with its snapshots, and how those are kept."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from reslice._host.errors import ResliceError, UnfitState
from reslice._host.settings import Settings
from reslice._trainer.state.layout import Layout
from reslice._trainer.state.sizes import ALL_SIZES, shares
from reslice._trainer.world import SnapshotPlan, World
from reslice.protocol import Directive, Message, SizeLimit

_USABLE = 0.9
"""The share of a container's memory that a copy may fill if the job can do without it."""


class Capacity(Message):
    limits: tuple[SizeLimit, ...] = ()
    keeps_snapshots: bool = True
    """At this epoch's size."""
    shortfall: str | None = None
    """Why there are no snapshots at some of the job's sizes."""
    refusal: str | None = None
    plan: SnapshotPlan = SnapshotPlan()


def assess(world: World, settings: Settings, layout: Layout) -> Capacity:
    """All ranks must call this together. The host with the least memory decides."""
    _require_same_shapes_at_every_size(world, settings, layout)
    has_parts = _may_keep_parts(world, settings)
    snapshots, capacity, limit = world.snapshots, Capacity(), settings.memory_limit
    if snapshots and limit and not (snapshots.in_this_container and (layout.sharded_leaf or has_parts)):
        needed = snapshots.bytes_needed(layout, checkpoints=settings.checkpoint_directory is not None)
        if needed > limit:
            raise ResliceError(_too_little_memory(needed, limit, snapshots.memory_advice))
    if layout.sharded_leaf or has_parts:
        own = world.memory_stats().get("bytes_limit"), limit if snapshots and snapshots.in_this_container else None
        capacity = world.agree("capacity", own, partial(_decide, world, settings, layout))
    if capacity.refusal:
        raise ResliceError(capacity.refusal)
    if snapshots:
        snapshots.plan = capacity.plan
    return capacity


def _too_little_memory(needed: float, limit: float, advice: str) -> str:
    return (
        f"snapshots and checkpoints need {_gigabytes(needed)} in this container, but its limit is {_gigabytes(limit)}."
        f" Raise the limit, or {advice}"
    )


def _may_keep_parts(world: World, settings: Settings) -> bool:
    """Parts survive the loss of fewer slices than replicas do, so they need a checkpoint to fall back to."""
    has_fallback = settings.checkpoint_directory and settings.snapshot_redundancy
    return bool(has_fallback and world.snapshots)


def _require_same_shapes_at_every_size(world: World, settings: Settings, layout: Layout) -> None:
    others = [size for size in _allowed(world, layout.size_limits) if size != layout.slice_count]
    for size in sorted({*others[:1], *others[-1:]}) if not world.directive.history.reached else ():
        # A Pathways head sees all of the job's devices, whichever of them it trains on.
        if leaf := layout.leaf_that_follows_size(size, in_jax=settings.runtime != "Pathways"):
            raise ResliceError(
                f"the shape of {leaf} in the state depends on the number of devices or slices, so it would not survive"
                f" a resize from {layout.slice_count} to {size}. Give it a fixed shape, or give the job one size. For"
                " random numbers, split run.key() inside the step"
            )


def require_size_of_copy(directive: Directive, layout: Layout, leaf: str | None) -> None:
    """`leaf` has another shape in the copy that the job would resume from. With no edit, the resize is the cause."""
    if leaf and not directive.history.revised and directive.history.trained_size not in (0, layout.slice_count):
        raise UnfitState(f"the shape of {leaf} in the state depends on the number of devices", ())


def _decide(world: World, settings: Settings, layout: Layout, memories: list[Any]) -> Capacity:
    device_memory, host_memory = (min(filter(None, column), default=np.inf) for column in zip(*memories, strict=True))
    share, limits = shares(layout.sized_leaves, layout.mesh), list(layout.size_limits)
    if layout.sharded_leaf:
        _narrow(limits, share.device <= device_memory, f"a device's share is more than its {_gigabytes(device_memory)}")
    if not settings.snapshot_redundancy:
        return Capacity(limits=tuple(limits), keeps_snapshots=False, shortfall="spec.snapshot.redundancy is 0")

    backups = np.minimum(settings.snapshot_redundancy, ALL_SIZES - 1)
    as_sharded = share.host + backups * share.spanning
    # A Pathways head sees all devices, so its share is that of a whole slice.
    hosts = world.directive.hosts_per_slice if world.snapshots and world.snapshots.in_this_container else 1
    as_parts = (1 + backups) * layout.nbytes / (hosts * ALL_SIZES)
    in_parts = (as_parts < 0.9 * as_sharded) & _may_keep_parts(world, settings)  # Or they would save too little.
    one_snapshot = np.where(in_parts, as_parts, as_sharded)
    needed = settings.snapshot_copies * one_snapshot + share.host  # A restore fetches the new share beside them.
    has_room, size = needed <= host_memory, len(world.slices)
    may_rescue = not layout.sharded_leaf and settings.snapshot_rescue != "Never"
    whole_at_stop = in_parts & may_rescue & (needed + share.host <= _USABLE * host_memory)
    plan = SnapshotPlan(bool(in_parts[size - 1]), bool(whole_at_stop[size - 1]))
    protected = [n for n in _allowed(world, limits) if has_room[n - 1]]
    if world.snapshots and not (protected or layout.sharded_leaf):
        return Capacity(refusal=_too_little_memory(needed[size - 1], host_memory, world.snapshots.memory_advice))
    if protected:
        # The job may come to a size that has no room from one that has. It must then fetch its share beside the old
        # snapshot, and go on with checkpoints.
        can_fetch = max(one_snapshot[n - 1] for n in protected) + share.host <= host_memory
        fits = has_room | (can_fetch & bool(settings.checkpoint_directory))
        _narrow(limits, fits, f"a host's share and its snapshots are more than its limit of {_gigabytes(host_memory)}")
    shortfall = None
    if lacking := [n for n in _allowed(world, limits) if not has_room[n - 1]]:
        shortfall = (
            f"on {lacking[-1]} slices{' or fewer' * (len(lacking) > 1)} its snapshots and their backups need"
            f" {_gigabytes(needed[lacking[-1] - 1])} in a container whose limit is {_gigabytes(host_memory)}"
        )
    return Capacity(limits=tuple(limits), keeps_snapshots=bool(has_room[size - 1]), shortfall=shortfall, plan=plan)


def _allowed(world: World, limits: Sequence[SizeLimit]) -> list[int]:
    sizes = world.directive.sizes or (len(world.slices),)
    return [size for size in sizes if not limits or size in limits[-1].sizes]


def _narrow(limits: list[SizeLimit], fits: np.ndarray, reason: str) -> None:
    """Adds a limit if it rules out a size that the others allow. So the last limit implies them all."""
    before = limits[-1].sizes if limits else ALL_SIZES.tolist()
    if len(after := tuple(size for size in before if fits[size - 1])) < len(before):
        limits.append(SizeLimit(sizes=after, reason=reason))


def _gigabytes(count: float) -> str:
    return f"{count / 1e9:.3g} GB"
