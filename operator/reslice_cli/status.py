"""`reslice status`: what each job is doing, or waiting for."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from rich.console import Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from reslice_cli.job import TrainingJob
from reslice_cli.output import ago, duration, err, moment, out, plain, print_json, table
from reslice_operator.api.health import Verdict
from reslice_operator.api.resize import Resize
from reslice_operator.api.status import Slice, StepTiming
from reslice_operator.api.wording import counted, size_and_rate
from reslice_operator.plan.health.stacks import overdue_request

_RECENT = 8
_STYLES = {
    **dict.fromkeys(("Running", "Succeeded", "Active"), "green"),
    **dict.fromkeys(("Resizing", "Waiting", "Draining", "Unresponsive"), "yellow"),
    **dict.fromkeys(("Failed", "Lost"), "red"),
}


def _state(name: str) -> Text:
    return Text(name, _STYLES.get(name, ""))


def _loss(job: TrainingJob) -> str:
    return "-" if job.status.loss is None else f"{job.status.loss:.5g}"


def resize_table(job: TrainingJob, resizes: Sequence[Resize]) -> Table:
    def row(r: Resize) -> tuple[object, ...]:
        parts = r.seconds.columns if r.seconds else ()
        return job.shown(r.step), f"{r.from_} → {r.to}", r.cause, r.source, r.steps_lost, *map(duration, parts)

    headers = ">Step", "Slices", "Cause", "From", ">Lost", ">Detect", ">Swap", ">Resume", ">Total"
    return table(headers, map(row, resizes), "Resizes")


def _verdict_table(verdicts: Sequence[Verdict]) -> Table:
    rows = (
        (ago(v.time), v.index, v.node or v.host, v.cause, "yes" if v.evicted else "no", v.evidence) for v in verdicts
    )
    return table([">Ago", ">Slice", "Node", "Cause", "Evicted", "Evidence"], rows, "Verdicts")


def _warning_table(job: TrainingJob) -> Table:
    latest = sorted({each.reason: each for each in job.status.warnings}.values(), key=lambda each: each.time)
    rows = ((ago(each.time), job.shown(each.step), each.reason, each.count, each.message) for each in latest)
    return table([">Ago", ">Step", "Reason", ">Times", "Latest"], rows, "Warnings")


def _edit_table(job: TrainingJob) -> Table:
    rows = ((ago(each.time), job.shown(each.step), "\n".join(each.changes)) for each in job.status.edits)
    return table([">Ago", ">Step", "Changes"], rows, "Edits")


def _since(when: float) -> str:
    return f"since {moment(when)} ({ago(when)})"


def _slice_table(slices: Sequence[Slice], timing: StepTiming | None) -> Table:
    def row(record: Slice) -> tuple[object, ...]:
        share = [shares.get(record.index, "") if record.state == "Active" else ""] * bool(shares)
        return record.index, record.name, _state(record.state), *share, record.reason

    shares = {each.index: f"{each.wait_share:.0%}" for each in timing.slices} if timing else {}
    return table([">Slice", "Name", "State", *[">Waited for"] * bool(shares), "Why"], map(row, slices))


def detail(job: TrainingJob) -> RenderableType:
    status, goodput = job.status, job.status.goodput
    restarts = f"{status.restarts_spent} of {job.spec.max_restarts}"
    restarts += f", and {status.restarts_excused} excused" if status.restarts_excused else ""
    timing = status.timing if job.phase == "Running" else None
    pace = f", {timing.step_seconds:.3g} s a step" if timing else ""
    lines = [
        Text.assemble((job.name, "bold"), "  ", _state(job.phase), "  ", plain(job.message)),
        *([Text(_since(job.since))] if job.since else []),
        *([Text.assemble(("what to do: ", "bold"), plain(job.advice))] if job.advice else []),
        Text(f"step {job.shown(status.step)}, loss {_loss(job)}, epoch {status.epoch}, restarts {restarts}{pace}"),
    ]
    if goodput.seconds:
        parts = sorted(goodput.seconds.items(), key=lambda part: -part[1])
        spent = ", ".join(f"{activity} {duration(seconds)}" for activity, seconds in parts)
        lines.append(Text(f"goodput {goodput.by_time:.1%} by time, {goodput.by_chip:.1%} by chip ({spent})"))
    lines += [Text(f"step: {plain(status.donation)}")] if status.donation else []
    every = f", every {counted(status.snapshot_every_steps, 'step')}" if status.snapshot_every_steps else ""
    for kind, copy, often in (("snapshot", status.snapshot, every), ("checkpoint", status.checkpoint, "")):
        if copy:
            size = size_and_rate(copy.gigabytes, copy.gigabytes_per_second)
            lines.append(Text(f"{kind} of step {copy.step}{often}: {size}, {ago(copy.time)} ago"))
    if named := ", ".join(f"{plain(each.name)} (step {each.step})" for each in status.named_checkpoints):
        lines.append(Text(f"named checkpoints: {named}"))
    lines += [
        Text(f"protected: {plain(c.message)}")
        if c.status == "True"
        else Text(f"not protected: {plain(c.message)}", "yellow")
        for c in (() if job.stopped else status.conditions)
        if c.type == "Protected" and c.status != "Unknown"
    ]
    lines += [
        Text(
            f"{c.reason} {_since(c.last_transition_time)}" + f": {plain(c.message)}" * (c.message not in job.message),
            "yellow",
        )
        for c in (() if job.stopped else status.conditions)
        if (c.type, c.status) in (("Degraded", "True"), ("Checkpointed", "False"))
    ]
    slow = status.control.health.slow if job.phase == "Running" else ()
    lines += [Text(f"SliceSlow: {plain(each.message)}", "yellow") for each in slow]
    hangs = [resize for resize in status.resizes[-1:] if resize.cause == "Hang"]
    lines += [Text(f"Hang: {plain(resize.detail)}", "yellow") for resize in hangs]
    stacks = status.control.health.stacks
    if job.phase == "Running" and stacks and stacks.summary and stacks.request == overdue_request(status):
        lines.append(Text(f"StepOverdue: {plain(stacks.summary)}", "yellow"))
    tables = [
        _slice_table(() if job.stopped else status.slices, timing),
        resize_table(job, status.resizes[-_RECENT:]),
        _verdict_table(status.control.health.verdicts[-_RECENT:]),
        _warning_table(job),
        _edit_table(job),
    ]
    return Group(*lines, *(Padding(each, (1, 0, 0, 0)) for each in tables if each.rows))


def overview(jobs: Sequence[TrainingJob]) -> RenderableType:
    rows = [
        (
            job.name,
            _state(job.status.phase),
            ago(job.since) if job.since else None,
            f"{job.status.active_slices}/{job.spec.slices.max}",
            job.shown(job.status.step),
            _loss(job),
            f"{job.status.goodput.by_time:.1%}",
            sum({each.reason: each.count for each in job.status.warnings}.values()),
            job.message.splitlines()[-1],
        )
        for job in jobs
    ]
    headers = "Name", "Phase", ">For", "Slices", ">Step", ">Loss", ">Goodput", ">Warnings", "Message"
    return table(headers, rows) if jobs else Text("There are no jobs in this namespace.")


def show(fetch: Callable[[], TrainingJob | list[TrainingJob]], *, watch: bool, as_json: bool) -> None:
    """Watching one job ends when it does."""
    shown = None
    with ExitStack() as stack:
        redrawn = watch and out.is_terminal and not as_json
        draw = stack.enter_context(Live(console=out)).update if redrawn else out.print
        while True:
            found = fetch()
            if found != shown and as_json:
                if isinstance(found, TrainingJob) and found.stopped:
                    err.print(f"{found.name}: {found.message}", soft_wrap=True)
                print_json(found.resource if isinstance(found, TrainingJob) else _as_list(found))
            elif found != shown or redrawn:  # Its ages move on.
                draw(detail(found) if isinstance(found, TrainingJob) else overview(found))
            shown = found
            if not watch or (isinstance(found, TrainingJob) and (found.status.finished or found.stopped)):
                return
            time.sleep(1)


def _as_list(jobs: Sequence[TrainingJob]) -> dict[str, object]:
    return {"apiVersion": "v1", "kind": "List", "items": [job.resource for job in jobs]}
