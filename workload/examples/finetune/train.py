"""Fine-tunes DistilGPT2 on a text file, with its state sharded across slices."""

import argparse
import json
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gpt2
import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
from etils import epath
from huggingface_hub import hf_hub_download
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import PartitionSpec
from tensorboardX import SummaryWriter
from tokenizers import Tokenizer

import reslice

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=epath.Path, help="a UTF-8 text file")
parser.add_argument("output", type=epath.Path, help="a directory for the metrics, the profile and the weights")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a directory")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--batch", type=int, default=12, help="rows in the global batch; as many are held out")
parser.add_argument("--length", type=int, default=128, help="tokens in a row")
parser.add_argument("--evaluate-every", type=int, default=100)
parser.add_argument("--profile-step", type=int, default=5)
args = parser.parse_args()
optimizer = optax.adamw(5e-5)


class State(NamedTuple):
    params: gpt2.Parameters
    moments: optax.OptState
    best: jax.Array


def model_file(name: str) -> str:
    return str(Path(args.model, name)) if Path(args.model).is_dir() else hf_hub_download(args.model, name)


def read_rows() -> np.ndarray:
    tokens = Tokenizer.from_file(model_file("tokenizer.json")).encode(args.text.read_text()).ids
    if len(tokens) < (needed := 2 * args.batch * args.length):
        parser.error(f"{args.text} has {len(tokens)} tokens, but a batch to train on and one to hold out take {needed}")
    return np.reshape(tokens[: len(tokens) // args.length * args.length], (-1, args.length))


def init(config: dict[str, Any]) -> State:
    params = gpt2.zeros(config)
    return State(params, optimizer.init(params), best=jnp.float32(jnp.inf))


def specs(shapes: State) -> Any:
    def along_last_side(leaf: jax.ShapeDtypeStruct) -> PartitionSpec:
        return PartitionSpec(*[None] * (leaf.ndim - 1), ("slice", "fsdp")) if leaf.ndim else PartitionSpec()

    return jax.tree.map(along_last_side, shapes)


def load(shapes: State) -> State:
    weights = safetensors.safe_open(model_file("model.safetensors"), "numpy")
    return shapes._replace(params={name: weights.get_slice(name) for name in shapes.params})


def step(config: dict[str, Any], state: State, batch: jax.Array) -> tuple[State, jax.Array]:
    loss, grads = jax.value_and_grad(partial(gpt2.loss, config))(state.params, batch)
    updates, moments = optimizer.update(grads, state.moments, state.params)
    state = State(optax.apply_updates(state.params, updates), moments, state.best)
    return jax.lax.with_sharding_constraint(state, specs(state)), loss


def export(run: reslice.Run, state: State) -> None:
    with run.phase("export"):
        weights = process_allgather(state.params, tiled=True)
        if run.is_leader:
            (args.output / "model.safetensors").write_bytes(safetensors.numpy.save(weights))


@reslice.elastic(mesh={"fsdp": -1})
def main(run: reslice.Run) -> None:
    config, rows = json.loads(Path(model_file("config.json")).read_bytes()), read_rows()
    held_out, dataset = rows[: args.batch], grain.MapDataset.source(rows[args.batch :])
    epoch_steps = len(dataset) // args.batch
    state = run.restore(partial(init, config), specs, warm_start=load)
    train_step, eval_step = run.jit(partial(step, config), donate_argnums=0), jax.jit(partial(gpt2.loss, config))

    def evaluate(state: State) -> State:
        with run.phase("eval", timeout=1800):
            score = eval_step(state.params, run.shard(held_out))
            writer.add_scalar("eval_loss", float(score), run.step)
            if score < state.best:
                run.checkpoint("best")
        return state._replace(best=jnp.minimum(state.best, score))

    with SummaryWriter(str(args.output), write_to_disk=run.is_leader, purge_step=run.step + 1) as writer:
        for epoch in range(args.epochs):
            shuffled, last_step = dataset.shuffle(seed=epoch), (epoch + 1) * epoch_steps
            for batch in run.batches(shuffled, global_batch=args.batch, steps=last_step):
                if run.step and run.step % args.evaluate_every == 0:
                    state = evaluate(state)
                profiled = run.is_leader and run.step == args.profile_step
                with jax.profiler.trace(str(args.output)) if profiled else nullcontext():
                    state, loss = jax.block_until_ready(train_step(state, batch))
                writer.add_scalar("loss", float(loss), run.step + 1)
                writer.flush()
                run.commit(state, loss=loss)
        evaluate(state)
    export(run, state)


if __name__ == "__main__":
    main()
