"""Mechanisms that take the mask as a whole matrix."""

import jax
import jax.numpy as jnp

from raytrain.errors import ConfigError
from raytrain.models import hardware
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
    # JAX's own window needs a fixed length, which an exported model may not have.
    matrix = _matrix(mask, segments, q.shape[1])
    dtype = q.dtype
    # JAX demands products in the inputs' type. XLA refuses those of bfloat16 on GPUs before the
    # A100, and those of float16 on CPUs before JAX 0.12.
    if (dtype == jnp.bfloat16 and hardware.predates_ampere()) or (
        dtype == jnp.float16 and hardware.backend() == "cpu" and jax.__version_info__ < (0, 12)
    ):
        q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    out = jax.nn.dot_product_attention(
        q, k, v, mask=matrix, is_causal=mask.causal, implementation="xla"
    )
    return out.astype(dtype)


def cudnn(
    q: Array, k: Array, v: Array, segments: Array | None, *, mask: Mask, block_size: int
) -> Array:
    """cuDNN's fused attention."""
    check_cudnn_dtype(q)
    if segments is None and mask.window is not None:
        return jax.nn.dot_product_attention(
            q, k, v, is_causal=True, local_window_size=(mask.window - 1, 0), implementation="cudnn"
        )
    # cuDNN takes a matrix as a bias, and refuses a bias together with its own window.
    matrix = _matrix(mask, segments, q.shape[1])
    return jax.nn.dot_product_attention(
        q, k, v, mask=matrix, is_causal=mask.causal, implementation="cudnn"
    )


def check_cudnn_dtype(q: Array) -> None:
    """Refuse a type that cuDNN has no attention for."""
    if q.dtype not in (jnp.bfloat16, jnp.float16):
        raise ConfigError(
            f"attention: 'cudnn' cannot compute in {q.dtype}. "
            "Set trainer.compute_dtype=bfloat16, or use 'sdpa' or 'blockwise'."
        )


def _matrix(mask: Mask, segments: Array | None, length: int) -> Array | None:
    """What the segments and the window leave visible, or None if there is neither."""
    same = None if segments is None else _same_segment(segments)
    if mask.window is None:
        return same
    near = _by_position(mask, length)[None, None]
    return near if same is None else near & same


def _by_position(mask: Mask, length: int) -> Array:
    position = jnp.arange(length)
    return mask.allows(position[:, None] - position[None, :])


def _same_segment(segments: Array) -> Array:
    return segments[:, None, :, None] == segments[:, None, None, :]
