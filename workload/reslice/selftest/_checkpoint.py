"""Saves a checkpoint as a job would, resumes from it, and removes it. It runs as a process of its own."""

import os
import secrets
import sys
import time

import jax.numpy as jnp
from etils import epath

import reslice
from reslice.selftest._results import Result, failure


@reslice.elastic
def _take_a_step(run: reslice.Run) -> float:
    state = run.restore(lambda: jnp.zeros(1 << 20))
    run.commit(state := state + 1)
    return float(state.mean())


def _check(parent: str) -> Result:
    directory, began = f"{parent.rstrip('/')}/selftest-{secrets.token_hex(4)}", time.perf_counter()
    os.environ |= {"RESLICE_CHECKPOINT_DIRECTORY": directory, "RESLICE_LOG_LEVEL": "WARNING"}
    try:
        try:
            values = _take_a_step(), _take_a_step()
        finally:
            if (made := epath.Path(directory)).exists():
                made.rmtree()
    except Exception as error:
        return failure("checkpoint", str(error))
    if values != (1, 2):
        return failure("checkpoint", "the second run has not resumed from the first one's checkpoint")
    seconds = round(time.perf_counter() - began, 3)
    return Result(check="checkpoint", verdict="pass", detail=f"saved, resumed and removed in {parent}", seconds=seconds)


if __name__ == "__main__":
    with os.fdopen(int(sys.argv[2]), "w") as results:
        print(_check(sys.argv[1]).model_dump_json(), file=results)
