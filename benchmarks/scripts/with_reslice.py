"""The model on Reslice."""

import sys

import jax
import model

import reslice


@reslice.elastic
def main(run: reslice.Run) -> None:
    state = run.restore(model.init)
    step = run.jit(model.step, donate_argnums=0)
    for batch in run.batches(model.DATA, global_batch=model.BATCH, steps=10**9):
        state, loss = jax.block_until_ready(step(state, batch))
        run.commit(state, loss=loss)
        if run.is_leader:
            model.record(sys.argv[1], run.step, run.slice_count)


main()
