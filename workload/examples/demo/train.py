"""A small byte-level transformer that learns from Python's own documentation."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import reslice

CONTEXT, WIDTH, LAYERS, BATCH = 32, 64, 2, 24


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(256, WIDTH)(tokens) + nn.Embed(CONTEXT, WIDTH)(jnp.arange(CONTEXT))
        for _ in range(LAYERS):
            x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(256)(nn.LayerNorm()(x))


def passages() -> np.ndarray:
    text = np.frombuffer(" ".join("".join(topics.values()).split()).encode(), np.uint8)
    rows = text[: len(text) // (CONTEXT + 1) * (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
    return np.random.default_rng(0).permutation(rows).astype(np.int32)


model, optimizer = Transformer(), optax.adamw(1e-3)


def init_state() -> tuple[Any, Any]:
    params = model.init(jax.random.key(0), jnp.zeros((1, CONTEXT), jnp.int32))
    return params, optimizer.init(params)


def loss_fn(params: Any, rows: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, rows[:, :-1]), rows[:, 1:])


def step(state: tuple[Any, Any], batch: jax.Array) -> tuple[tuple[Any, Any], jax.Array]:
    params, opt_state = state
    loss, grads = jax.value_and_grad(lambda params: loss_fn(params, batch).mean())(params)
    updates, opt_state = optimizer.update(grads, opt_state, params)
    return (optax.apply_updates(params, updates), opt_state), loss


@reslice.elastic
def main(run: reslice.Run, steps: int, losses: Path | None, until: Path | None) -> None:
    state = run.restore(init_state)
    train_step = run.jit(step, donate_argnums=0)
    for batch in run.batches(passages(), global_batch=BATCH, steps=steps):
        state, loss = train_step(state, batch)
        if losses:  # On every host, since the others may finish a step that the leader does not live to log.
            with losses.open("a") as log:
                log.write(f"{run.step + 1} {float(loss)}\n")
        run.commit(state, loss=loss)
        if run.is_leader and run.step % 50 == 0:
            print(f"step {run.step}: loss {loss:.4f} on {run.slice_count} slices")
        if until and until.exists() and run.step >= int(until.read_text()):
            break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--losses", type=Path, help="append each step's loss to this file")
    parser.add_argument("--until", type=Path, help="once this file exists, stop at the step that it names")
    main(**vars(parser.parse_args()))
