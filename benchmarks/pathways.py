"""From SIGKILL of a simulated Pathways slice to the first new step, against what the stock libraries offer."""

from collections.abc import Iterator

from benchmarks import crashes
from benchmarks.figures import Row


def measure() -> Iterator[Row]:
    ours = crashes.of_script("with_reslice.py", runtime="Pathways")
    stock = crashes.of_script("with_snapshotter.py", runtime="Pathways", selfManaged=True)
    yield Row(
        "Stock elastic_retry with the Snapshotter every 10 steps, over ours",
        f"{stock} against {ours}",
        stock.median / ours.median,
        at_least=1.5,
    )
    yield Row("Finished steps lost to a crash on Pathways", "the most in any", max(ours.steps_lost), at_most=0)
