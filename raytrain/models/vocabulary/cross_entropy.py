"""An output layer and its cross-entropy as one operation, which holds few logits at a time.

Tokens are taken a chunk at a time. A chunk's gradients are computed along with its loss, while its
logits are at hand, so no logits are stored and none are computed twice.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

from raytrain.axes import AXES, WEIGHT_AXES, axis_names
from raytrain.errors import ConfigError
from raytrain.models import hardware
from raytrain.models.layers import BATCH, axis_size, constrain, fit, pad_to_mesh, split_axes
from raytrain.models.vocabulary.chunks import ChunkLoop, Inputs, soft_cap
from raytrain.models.vocabulary.teams import Teams, team_size

Array = jax.Array

# The logits that a device holds at once: 32 MiB suit a CPU's cache, and 256 MiB keep a chip busy.
_LOGITS_ON_CPU, _LOGITS_ON_CHIP = 2**23, 2**26
_TILE = 128
_FLOAT16_BOOST = 2.0**12
"""The probability of an unlikely token is too small for float16, unless it is scaled."""


@dataclasses.dataclass(frozen=True)
class _Options:
    softcap: float | None
    chunk_size: int


def linear_cross_entropy(
    features: Array,
    kernel: Array,
    labels: Array,
    weights: Array | None = None,
    *,
    bias: Array | None = None,
    softcap: float | None = None,
    per_token: bool = False,
    chunk_size: int | None = None,
) -> Array:
    """The mean cross-entropy of the logits `features @ kernel + bias`, without storing them.

    `features` is (..., width), `kernel` is (width, vocabulary), and `labels` and `weights` are
    (...). A token of weight 0 is left out, whatever its label; any other label outside the
    vocabulary gives NaN. With `softcap`, the logits are `softcap * tanh(logits / softcap)`.

    `per_token` returns each token's loss times its weight; the backward pass then computes the
    logits again. `chunk_size` is the number of tokens that a device takes at a time.
    """
    features, kernel, labels = map(jnp.asarray, (features, kernel, labels))
    weights = jnp.ones(labels.shape) if weights is None else jnp.asarray(weights, jnp.float32)
    _check_shapes(features, kernel, labels, weights, bias)
    for name, value in {"chunk_size": chunk_size, "softcap": softcap}.items():
        if value is not None and not value > 0:
            raise ConfigError(
                f"linear_cross_entropy: {name} must be positive or None, not {value}."
            )
    shape, vocabulary = labels.shape, kernel.shape[1]
    rows = (shape[0], math.prod(shape[1:])) if shape else (1, 1)
    dtype = jnp.result_type(features, kernel)
    inputs = features.astype(dtype).reshape(*rows, len(kernel)), kernel.astype(dtype), bias
    labels, weights = labels.astype(jnp.int32).reshape(rows), weights.reshape(rows)
    is_known = (labels >= 0) & (labels < vocabulary)
    faults = jnp.where(is_known | (weights == 0), 0, jnp.nan)
    labels = jnp.where(is_known, labels, 0)

    most = _LOGITS_ON_CPU if hardware.backend() == "cpu" else _LOGITS_ON_CHIP
    fitting = max(most * axis_size("tensor") // vocabulary // _TILE, 1) * _TILE
    options = _Options(softcap, chunk_size or fitting)
    tokens = labels.size / (axis_size(BATCH) * axis_size("context"))
    is_small = tokens <= options.chunk_size and (vocabulary <= tokens or not split_axes(AXES))
    if is_small:
        losses = _all_at_once(inputs, labels, softcap) * weights + faults
    elif per_token:
        losses = _each(options, inputs, labels) * weights + faults
    else:
        losses = _weighted_sum(options, inputs, labels, weights) + faults.sum()
    total = weights.sum()
    return losses.reshape(shape) if per_token else losses.sum() / jnp.where(total > 0, total, 1)


def _check_shapes(features: Array, kernel: Array, labels: Array, weights: Array, bias: Any) -> None:
    if not (
        kernel.ndim == 2
        and features.shape == (*labels.shape, len(kernel))
        and weights.shape == labels.shape
        and (bias is None or bias.shape == kernel.shape[1:])
        and jnp.issubdtype(labels.dtype, jnp.integer)
    ):
        raise ConfigError(
            "linear_cross_entropy takes features of (..., width), a kernel of (width, vocabulary), "
            "integer labels and weights of (...), and a bias of (vocabulary,); got "
            f"{features.shape}, {kernel.shape}, {labels.dtype} {labels.shape}, {weights.shape} and "
            f"{getattr(bias, 'shape', None)}. Transpose a tied embedding."
        )


def _all_at_once(inputs: Inputs, labels: Array, softcap: float | None) -> Array:
    features, kernel, bias = inputs
    logits = constrain(features @ kernel, BATCH, "context", "tensor").astype(jnp.float32)
    logits = soft_cap(logits if bias is None else logits + bias, softcap)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _weighted_sum(options: _Options, inputs: Inputs, labels: Array, weights: Array) -> Array:
    return (_in_chunks(options, inputs, labels, None)[0] * weights).sum()


@_weighted_sum.defjvp
def _weighted_sum_jvp(options: _Options, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (inputs, labels, weights), (input_tangents, _, weight_tangents) = primals, tangents
    losses, gradients = _in_chunks(options, inputs, labels, weights)
    pairs = zip(jax.tree.leaves(gradients), jax.tree.leaves(input_tangents), strict=True)
    change = sum((g.astype(jnp.float32) * t.astype(jnp.float32)).sum() for g, t in pairs)
    return (losses * weights).sum(), change + (losses * weight_tangents).sum()


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _each(options: _Options, inputs: Inputs, labels: Array) -> Array:
    return _in_chunks(options, inputs, labels, None)[0]


def _each_backward(options: _Options, saved: tuple[Inputs, Array], weights: Array) -> Any:
    gradients = _in_chunks(options, *saved, weights)[1]
    return jax.tree.map(lambda g, x: g.astype(x.dtype), gradients, saved[0]), None


_each.defvjp(lambda options, *given: (_each(options, *given), given), _each_backward)


def _in_chunks(
    options: _Options, inputs: Inputs, labels: Array, weights: Array | None
) -> tuple[Array, Any]:
    """Each token's loss and, given `weights`, the gradients of the losses' weighted sum."""
    features, kernel, bias = inputs
    (batch, length), (width, vocabulary) = labels.shape, kernel.shape
    scale: Any = 1.0
    if weights is not None and kernel.dtype == jnp.float16:
        largest = jax.lax.stop_gradient(abs(weights).max())
        scale = _FLOAT16_BOOST / jnp.where(largest > 0, largest, 1)
        weights *= scale
    # The tensor axis need not divide the vocabulary.
    padding = (0, -vocabulary % axis_size("tensor"))
    kernel = jnp.pad(kernel, ((0, 0), padding))
    bias = None if bias is None else jnp.pad(bias.astype(jnp.float32), padding)
    features, labels, weights = jax.tree.map(pad_to_mesh, (features, labels, weights))

    places, tensor = P(split_axes(BATCH), split_axes("context")), split_axes("tensor")
    holders = axis_names(fit((width,), WEIGHT_AXES)[0])
    tokens = labels.size // (axis_size(BATCH) * axis_size("context"))
    size = team_size(axis_size(holders), kernel.shape[1] // axis_size("tensor"), tokens)
    teams, others = Teams(holders, axis_size(holders), size), split_axes((*BATCH, "context"))
    work: Any = ChunkLoop(options.softcap, options.chunk_size, vocabulary, teams, tensor, others)
    if split_axes(AXES):
        layouts = places, P(holders, tensor), P(tensor)
        work = jax.shard_map(
            work, in_specs=(layouts, places, places), out_specs=(places, layouts), check_vma=False
        )
    losses, (d_features, d_kernel, d_bias) = work((features, kernel, bias), labels, weights)
    if weights is None:
        return losses[:batch, :length], None
    gradients = (
        d_features[:batch, :length],
        d_kernel[:, :vocabulary],
        None if bias is None else d_bias[:vocabulary],
    )
    return losses[:batch, :length], jax.tree.map(lambda g: g / scale, gradients)
