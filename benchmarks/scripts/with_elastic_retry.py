"""The model on stock pathwaysutils, with an Orbax checkpoint every so many steps, given as its second argument."""

import sys
from pathlib import Path

import jax
import model
import numpy as np
import orbax.checkpoint as ocp
import pathwaysutils
from pathwaysutils.elastic import manager

EVERY = int(sys.argv[2])
pathwaysutils.initialize()
elastic = manager.Manager()


@elastic.elastic_retry(minimum_slice_count=2, poll_interval=1)
def main() -> None:
    mesh = jax.sharding.Mesh(np.array(elastic.active_devices), "data")
    init = jax.jit(model.init, out_shardings=jax.NamedSharding(mesh, jax.P()))
    step, batch = (
        jax.jit(model.step, donate_argnums=0),
        jax.device_put(model.DATA, jax.NamedSharding(mesh, jax.P("data"))),
    )
    options = ocp.CheckpointManagerOptions(save_interval_steps=EVERY, max_to_keep=2, enable_async_checkpointing=False)
    with ocp.CheckpointManager(Path(sys.argv[1]).with_name("checkpoints"), options=options) as checkpoints:
        number = checkpoints.latest_step() or 0
        state = checkpoints.restore(number, args=ocp.args.StandardRestore(init.eval_shape())) if number else init()
        while True:
            state, _ = jax.block_until_ready(step(state, batch))
            number += 1
            model.record(sys.argv[1], number, elastic.active_slice_count)
            if number % EVERY == 0:
                checkpoints.save(number, args=ocp.args.StandardSave(state))
                if elastic.available_inactive_slices:
                    raise manager.ScaleUpSignalError


main()
