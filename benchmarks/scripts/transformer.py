"""A 12-layer Flax transformer with AdamW on Reslice: 29 MB of state, in 591 leaves."""

import sys
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from model import record

import reslice

CONTEXT, WIDTH, LAYERS, BATCH = 32, 128, 12, 12
DATA = np.random.default_rng(0).integers(256, size=(BATCH, CONTEXT + 1), dtype=np.int32)


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(256, WIDTH)(tokens) + nn.Embed(CONTEXT, WIDTH)(jnp.arange(CONTEXT))
        for _ in range(LAYERS):
            x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(256)(nn.LayerNorm()(x))


network, optimizer = Transformer(), optax.adamw(1e-4)


def init() -> tuple[Any, Any]:
    params = network.init(jax.random.key(0), jnp.zeros((1, CONTEXT), jnp.int32))
    return params, optimizer.init(params)


def step(state: tuple[Any, Any], batch: jax.Array) -> tuple[tuple[Any, Any], jax.Array]:
    def loss_of(params: Any) -> jax.Array:
        logits = network.apply(params, batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    loss, grads = jax.value_and_grad(loss_of)(state[0])
    updates, opt_state = optimizer.update(grads, state[1], state[0])
    return (optax.apply_updates(state[0], updates), opt_state), loss


@reslice.elastic
def main(run: reslice.Run) -> None:
    state = run.restore(init)
    train_step = run.jit(step, donate_argnums=0)
    for batch in run.batches(DATA, global_batch=BATCH, steps=10**9):
        state, loss = jax.block_until_ready(train_step(state, batch))
        run.commit(state, loss=loss)
        if run.is_leader:
            record(sys.argv[1], run.step, run.slice_count)


main()
