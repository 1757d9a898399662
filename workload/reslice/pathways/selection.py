"""Which slices form the mesh: those that the operator allows and that answer the probe."""

from collections.abc import Set

from reslice.protocol import Directive


def select(directive: Directive, answering: Set[int], current: Set[int]) -> tuple[int, ...]:
    """Empty if too few answer.

    Pathways may number slices differently from their Jobs. So the operator is right about how many slices
    to use and the probe about which: for each allowed slice that is silent, another that answers steps in.
    """
    allowed = set(directive.slices)
    ranked = sorted(answering, key=lambda index: (index not in allowed, index not in current, index))
    count = min(len(allowed), len(ranked))
    size = count if directive.save else max((size for size in directive.sizes if size <= count), default=0)
    return tuple(sorted(ranked[:size]))
