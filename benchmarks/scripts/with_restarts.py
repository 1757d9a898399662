"""The model on stock multi-controller JAX: one process of a world that restores from Orbax, or saves to it."""

import sys

import jax
import model
import numpy as np
import orbax.checkpoint as ocp

log, checkpoint, port, size, rank = sys.argv[1:]
address = f"127.0.0.1:{port}"
jax.distributed.initialize(
    address, int(size), int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
)
mesh = jax.sharding.Mesh(np.array(jax.devices()), "data")
replicated = jax.NamedSharding(mesh, jax.P())
with ocp.StandardCheckpointer() as checkpointer:
    if int(size) == 3:
        checkpointer.save(checkpoint, state := jax.jit(model.init, out_shardings=replicated)())
    else:
        state = checkpointer.restore(checkpoint, jax.jit(model.init, out_shardings=replicated).eval_shape())
batch = jax.make_array_from_callback(model.DATA.shape, jax.NamedSharding(mesh, jax.P("data")), model.DATA.__getitem__)
jax.block_until_ready(jax.jit(model.step, donate_argnums=0)(state, batch))
if rank == "0":
    model.record(log, 1, int(size))
