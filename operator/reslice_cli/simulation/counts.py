"""Reads a trace that gives only how many nodes were up at each tick."""

import random
from itertools import pairwise
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from reslice_cli import CliError
from reslice_cli.simulation.failures import MAX_FAILURES, Failures, Outage
from reslice_operator.api.model import first_problem

EXAMPLE = '{"metadata": {"gap_seconds": 300}, "data": [8, 8, 5]}'


class _Metadata(BaseModel):
    gap_seconds: float = Field(gt=0, lt=1e9)


class _Counts(BaseModel):
    metadata: _Metadata
    data: list[Annotated[int, Field(ge=0, le=100_000)]] = Field(min_length=1, fail_fast=True)


def read(name: str, document: object, seed: int) -> Failures:
    """Each count lasts for one tick. The trace does not say which nodes are lost, so they are chosen at random."""
    try:
        trace = _Counts.model_validate(document)
    except ValidationError as error:
        raise CliError(f"{name}: {first_problem(error)}; counts of nodes look like {EXAMPLE}") from None
    counts, gap = trace.data, trace.metadata.gap_seconds
    if sum(max(0, before - after) for before, after in pairwise(counts)) > MAX_FAILURES:
        raise CliError(f"{name} has more than {MAX_FAILURES:,} failures; give a part of it")
    draw, seconds = random.Random(seed), len(counts) * gap
    live = list(range(counts[0]))
    down_since = dict.fromkeys(range(counts[0], max(counts)), 0.0)
    outages: list[list[Outage]] = [[] for _ in range(max(counts))]
    for tick, count in enumerate(counts):
        while len(live) > count:
            down_since[live.pop(draw.randrange(len(live)))] = tick * gap
        while len(live) < count:
            node, since = down_since.popitem()
            outages[node].append((since, tick * gap))
            live.append(node)
    for node, since in down_since.items():
        outages[node].append((since, seconds))
    return Failures(seconds, outages, interchangeable=True)
