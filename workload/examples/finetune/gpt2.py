"""GPT-2 in plain JAX, with the parameter names of its safetensors file. Nothing here is particular to Reslice."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

Parameters = dict[str, jax.Array]


def zeros(config: dict[str, Any]) -> Parameters:
    width = config["n_embd"]
    shapes = {"wte": (config["vocab_size"], width), "wpe": (config["n_positions"], width), "ln_f": (width,)}
    block = {"ln_1": (width,), "attn.c_attn": (width, 3 * width), "attn.c_proj": (width, width)}
    block |= {"ln_2": (width,), "mlp.c_fc": (width, 4 * width), "mlp.c_proj": (4 * width, width)}
    shapes |= {f"h.{n}.{name}": shape for n in range(config["n_layer"]) for name, shape in block.items()}
    weights = {f"transformer.{name}.weight": jnp.zeros(shape) for name, shape in shapes.items()}
    biased = {name: shape for name, shape in shapes.items() if name not in ("wte", "wpe")}
    return weights | {f"transformer.{name}.bias": jnp.zeros(shape[-1]) for name, shape in biased.items()}


def loss(config: dict[str, Any], params: Parameters, tokens: jax.Array) -> jax.Array:
    """The mean cross-entropy of each token, given those before it."""

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ params[f"transformer.{name}.weight"] + params[f"transformer.{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x, epsilon=config["layer_norm_epsilon"])
        return x * params[f"transformer.{name}.weight"] + params[f"transformer.{name}.bias"]

    embedding, inputs = params["transformer.wte.weight"], tokens[:, :-1]
    x = embedding[inputs] + params["transformer.wpe.weight"][: inputs.shape[1]]
    for block in (f"h.{n}" for n in range(config["n_layer"])):
        x = jax.lax.with_sharding_constraint(x, PartitionSpec(("slice", "fsdp")))
        heads = dense(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x)).reshape(*inputs.shape, 3, config["n_head"], -1)
        query, key, value = jnp.unstack(heads, axis=2)
        x += dense(
            f"{block}.attn.c_proj", jax.nn.dot_product_attention(query, key, value, is_causal=True).reshape(x.shape)
        )
        x += dense(f"{block}.mlp.c_proj", jax.nn.gelu(dense(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))))
    logits = norm("ln_f", x) @ embedding.T
    return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]))
