"""Mechanisms that take the mask as a whole matrix."""

from typing import Any

import jax
import jax.numpy as jnp

from raytrain.errors import ConfigError
from raytrain.models.attention import hardware
from raytrain.models.attention.mask import Mask

Array = jax.Array


def vanilla(
    q: Array, k: Array, v: Array, segments: Array | None, *, mask: Mask, block_size: int
) -> Array:
    """The definition, written out. The other mechanisms are tested against it."""
    _, length, heads, dim = q.shape
    k, v = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32) * dim**-0.5
    if mask.causal:
        scores = jnp.where(_by_position(mask, length), scores, -jnp.inf)
    if segments is not None:
        scores = jnp.where(_same_segment(segments), scores, -jnp.inf)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(v.dtype), v)


def sdpa(
    q: Array, k: Array, v: Array, segments: Array | None, *, mask: Mask, block_size: int
) -> Array:
    """JAX's own attention, compiled by XLA."""
    dtype = q.dtype
    if dtype == jnp.bfloat16 and hardware.predates_ampere():
        # JAX demands bfloat16 products, which XLA refuses on GPUs before the A100.
        q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    out = jax.nn.dot_product_attention(
        q, k, v, **_mask_arguments(mask, segments), implementation="xla"
    )
    return out.astype(dtype)


def cudnn(
    q: Array, k: Array, v: Array, segments: Array | None, *, mask: Mask, block_size: int
) -> Array:
    """cuDNN's fused attention."""
    check_cudnn_dtype(q)
    return jax.nn.dot_product_attention(
        q, k, v, **_mask_arguments(mask, segments), implementation="cudnn"
    )


def check_cudnn_dtype(q: Array) -> None:
    """Refuse a type that cuDNN has no attention for."""
    if q.dtype not in (jnp.bfloat16, jnp.float16):
        raise ConfigError(
            f"attention: 'cudnn' cannot compute in {q.dtype}. "
            "Set trainer.compute_dtype=bfloat16, or use 'sdpa' or 'blockwise'."
        )


def _mask_arguments(mask: Mask, segments: Array | None) -> dict[str, Any]:
    """The mask and the segments, as arguments of `jax.nn.dot_product_attention`."""
    if segments is None:
        # JAX counts the keys on each side of the query's own.
        sides = None if mask.window is None else (mask.window - 1, 0)
        return {"is_causal": mask.causal, "local_window_size": sides}
    matrix = _same_segment(segments)
    if mask.window is not None:
        # cuDNN takes a matrix as a bias, and refuses a bias together with its own window.
        matrix &= _by_position(mask, segments.shape[1])[None, None]
    return {"is_causal": mask.causal, "mask": matrix}


def _by_position(mask: Mask, length: int) -> Array:
    position = jnp.arange(length)
    return mask.allows(position[:, None] - position[None, :])


def _same_segment(segments: Array) -> Array:
    return segments[:, None, :, None] == segments[:, None, None, :]
