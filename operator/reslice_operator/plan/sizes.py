"""The numbers of slices that a job may train on."""

from collections.abc import Collection


def allowed_sizes(
    minimum: int, maximum: int, listed: Collection[int] | None = None, divides: int | None = None
) -> tuple[int, ...]:
    return tuple(
        size
        for size in range(minimum, maximum + 1)
        if (listed is None or size in listed) and (divides is None or divides % size == 0)
    )
