"""Attention in linear memory: a block at a time, on one device or around a ring of them.

The softmax is accumulated with a running maximum and sum. Differentiating that loop would store
its accumulator once for each block, which is quadratic again, so the backward pass is written
out: it recomputes each block's weights from the saved log-sum-exp. Both passes leave out the
blocks that the mask hides; `schedule.py` has the loops.

Axes: b batch, q and k positions, g key heads, r query heads for each key head, d features.
An array that is cut into blocks has one more axis in front, which counts them.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from raytrain.errors import ConfigError
from raytrain.models.attention.mask import Mask
from raytrain.models.attention.schedule import Schedule, make_schedule, send_home, visit_pairs
from raytrain.models.layers import BATCH, axis_size, fit

Array = jax.Array
# Finite, so that a block in which a query sees nothing gives no NaN. What such a block adds is
# scaled to zero by the first block in which the query sees something; it always sees itself.
_MASKED = -1e30
_PADDING = jnp.iinfo(jnp.int32).min
_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


class _Place(NamedTuple):
    """Where each query or key is. Both are (batch, length)."""

    position: Array
    segment: Array


def blockwise(
    q: Array, k: Array, v: Array, segments: Array | None, *, mask: Mask, block_size: int
) -> Array:
    """Attention over blocks of queries and keys."""
    # A context axis splits the queries among devices. To cut them into blocks, XLA would gather
    # them, so they stay whole there and nothing is skipped. `ring` is made for such a mesh.
    schedule = make_schedule(mask, q.shape[1], block_size, cut_queries=axis_size("context") == 1)
    return _attend(schedule, q, k, v, _place(q, segments))


def ring(
    q: Array, k: Array, v: Array, segments: Array | None, *, mask: Mask, block_size: int
) -> Array:
    """Each device of the context axis keeps its queries, and passes its keys and values on."""
    if (size := axis_size("context")) == 1:
        return blockwise(q, k, v, segments, mask=mask, block_size=block_size)
    if q.shape[1] % size:
        raise ConfigError(
            f"model_parallel.context={size} does not divide the sequence length {q.shape[1]}, "
            "as 'ring' attention needs. Change either."
        )
    schedule = make_schedule(mask, q.shape[1] // size, block_size, ring_size=size)
    heads = fit(k.shape, BATCH, "context", "tensor", None)
    rows = fit(q.shape[:2], BATCH, "context")
    return jax.shard_map(
        functools.partial(_attend, schedule),
        in_specs=(heads, heads, heads, rows),
        out_specs=heads,
        check_vma=False,
    )(q, k, v, _place(q, segments))


def _place(q: Array, segments: Array | None) -> _Place:
    position = jnp.broadcast_to(jnp.arange(q.shape[1], dtype=jnp.int32), q.shape[:2])
    segment = jnp.zeros_like(position) if segments is None else segments.astype(jnp.int32)
    return _Place(position, segment)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(schedule: Schedule, q: Array, k: Array, v: Array, place: _Place) -> Array:
    return _forward(schedule, q, k, v, place)[0]


def _forward(schedule: Schedule, q: Array, k: Array, v: Array, place: _Place) -> tuple[Array, Any]:
    # The masks are the same in every layer, so JAX would lift them out of a scan over layers and
    # store those of all blocks: length x length for each head. This ties them to the layer.
    q, place = jax.lax.optimization_barrier((q, place))
    queries = _query_blocks(schedule, q, k)
    query_places = _place_blocks(place, schedule.query_block)

    def add_pair(sums: Any, keys: Any, i: Array, j: Array) -> tuple[Any, Any]:
        (top, total, out), query, here = _block((sums, queries, query_places), i)
        key, value, there = _block(keys, j)
        scores = _scores(schedule.mask, query, key, here, there)
        new_top = jnp.maximum(top, scores.max(-1))
        weights, shrink = jnp.exp(scores - new_top[..., None]), jnp.exp(top - new_top)
        added = _einsum("bgrqk,bkgd->bgrqd", weights.astype(v.dtype), value)
        new = (new_top, shrink * total + weights.sum(-1), shrink[..., None] * out + added)
        return _with_block(sums, i, new), keys

    zeros = jnp.zeros(queries.shape, jnp.float32)
    start = (zeros[..., 0] + _MASKED, zeros[..., 0], zeros)
    keys = _key_blocks(schedule, k, v, place)
    (top, total, out), _ = visit_pairs(schedule, add_pair, start, keys)
    result = _join_queries(out / total[..., None], q)
    return result, (q, k, v, place, result, top + jnp.log(total))


def _backward(schedule: Schedule, saved: Any, d_result: Array) -> tuple[Array, Array, Array, None]:
    q, k, v, place, result, log_totals = saved
    queries, d_outs, outs = (_query_blocks(schedule, x, k) for x in (q, d_result, result))
    means = _einsum("nbgrqd,nbgrqd->nbgrq", d_outs, outs)
    rows = (queries, _place_blocks(place, schedule.query_block), d_outs, means, log_totals)

    def add_pair(d_queries: Array, moving: Any, i: Array, j: Array) -> tuple[Array, Any]:
        (query, here, d_out, mean, log_total), d_query = _block((rows, d_queries), i)
        (key, value, there), (d_key, d_value) = _block(moving, j)
        weights = jnp.exp(_scores(schedule.mask, query, key, here, there) - log_total[..., None])
        d_weights = _einsum("bgrqd,bkgd->bgrqk", d_out, value)
        d_scores = (weights * (d_weights - mean[..., None]) * q.shape[-1] ** -0.5).astype(q.dtype)
        d_query += _einsum("bgrqk,bkgd->bgrqd", d_scores, key)
        d_key += _einsum("bgrqk,bgrqd->bkgd", d_scores, query)
        d_value += _einsum("bgrqk,bgrqd->bkgd", weights.astype(v.dtype), d_out)
        keys, d_keys = moving
        return _with_block(d_queries, i, d_query), (keys, _with_block(d_keys, j, (d_key, d_value)))

    # The gradients of keys and values go round the ring with them.
    keys = _key_blocks(schedule, k, v, place)
    zeros = _on_every_device(schedule, jnp.zeros(keys[0].shape, jnp.float32))
    start = jnp.zeros(queries.shape, jnp.float32)
    d_queries, (_, d_keys) = visit_pairs(schedule, add_pair, start, (keys, (zeros, zeros)))
    d_k, d_v = (_on_every_device(schedule, x) for x in send_home(schedule, d_keys))
    return _join_queries(d_queries, q), _join(d_k, k), _join(d_v, v), None


_attend.defvjp(_forward, _backward)


def _scores(mask: Mask, query: Array, key: Array, here: _Place, there: _Place) -> Array:
    visible = here.segment[:, :, None] == there.segment[:, None, :]
    visible &= mask.allows(here.position[:, :, None] - there.position[:, None, :])
    scores = _einsum("bgrqd,bkgd->bgrqk", query, key) * key.shape[-1] ** -0.5
    return jnp.where(visible[:, None, None], scores, _MASKED)


def _block(arrays: Any, index: Array) -> Any:
    """One block of each array."""
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, index, keepdims=False), arrays)


def _with_block(arrays: Any, index: Array, blocks: Any) -> Any:
    """The arrays, each with one block replaced."""
    replace = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
    return jax.tree.map(replace, arrays, blocks)


def _cut(x: Array, size: int, fill: int = 0) -> Array:
    """(batch, length, ...) as (blocks, batch, size, ...), with the last block padded."""
    batch, length, *rest = x.shape
    count = -(-length // size)
    widths = [(0, 0), (0, count * size - length)] + [(0, 0)] * len(rest)
    padded = jnp.pad(x, widths, constant_values=fill)
    return jnp.moveaxis(padded.reshape(batch, count, size, *rest), 1, 0)


def _join(blocks: Array, like: Array) -> Array:
    """The reverse of `_cut`, with the shape and type of `like`."""
    batch, length, *rest = like.shape
    return jnp.moveaxis(blocks, 0, 1).reshape(batch, -1, *rest)[:, :length].astype(like.dtype)


def _place_blocks(place: _Place, size: int) -> _Place:
    return _Place(_cut(place.position, size), _cut(place.segment, size, _PADDING))


def _key_blocks(schedule: Schedule, k: Array, v: Array, place: _Place) -> Any:
    size = schedule.key_block
    blocks = (_cut(k, size), _cut(v, size), _place_blocks(place, size))
    return jax.tree.map(functools.partial(_on_every_device, schedule), blocks)


def _on_every_device(schedule: Schedule, blocks: Array) -> Array:
    """Keep a context axis from splitting the blocks, or XLA gathers them anew for each pair."""
    if schedule.ring_size > 1 or axis_size("context") == 1:
        return blocks
    free = PartitionSpec.UNCONSTRAINED
    spec = PartitionSpec(None, free, None, *[free] * (blocks.ndim - 3))
    return jax.lax.with_sharding_constraint(blocks, spec)


def _query_blocks(schedule: Schedule, x: Array, k: Array) -> Array:
    """An array like the queries as blocks of (b, g, r, q, d)."""
    batch, length, heads, dim = x.shape
    by_key_head = x.reshape(batch, length, k.shape[2], heads // k.shape[2], dim)
    return jnp.moveaxis(_cut(by_key_head, schedule.query_block), 2, 4)


def _join_queries(blocks: Array, like: Array) -> Array:
    return _join(jnp.moveaxis(blocks, 4, 2), like)
