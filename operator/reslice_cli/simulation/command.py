"""The options and the output of `reslice simulate`."""

import re
from typing import Annotated

import typer

from reslice.protocol import MAX_SLICES
from reslice_cli import CliError
from reslice_cli.options import Format, Output
from reslice_cli.output import duration, out, plain, print_json, table
from reslice_cli.simulation import failures, traces
from reslice_cli.simulation.engine import Costs, Result, policies, simulate

_UNITS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "y": 365 * 86400}
_DEFAULT_SPARES = 3


def _seconds(text: str) -> float:
    match = re.fullmatch(r"\s*(\d{1,9}(?:\.\d+)?)\s*(s|min|m|h|d|y)\s*", text)
    if match is None and text != "0":
        raise typer.BadParameter(f"{text!r} is not a duration such as 30s, 15m, 12h, 7d or 1y")
    return float(match[1]) * _UNITS[match[2]] if match else 0.0


def _time(help_text: str) -> object:
    return typer.Option(parser=_seconds, metavar="TIME", help=help_text)


def command(
    slices: Annotated[int, typer.Option(min=1, max=MAX_SLICES, help="The job's slices.max.")],
    minimum: Annotated[
        int | None, typer.Option("--min", min=1, help="slices.min when shrinking; half by default.")
    ] = None,
    spares: Annotated[
        int | None, typer.Option(min=0, max=64, help="Compare up to this many spares: 3, or as many as a trace has.")
    ] = None,
    chips_per_slice: Annotated[int, typer.Option(min=1, max=10**6, help="For chip-hours.")] = 1,
    mtbf: Annotated[float | None, _time("Mean time between failures of one slice.")] = None,
    length: Annotated[float, _time("With --mtbf: how long to simulate.")] = "1y",  # type: ignore[assignment]
    trace: Annotated[str | None, typer.Option(metavar="FILE", help="A failure trace, in place of --mtbf.")] = None,
    nodes_per_slice: Annotated[int, typer.Option(min=1, help="With --trace: how many nodes make a slice.")] = 1,
    fleet: Annotated[
        int | None, typer.Option(min=1, max=10**6, help="With a list of faults: all nodes, healthy ones too.")
    ] = None,
    replace: Annotated[float | None, _time("Time to get a replacement: 15m with --mtbf, else the trace's own.")] = None,
    resize: Annotated[float, _time("What a resize costs.")] = "30s",  # type: ignore[assignment]
    restart: Annotated[float, _time("What a restart from a checkpoint costs.")] = "10m",  # type: ignore[assignment]
    snapshot_every: Annotated[float, _time("Time between snapshots.")] = "30s",  # type: ignore[assignment]
    checkpoint_every: Annotated[float, _time("Time between checkpoints.")] = "30m",  # type: ignore[assignment]
    settle: Annotated[float, _time("slices.settleSeconds.")] = "10s",  # type: ignore[assignment]
    seed: Annotated[int, typer.Option(help="For the failures, or for what a trace leaves to chance.")] = 0,
    output: Output = None,
) -> None:
    """Simulate how many spares to buy and which min to set, from a failure rate or a trace."""
    minimum = minimum or (slices + 1) // 2
    if minimum > slices:
        raise CliError(f"--min {minimum} is more than --slices {slices}")
    for name, value in {
        "mtbf": mtbf,
        "length": length,
        "snapshot-every": snapshot_every,
        "checkpoint-every": checkpoint_every,
    }.items():
        if value == 0:
            raise CliError(f"--{name} must be more than 0")
    max_spares = _DEFAULT_SPARES if spares is None else spares
    if mtbf is not None and trace is None:
        replace = 900.0 if replace is None else replace
        if (slices + max_spares) * length / (mtbf + replace) > failures.MAX_FAILURES:
            raise CliError(f"that is more than {failures.MAX_FAILURES:,} failures; choose a shorter --length")
        drawn = failures.independent(slices + max_spares, length, mtbf, replace, seed)
        by_spares = [drawn] * (max_spares + 1)
        basis = f"independent failures, one per slice every {duration(mtbf)}, replaced in {duration(replace)}"
    elif trace is not None and mtbf is None:
        nodes = traces.read(trace, fleet, seed)
        max_spares = min(max_spares, _room_for_spares(len(nodes.outages), nodes_per_slice, slices, spares))
        by_spares = [failures.grouped(nodes, nodes_per_slice, slices + n, replace) for n in range(max_spares + 1)]
        basis = f"a trace of {len(nodes.outages)} nodes; that {nodes_per_slice} of them make a slice is an assumption"
    else:
        raise CliError("give either --mtbf, such as --mtbf 7d, or --trace FILE")

    costs = Costs(resize, restart, snapshot_every, checkpoint_every, settle)
    results = [simulate(policy, by_spares[policy.spares], costs) for policy in policies(slices, minimum, max_spares)]
    heading = f"A simulation, not a measurement: {duration(by_spares[0].seconds)} of {slices} slices, from {basis}."
    if output is Format.json:
        print_json({"simulation": heading, "results": [_as_json(result, chips_per_slice) for result in results]})
    else:
        _print(heading, costs, results, chips_per_slice)


def _room_for_spares(nodes: int, per_slice: int, slices: int, spares: int | None) -> int:
    """How many spares the trace has nodes for. Raises if it has too few for the options that were given."""
    room = nodes // per_slice - slices
    if room < (spares or 0):
        asked = f"--slices and --spares add up to {slices + spares}" if spares else f"--slices is {slices}"
        raise CliError(
            f"the trace has {nodes} nodes, enough for {nodes // per_slice} slices of {per_slice}, but {asked}"
        )
    return room


def _as_json(result: Result, chips: int) -> dict[str, object]:
    return {
        "policy": result.policy.name,
        "min": result.policy.minimum,
        "spares": result.policy.spares,
        "goodput": result.goodput,
        "goodputByChip": result.by_chip,
        "chipHours": result.slice_hours * chips,
        "resizes": result.resizes,
    }


def _print(heading: str, costs: Costs, results: list[Result], chips: int) -> None:
    out.print(plain(heading))
    out.print(f"A resize costs {duration(costs.resize)} and a restart {duration(costs.restart)}.\n")
    rows = (
        (
            r.policy.name,
            r.policy.minimum,
            f"{r.goodput:.2%}",
            f"{r.by_chip:.2%}",
            f"{r.slice_hours * chips:,.0f}",
            f"{r.resizes:,}",
        )
        for r in results
    )
    out.print(table(["Policy", ">min", ">Goodput", ">By chip", ">Chip-hours", ">Resizes"], rows))
    fastest, cheapest = (
        max(results, key=lambda r: round(r.goodput, 4)),
        max(results, key=lambda r: round(r.by_chip, 4)),
    )
    out.print(f"\nFinishes soonest: {fastest.policy.name}. Wastes least: {cheapest.policy.name}.")
