"""From SIGKILL of one slice to the first new step of a deep model, against the SDK of release 303814e."""

from collections.abc import Iterator

from benchmarks import crashes
from benchmarks.figures import Row


def measure() -> Iterator[Row]:
    ours, released = (crashes.of_script("transformer.py", released=released) for released in (False, True))
    yield Row(
        "A 12-layer transformer's first new step with release 303814e, over ours",
        f"{released} against {ours}; steps of {ours.step_seconds:.2f} s",
        released.median / ours.median,
        at_least=3,
    )
