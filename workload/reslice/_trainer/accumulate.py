"""Gradient accumulation whose result does not depend on the number of slices."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from reslice._host.errors import ResliceError
from reslice._trainer.auxiliary import Auxiliary
from reslice._trainer.data.batches import batch_axes
from reslice._trainer.mesh import slice_axis, state_is_sharded

Sums = tuple[jax.Array, Any, Any]
"""The sums of the weighted losses, of the weights and their magnitudes, and of the gradients."""


def accumulate(
    loss_fn: Callable[..., Any],
    *,
    microbatch: int,
    has_aux: bool = False,
    exact: bool = False,
    axes: Sequence[str] | None = None,
) -> Callable[..., tuple[Any, Any]]:
    """Like `jax.value_and_grad` of the weighted mean loss, with `microbatch` rows on a device at a time.

    `loss_fn(params, rows)` returns one loss per example, or `(losses, weights)` to weight by token. The result
    is called as `(params, batch, key=None, weights=None)`, inside a jitted step. `weights` are those of
    `run.batches(pad=True)`. With a `key`, `loss_fn` gets a third argument: a key for that microbatch. A loss of
    weight 0 is left out even if it is NaN, and a batch whose weights are all 0 has a loss and gradients of 0.

    With `has_aux`, `loss_fn` returns a pair of that and `aux`, and the result is `((loss, aux), grads)`. A leaf of
    `aux` that has the rows on its first side comes back for the whole batch. Any other must be a mean, either over
    the rows or with the weights of the loss.

    Microbatch m is always rows m × `microbatch` onward; a smaller job just takes more turns. With `exact` the
    microbatches are also added in order, which makes the result the same bit for bit at every size. Each
    device then holds the whole model while it computes. `axes` is as for `run.batches`.

        loss, grads = reslice.accumulate(loss_fn, microbatch=8)(params, batch, key, weights)
    """
    if microbatch < 1:
        raise ResliceError(f"accumulate: microbatch must be at least 1, not {microbatch}")

    def value_and_grad(
        params: Any, batch: Any, key: jax.Array | None = None, weights: jax.Array | None = None
    ) -> tuple[Any, Any]:
        if not jax.sharding.get_abstract_mesh().explicit_axes:
            return on_auto_axes(params, batch, key, weights)
        specs = P(), jax.tree.map(lambda leaf: jax.typeof(leaf).sharding.spec, params)
        result: tuple[Any, Any] = jax.sharding.auto_axes(on_auto_axes, out_sharding=specs)(params, batch, key, weights)
        return result

    def on_auto_axes(params: Any, batch: Any, key: jax.Array | None, weights: jax.Array | None) -> tuple[Any, Any]:
        def call(params: Any, number: Any, rows: Any) -> Any:
            result = loss_fn(params, rows, *([] if key is None else [jax.random.fold_in(key, number)]))
            if has_aux and not (isinstance(result, tuple) and len(result) == 2):
                raise ResliceError(
                    "accumulate: with has_aux, loss_fn returns (losses, aux) or ((losses, weights), aux)"
                )
            return result if has_aux else (result, None)

        def weighted(params: Any, work: Any, *, weights_alone: bool = False) -> Any:
            rows, row_weights, number = work
            result, aux = call(params, number, rows)
            losses, weights = _weigh(result, row_weights)
            weights = _noting_derivative(weights, lambda: weights_are_learned.append(True))
            if auxiliary:
                aux = auxiliary.of_microbatch(aux, lambda row: call(params, number, row)[1], rows)
                aux = aux, row_weights.astype(weights.dtype), weights.reshape(microbatch, -1).sum(1)
            total = jnp.sum(weights if weights_alone else losses * weights)
            return total, ((weights.sum(), jnp.abs(weights).sum()), aux)

        count, weights_are_learned, auxiliary = len(jax.tree.leaves(batch)[0]), list[bool](), None
        if has_aux:
            padded = weights is not None or count % microbatch > 0
            auxiliary = Auxiliary(lambda rows: call(params, 0, rows)[1], batch, microbatch, padded=padded)
        names = batch_axes(jax.sharding.get_abstract_mesh(), None if exact else axes)
        work = _to_microbatches(batch, weights, microbatch, names, in_order=exact)
        summing = _sum_in_order if exact else _sum_at_each_turn if state_is_sharded.get() else _sum_in_any_order
        (total, (weight, magnitude), grads), aux = summing(weighted, params, work, names)
        weight = jnp.where(magnitude == 0, 1, weight)
        loss = total / weight
        if weights_are_learned:  # The divisor then has a gradient too.
            (_, _, of_weight), _ = summing(partial(weighted, weights_alone=True), params, work, names)
            grads = jax.tree.map(lambda grad, other: grad - loss * other, grads, of_weight)
        grads = jax.tree.map(lambda grad, like: (grad / weight).astype(jnp.result_type(like)), grads, params)
        aux = jax.tree.map(lambda array: (array if exact else array.swapaxes(0, 1)).reshape(-1, *array.shape[3:]), aux)
        grads, aux = _kept_whole((grads, aux), names) if exact else (grads, aux)
        return ((loss, auxiliary.of_batch(aux[0], count, *aux[1:])) if auxiliary else loss), grads

    return value_and_grad


def _noting_derivative(value: jax.Array, note: Callable[[], None]) -> jax.Array:
    """JAX calls a custom rule only for a value that depends on what is being differentiated."""

    def rule(primals: Any, tangents: Any) -> Any:
        note()
        return primals[0], tangents[0]

    identity = jax.custom_jvp(lambda array: array)
    identity.defjvp(rule)
    same: jax.Array = identity(value)
    return same


def _kept_whole(grads: Any, names: tuple[str, ...]) -> Any:
    """Keeps the optimizer's sharding from reaching back into the gradients, where it would change the rounding.

    The compiler would sum a global norm shard by shard, and merge two divisions only if no slicing is between them.
    """
    grads = jax.lax.optimization_barrier(grads)
    return jax.lax.with_sharding_constraint(grads, P()) if names else grads


def _weigh(result: Any, row_weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the losses, and weights of the same shape."""
    if isinstance(result, tuple) and (len(result) != 2 or not jax.tree_util.all_leaves(result)):
        raise ResliceError("accumulate: loss_fn must return losses or (losses, weights); for more, pass has_aux=True")
    losses, weights = result if isinstance(result, tuple) else (result, 1)
    if jnp.shape(losses)[:1] != row_weights.shape:
        raise ResliceError(
            f"accumulate: loss_fn must return a loss for each of its {len(row_weights)} rows, not their mean;"
            f" it returned the shape {jnp.shape(losses)}"
        )
    sizes = zip(jnp.shape(weights)[::-1], losses.shape[::-1], strict=False)
    if jnp.ndim(weights) > losses.ndim or any(size not in (1, wanted) for size, wanted in sizes):
        raise ResliceError(
            f"accumulate: loss_fn returned weights of the shape {jnp.shape(weights)} for losses of the shape"
            f" {losses.shape}. They must broadcast, so write a weight for each row as weights[:, None]"
        )
    per_row = row_weights.reshape(-1, *[1] * (losses.ndim - 1))
    per_row = per_row.astype(jnp.promote_types(losses.dtype, jnp.float32))
    # The scale keeps a float16 gradient as small as that of a mean. It is a power of two, so it rounds nothing.
    scale = 2.0 ** -(losses.size - 1).bit_length()
    weights = jnp.broadcast_to(jnp.where(per_row == 0, 0, per_row * weights * scale), losses.shape)
    return jnp.where((weights == 0) & ~jnp.isfinite(losses), 0, losses), weights


