"""Takes turns between the SDK's loop and a plain one, in one trainer, and writes the median step time of each."""

import json
import statistics
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import reslice

DATA = np.random.default_rng(0).normal(size=(4096, 512)).astype(np.float32)
BATCH, STEP_SECONDS, BLOCK, BLOCKS = 256, 0.05, 4, 120


def step(
    weights: list[jax.Array], batch: jax.Array, key: jax.Array, repeats: jax.Array
) -> tuple[list[jax.Array], jax.Array]:
    x = jax.lax.fori_loop(0, repeats, lambda _, x: jnp.tanh(x @ weights[0]), batch + jax.random.uniform(key))
    return [w + 1e-9 * x[0, 0] for w in weights], x.mean()


@reslice.elastic
def main(run: reslice.Run) -> None:
    state = run.restore(lambda: [jnp.eye(512), *[jnp.zeros(64)] * 100])
    plain_step, sdk_step = jax.jit(step, donate_argnums=0), run.jit(step, donate_argnums=0)
    sharding, key = jax.NamedSharding(run.mesh, jax.P(run.mesh.axis_names)), jax.random.key(0)
    batches, repeats = run.batches(DATA, global_batch=BATCH, steps=10**9), jnp.int32(20)
    times: dict[str, list[float]] = {"plain": [], "sdk": []}
    for block in range(BLOCKS):
        started = time.perf_counter()
        for number in range(BLOCK):
            batch = jax.device_put(DATA[number * BATCH :][:BATCH], sharding)
            state, loss = plain_step(state, batch, jax.random.fold_in(key, number), repeats)
        loss.block_until_ready()
        middle = time.perf_counter()
        for _ in range(BLOCK):
            state, loss = sdk_step(state, next(batches), run.key(), repeats)
            run.commit(state, loss=loss)
        loss.block_until_ready()
        times["plain"].append((middle - started) / BLOCK)
        times["sdk"].append((time.perf_counter() - middle) / BLOCK)
        if 0 < block < 10:  # Tunes the work to a step of 50 ms.
            repeats = jnp.int32(max(1, round(int(repeats) * STEP_SECONDS / times["plain"][-1])))
    ratios = [sdk / plain for sdk, plain in zip(times["sdk"][10:], times["plain"][10:], strict=True)]
    Path(sys.argv[1]).write_text(json.dumps([statistics.median(times["plain"][10:]), statistics.median(ratios)]))


main()
