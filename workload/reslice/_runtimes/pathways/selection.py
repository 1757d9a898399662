"""Which slices form the mesh.

Pathways' slice IDs need not match the indexes of the Jobs. So the operator is right about how many slices to use,
and only the probe can say which.
"""

from collections.abc import Mapping, Set

from reslice.protocol import Directive


def rank(directive: Directive, answering: Set[int], holders: Set[int], lost_at: Mapping[int, float]) -> list[int]:
    """The slices that hold the snapshot come first, and those that have just come back come last.

    The kubelet restarts a dead worker in place, so a slice may answer again shortly before its Job is deleted.
    """

    def preference(index: int) -> tuple[bool, float, bool, int]:
        holds = index in holders
        return not holds, 0.0 if holds else lost_at.get(index, 0.0), index not in directive.slices, index

    return sorted(answering, key=preference)


def select(directive: Directive, ranked: list[int]) -> tuple[int, ...]:
    """The mesh for this directive. It is empty if too few slices answer."""
    count = min(len(directive.slices), len(ranked))
    size = count if directive.save else max((size for size in directive.sizes if size <= count), default=0)
    return tuple(sorted(ranked[:size]))


def select_for_copy(directive: Directive, ranked: list[int]) -> tuple[int, ...]:
    """A mesh so large that one slice survives the drain, whichever slices go. It is empty if too few answer."""
    return tuple(sorted(ranked[: directive.draining + 1])) if len(ranked) > directive.draining else ()