def _devices(names: tuple[str, ...]) -> int:
    return math.prod(jax.sharding.get_abstract_mesh().shape[name] for name in names)


def _to_microbatches(
    batch: Any, weights: jax.Array | None, size: int, names: tuple[str, ...], *, in_order: bool
) -> Any:
    """Rows, weights and microbatch numbers, each shaped [turn, device, ...]."""
    devices, count = _devices(names), len(jax.tree.leaves(batch)[0])
    turns = -(-count // (size * devices))
    extra = turns * devices * size - count

    def split(array: jax.Array, mode: str) -> jax.Array:
        padded = jnp.pad(array, [(0, extra)] + [(0, 0)] * (array.ndim - 1), mode) if extra else array
        return padded.reshape(turns * devices, size, *array.shape[1:])

    def assign(array: jax.Array) -> jax.Array:
        # In order, one turn holds consecutive microbatches. Otherwise each device keeps the rows that it has.
        rest = array.shape[1:]
        assigned = (
            array.reshape(turns, devices, *rest) if in_order else array.reshape(devices, turns, *rest).swapaxes(0, 1)
        )
        return jax.lax.with_sharding_constraint(assigned, P(None, names)) if names else assigned

    weights = jnp.ones(count) if weights is None else weights
    rows = jax.tree.map(lambda array: split(array, "edge"), batch)
    return jax.tree.map(assign, (rows, split(weights, "constant"), jnp.arange(turns * devices)))


def _sums(weighted: Callable[..., Any], params: Any, work: Any) -> tuple[Sums, Any]:
    (loss, (weight, aux)), grads = jax.value_and_grad(weighted, has_aux=True)(params, work)
    return jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), (loss, weight, grads)), aux


