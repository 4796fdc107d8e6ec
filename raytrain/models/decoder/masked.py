"""Attention under any mask, written out. Decoding and dropout need it, which no kernel offers."""

import jax
import jax.numpy as jnp

from raytrain.models.attention.mask import Mask

Array = jax.Array


def visible_keys(length: int, segment_ids: Array | None, window: int | None) -> Array:
    """The mask of causal self-attention, (batch or 1, queries, keys)."""
    distance = jnp.arange(length)[:, None] - jnp.arange(length)
    visible = Mask(causal=True, window=window).allows(distance)[None]
    if segment_ids is None:
        return visible
    return visible & (segment_ids[:, :, None] == segment_ids[:, None, :])


def masked_attention(
    q: Array, k: Array, v: Array, visible: Array, dropout: tuple[float, Array] | None = None
) -> Array:
    """Arrays are (batch, positions, heads, dim). `dropout` is a rate and a random key."""
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
    scores = jnp.einsum("bqgrd,bkgd->bgrqk", grouped, k, preferred_element_type=jnp.float32)
    scores = jnp.where(visible[:, None, None], scores * q.shape[3] ** -0.5, -jnp.inf)
    weights = jax.nn.softmax(scores)
    if dropout is not None:
        rate, key = dropout
        weights *= jax.random.bernoulli(key, 1 - rate, weights.shape) / (1 - rate)
    return jnp.einsum("bgrqk,bkgd->bqgrd", weights.astype(v.dtype), v).reshape(q.shape)
