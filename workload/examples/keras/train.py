"""Keras's `model.fit` on Reslice. Run it with KERAS_BACKEND=jax."""

import sys
from collections.abc import Iterator
from typing import Any

import jax
import keras
import numpy as np
from jax.experimental.multihost_utils import global_array_to_host_local_array
from jax.sharding import Mesh, PartitionSpec

import reslice

STEPS, BATCH = int(sys.argv[1]) if len(sys.argv) > 1 else 2000, 192


def make_model() -> keras.Model:
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(64, "gelu"), keras.layers.BatchNormalization(), keras.layers.Dropout(0.1)]
    model = keras.Sequential([keras.Input((2,)), *hidden, keras.layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.AdamW(1e-3), "sparse_categorical_crossentropy")
    model.optimizer.build(model.trainable_variables)
    return model


def spirals(step: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(step)
    arm, turn = random.integers(3, size=BATCH), random.uniform(0, 6, BATCH)
    angle = turn + 2 * np.pi * arm / 3
    return np.stack([turn * np.cos(angle), turn * np.sin(angle)], axis=1), arm


def own_rows(run: reslice.Run) -> Iterator[Any]:
    """`fit` reads ahead, so each batch is made from its step's number. It takes only this host's rows."""
    for step in range(run.step, STEPS):
        batch = run.shard(spirals(step))
        yield jax.device_get(global_array_to_host_local_array(batch, run.mesh, PartitionSpec("batch")))


def make_mesh(slices: list[list[jax.Device]]) -> Mesh:
    return Mesh(np.concatenate(slices), ("batch",))


@reslice.elastic(mesh=make_mesh)
def main(run: reslice.Run) -> None:
    keras.utils.clear_session()  # So that the layers get the same names each time.
    keras.distribution.set_distribution(
        keras.distribution.DataParallel(devices=list(run.mesh.devices), auto_shard_dataset=False)
    )
    model = make_model()
    variables = {variable.path: variable for variable in (*model.variables, *model.optimizer.variables)}

    def values() -> dict[str, jax.Array]:
        return {path: variable.value for path, variable in variables.items()}

    def commit(_batch: int, logs: dict[str, float]) -> None:
        model.state_sync()
        model.reset_metrics()  # Otherwise the loss is a mean over the steps since the last resize.
        run.commit(values(), loss=logs["loss"])

    initial = jax.device_get(values())
    for path, value in run.restore(lambda: initial).items():
        variables[path].assign(value)
    if run.step < STEPS:
        callback = keras.callbacks.LambdaCallback(on_train_batch_end=commit)
        model.fit(own_rows(run), steps_per_epoch=STEPS - run.step, callbacks=[callback], shuffle=False, verbose=0)


if __name__ == "__main__":
    main()