def _scan_sum(add_turn: Callable[[Any, Any], Any], turn: Callable[[Any], Any], work: Any) -> tuple[Any, Any]:
    """Each turn also gives auxiliary results, which are stacked. Like `work`, they are shaped [turn, device, ...]."""

    def add(total: Any, part: Any) -> Any:
        sums, aux = turn(part)
        return jax.tree.map(add_turn, total, sums), aux

    shapes, _ = jax.eval_shape(lambda: turn(jax.tree.map(lambda array: array[0], work)))
    return jax.lax.scan(add, jax.tree.map(lambda shaped: jnp.zeros(shaped.shape[1:], shaped.dtype), shapes), work)


def _over_devices(weighted: Callable[..., Any], params: Any, part: Any) -> Any:
    losses, (weights, aux) = jax.vmap(weighted, (None, 0))(params, part)
    return losses.sum(), (jax.tree.map(jnp.sum, weights), aux)


def _sharded_like(array: jax.Array, like: jax.Array) -> jax.Array:
    """The compiler gives the operands of a `where` one sharding, and only later finds that this one does nothing."""
    return jnp.where(True, array, like)


def _sum_at_each_turn(weighted: Callable[..., Any], params: Any, work: Any, _: tuple[str, ...]) -> tuple[Sums, Any]:
    """The running sum is sharded as the parameters are. No slice may have room for a whole gradient of its own."""

    def turn(part: Any) -> Any:
        (loss, weight, grads), aux = _sums(partial(_over_devices, weighted), params, part)
        grads = jax.tree.map(_sharded_like, grads, params)
        return jax.tree.map(lambda array: array[None], (loss, weight, grads)), aux

    return _scan_sum(lambda total, new: total + new[0], turn, work)


def _sum_in_any_order(weighted: Callable[..., Any], params: Any, work: Any, names: tuple[str, ...]) -> tuple[Sums, Any]:
    """Each slice sums its own turns, so gradients cross the slow links between slices only once."""
    axis = slice_axis.get()
    slices = axis.count(jax.sharding.get_abstract_mesh()) if axis.name in names else 1

    def turn(part: Any) -> Any:
        by_slice = jax.tree.map(lambda array: array.reshape(slices, -1, *array.shape[1:]), part)
        sums, aux = jax.vmap(lambda own: _sums(partial(_over_devices, weighted), params, own))(by_slice)
        aux = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), aux)
        return jax.tree.map(lambda array: _on_own_slice(array, names)[None], sums), aux

    totals, aux = _scan_sum(lambda total, new: total + new[0], turn, work)
    return jax.tree.map(lambda total: total.sum(0), totals), aux


def _on_own_slice(array: jax.Array, names: tuple[str, ...]) -> jax.Array:
    axis = slice_axis.get()
    can_name_slices = axis.name in names and axis.inner == 1  # No spec can name a part of an axis.
    spec = P(axis.name, *[P.UNCONSTRAINED] * (array.ndim - 1))
    return jax.lax.with_sharding_constraint(array, spec) if can_name_slices else array


def _sum_in_order(weighted: Callable[..., Any], params: Any, work: Any, names: tuple[str, ...]) -> tuple[Sums, Any]:
    """Each device owns a piece of every gradient, and adds that piece of each microbatch's in turn."""
    devices = _devices(names)

    def scatter(array: jax.Array) -> jax.Array:
        pieces = jnp.pad(array.ravel(), (0, -array.size % devices)).reshape(devices, -1)
        return jax.lax.all_to_all(pieces, names, 0, 0) if devices > 1 else pieces

    def gather(piece: jax.Array, like: Any) -> jax.Array:
        whole = jax.lax.all_gather(piece, names, tiled=True) if devices > 1 else piece
        return whole[: math.prod(jnp.shape(like))].reshape(jnp.shape(like))

    def on_device(params: Any, work: Any) -> Any:
        def turn(part: Any) -> Any:
            # The barriers keep the compiler from fusing a microbatch with what surrounds it at this size.
            inputs = jax.lax.optimization_barrier((params, jax.tree.map(lambda array: array[0], part)))
            sums, aux = jax.lax.optimization_barrier(_sums(weighted, *inputs))
            return jax.tree.map(scatter, sums), jax.tree.map(lambda array: array[None], aux)

        def add(total: jax.Array, pieces: jax.Array) -> jax.Array:
            return jax.lax.scan(lambda so_far, piece: (so_far + piece, None), total, pieces, unroll=8)[0]

        pieces, aux = _scan_sum(add, turn, work)
        return jax.tree.map(gather, pieces, (0.0, (0.0, 0.0), params)), aux

    if names:
        specs = P(), P(None, names)
        on_device = jax.shard_map(on_device, in_specs=specs, out_specs=specs, check_vma=False)
    result: tuple[Sums, Any] = jax.lax.optimization_barrier(on_device(params, work))
    return result
