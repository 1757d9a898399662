"""The model on stock pathwaysutils, with Orbax's Snapshotter every 10 steps."""

import sys

import jax
import model
import numpy as np
import pathwaysutils
from orbax.checkpoint.experimental.v1.training.pathways import Snapshotter
from pathwaysutils.elastic import manager

pathwaysutils.initialize()
elastic, snapshotter = manager.Manager(), Snapshotter()


@elastic.elastic_retry(minimum_slice_count=2, poll_interval=1)
def main() -> None:
    mesh = jax.sharding.Mesh(
        np.array(elastic.active_devices).reshape(elastic.active_slice_count, -1), ("slice", "data")
    )
    init = jax.jit(model.init, out_shardings=jax.NamedSharding(mesh, jax.P()))
    step = jax.jit(model.step, donate_argnums=0)
    batch = jax.device_put(model.DATA, jax.NamedSharding(mesh, jax.P(mesh.axis_names)))
    snapshotter.join()
    number = snapshotter.latest.step if snapshotter.latest else 0
    state = snapshotter.load(init.eval_shape()) if number else init()
    while True:
        state, _ = jax.block_until_ready(step(state, batch))
        number += 1
        model.record(sys.argv[1], number, elastic.active_slice_count)
        if number % 10 == 0:
            snapshotter.save(number, state)
            if elastic.available_inactive_slices:
                raise manager.ScaleUpSignalError


main()
