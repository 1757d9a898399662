"""`reslice report`: one HTML page, with no script and nothing to fetch."""

from collections import defaultdict
from dataclasses import dataclass

import jinja2

from reslice_cli.job import TrainingJob
from reslice_cli.output import duration, moment, plain
from reslice_operator.api.model import parse_time
from reslice_operator.api.status import Status
from reslice_operator.api.wording import counted
from reslice_operator.plan.reporting.summary import MAX_TRANSITIONS

_PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
)
_TICKS = 5


@dataclass(frozen=True)
class Span:
    """Positions are fractions of the chart's width."""

    state: str
    start: float
    end: float
    seconds: float


def _lanes(status: Status, start: float, end: float) -> dict[int, list[Span]]:
    changes = defaultdict(list)
    for change in status.timeline:
        changes[change.index].append((change.time, change.state))
    for record in status.slices:  # Its last change may be older than the timeline remembers.
        changes[record.index] = changes[record.index] or [(start, record.state)]
    return {
        index: [
            Span(state, (time - start) / (end - start), (until - start) / (end - start), until - time)
            for (time, state), (until, _) in zip(lane, [*lane[1:], (end, "")], strict=True)
            if state != "Released"
        ]
        for index, lane in sorted(changes.items())
    }


def page(job: TrainingJob) -> str:
    status = job.status
    created = parse_time(job.resource["metadata"]["creationTimestamp"])
    start = status.timeline[0].time if len(status.timeline) >= MAX_TRANSITIONS else created
    end = max(status.finished_at or status.updated_at or start, start + 1e-3)
    losses = [point.loss for point in status.losses] or [0.0, 1.0]
    low, high = min(losses), max(losses)
    height = (high - low) or 1.0
    last_step = max([1, status.step, *(point.step for point in status.losses)])
    fractions = [tick / (_TICKS - 1) for tick in range(_TICKS)]
    lanes = _lanes(status, start, end)
    html = _PAGES.get_template("report.html.j2").render(
        job=job,
        status=status,
        counted=counted,
        duration=duration,
        moment=moment,
        lanes=lanes,
        created=created,
        states=sorted({span.state for lane in lanes.values() for span in lane}),
        time_ticks=[(f, duration(start - created + f * (end - start))) for f in fractions],
        curve=[(point.step / last_step, (point.loss - low) / height) for point in status.losses],
        loss_ticks=[(f, f"{low + f * height:.3g}") for f in fractions],
        step_ticks=[(f, round(f * last_step)) for f in fractions],
        marks=[(resize.step / last_step, resize) for resize in status.resizes],
        spent=sorted(status.goodput.seconds.items(), key=lambda part: -part[1]),
        wall=sum(status.goodput.seconds.values()) or 1.0,
    )
    return plain(html)  # HTML has no way to escape a control character, such as those in a check's output.
