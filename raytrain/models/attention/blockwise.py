"""Attention in linear memory: a block of keys at a time, on one device or around a ring of them.

The softmax is accumulated with a running maximum and sum. Differentiating that loop would store
its accumulator once for each block, which is quadratic again, so the backward pass is written
out: it recomputes each block's weights from the saved log-sum-exp.

Axes: b batch, q and k positions, g key heads, r query heads for each key head, d features.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from raytrain.errors import ConfigError
from raytrain.models.attention.mask import Mask
from raytrain.models.layers import BATCH, axis_size, fit

Array = jax.Array
# Finite, so that a block in which a query sees nothing gives no NaN. What such a block adds is
# scaled to zero by the first block in which the query sees something; it always sees itself.
_MASKED = -1e30
_PADDING = jnp.iinfo(jnp.int32).min
_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


class _Options(NamedTuple):
    mask: Mask
    block_size: int
    ring_size: int


class _Place(NamedTuple):
    """Where each query or key is. Both are (batch, length)."""

    position: Array
    segment: Array


def blockwise(
    q: Array, k: Array, v: Array, segments: Array | None, *, mask: Mask, block_size: int
) -> Array:
    """Attention over blocks of keys."""
    return _attend(_Options(mask, block_size, 1), q, k, v, _place(q, segments))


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
    heads = fit(k.shape, BATCH, "context", "tensor", None)
    rows = fit(q.shape[:2], BATCH, "context")
    return jax.shard_map(
        functools.partial(_attend, _Options(mask, block_size, size)),
        in_specs=(heads, heads, heads, rows),
        out_specs=heads,
        check_vma=False,
    )(q, k, v, _place(q, segments))


def _place(q: Array, segments: Array | None) -> _Place:
    position = jnp.broadcast_to(jnp.arange(q.shape[1], dtype=jnp.int32), q.shape[:2])
    segment = jnp.zeros_like(position) if segments is None else segments.astype(jnp.int32)
    return _Place(position, segment)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options: _Options, q: Array, k: Array, v: Array, place: _Place) -> Array:
    return _forward(options, q, k, v, place)[0]


def _forward(options: _Options, q: Array, k: Array, v: Array, place: _Place) -> tuple[Array, Any]:
    # The masks are the same in every layer, so JAX would lift them out of a scan over layers and
    # store those of all blocks: length x length for each head. This ties them to the layer.
    q, place = jax.lax.optimization_barrier((q, place))
    queries = _by_key_head(q, k)

    def add_block(sums: Any, block: Any) -> tuple[Any, None]:
        (top, total, out), (k, v, key_place) = sums, block
        scores = _scores(options, queries, k, place, key_place)
        new_top = jnp.maximum(top, scores.max(-1))
        weights, shrink = jnp.exp(scores - new_top[..., None]), jnp.exp(top - new_top)
        out = shrink[..., None] * out + _einsum("bgrqk,bkgd->bgrqd", weights.astype(v.dtype), v)
        return (new_top, shrink * total + weights.sum(-1), out), None

    def visit(sums: Any, blocks: Any) -> tuple[Any, Any]:
        return jax.lax.scan(add_block, sums, blocks)[0], blocks

    zeros = jnp.zeros(queries.shape, jnp.float32)
    start = (zeros[..., 0] + _MASKED, zeros[..., 0], zeros)
    (top, total, out), _ = _around(options, visit, start, _key_blocks(options, k, v, place))
    result = _by_position(out / total[..., None]).astype(q.dtype)
    return result, (q, k, v, place, result, top + jnp.log(total))


def _backward(options: _Options, saved: Any, d_result: Array) -> tuple[Array, Array, Array, None]:
    q, k, v, place, result, log_total = saved
    queries, d_out = _by_key_head(q, k), _by_key_head(d_result, k)
    mean = _einsum("bgrqd,bgrqd->bgrq", d_out, _by_key_head(result, k))

    def add_block(d_queries: Array, block: Any) -> tuple[Array, Any]:
        (k, v, key_place), d_k, d_v = block
        weights = jnp.exp(_scores(options, queries, k, place, key_place) - log_total[..., None])
        d_weights = _einsum("bgrqd,bkgd->bgrqk", d_out, v)
        d_scores = (weights * (d_weights - mean[..., None]) * q.shape[-1] ** -0.5).astype(q.dtype)
        d_k += _einsum("bgrqk,bgrqd->bkgd", d_scores, queries)
        d_v += _einsum("bgrqk,bgrqd->bkgd", weights.astype(v.dtype), d_out)
        return d_queries + _einsum("bgrqk,bkgd->bgrqd", d_scores, k), (d_k, d_v)

    def visit(d_queries: Array, rotating: Any) -> tuple[Array, Any]:
        d_queries, (d_k, d_v) = jax.lax.scan(add_block, d_queries, rotating)
        return d_queries, (rotating[0], d_k, d_v)

    # The gradients of keys and values rotate with them, and are back after a full turn.
    blocks = _key_blocks(options, k, v, place)
    zeros = jnp.zeros(blocks[0].shape, jnp.float32)
    start = jnp.zeros(queries.shape, jnp.float32)
    d_queries, (_, d_k, d_v) = _around(options, visit, start, (blocks, zeros, zeros))

    def join(x: Array) -> Array:
        rows = jnp.moveaxis(x, 0, 1).reshape(k.shape[0], -1, *k.shape[2:])
        return rows[:, : k.shape[1]].astype(k.dtype)

    return _by_position(d_queries).astype(q.dtype), join(d_k), join(d_v), None


_attend.defvjp(_forward, _backward)


def _around(options: _Options, visit: Callable[[Any, Any], Any], local: Any, rotating: Any) -> Any:
    """Apply `visit` on every device of the ring, moving `rotating` one device on each time."""
    if options.ring_size == 1:
        return visit(local, rotating)
    onwards = [(index, (index + 1) % options.ring_size) for index in range(options.ring_size)]

    def turn(_: Array, pair: Any) -> Any:
        local, rotating = visit(*pair)
        return local, jax.lax.ppermute(rotating, "context", onwards)

    return jax.lax.fori_loop(0, options.ring_size, turn, (local, rotating))


def _key_blocks(
    options: _Options, k: Array, v: Array, place: _Place
) -> tuple[Array, Array, _Place]:
    """Keys, values and their places, padded to whole blocks, with the block as the first axis."""
    batch, length = k.shape[:2]
    count = -(-length // options.block_size)
    size = -(-length // count)

    def cut(x: Array, fill: int = 0) -> Array:
        widths = [(0, 0), (0, count * size - length)] + [(0, 0)] * (x.ndim - 2)
        padded = jnp.pad(x, widths, constant_values=fill)
        return jnp.moveaxis(padded.reshape(batch, count, size, *x.shape[2:]), 1, 0)

    return cut(k), cut(v), _Place(cut(place.position), cut(place.segment, _PADDING))


def _scores(options: _Options, queries: Array, k: Array, here: _Place, there: _Place) -> Array:
    visible = here.segment[:, :, None] == there.segment[:, None, :]
    visible &= options.mask.allows(here.position[:, :, None] - there.position[:, None, :])
    scores = _einsum("bgrqd,bkgd->bgrqk", queries, k) * k.shape[-1] ** -0.5
    return jnp.where(visible[:, None, None], scores, _MASKED)


def _by_key_head(x: Array, k: Array) -> Array:
    batch, length, heads, dim = x.shape
    groups = k.shape[2]
    return x.reshape(batch, length, groups, heads // groups, dim).transpose(0, 2, 3, 1, 4)


def _by_position(x: Array) -> Array:
    batch, groups, each, length, dim = x.shape
    return x.transpose(0, 3, 1, 2, 4).reshape(batch, length, groups * each, dim)
