"""Times the model's gradient with and without `exact`, with 64 rows to a microbatch."""

import jax
import jax.numpy as jnp

import reslice
from benchmarks.figures import medians


def loss_fn(params: list[jax.Array], x: jax.Array) -> jax.Array:
    for weights in params:
        x = jnp.tanh(x @ weights)
    return (x**2).mean(1)


jax.config.update("jax_num_cpu_devices", 4)
with jax.set_mesh(jax.make_mesh((4,), ("slice",), (jax.sharding.AxisType.Auto,))):
    params = [jnp.eye(1024)] * 4
    for turns in (1, 4):
        batch = jax.device_put(jnp.ones((turns * 4 * 64, 1024)), jax.P("slice"))
        steps = [jax.jit(reslice.accumulate(loss_fn, microbatch=64, exact=exact)) for exact in (False, True)]
        print(turns, *medians(*(lambda f=f, batch=batch: jax.block_until_ready(f(params, batch)) for f in steps)))
