"""Arithmetic on Kronecker factors: one for each axis of a tile, a matrix or a diagonal."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from raytrain.optim.chain import DType
from raytrain.optim.roles import Role

Factors = tuple[jax.Array, ...]

MAX_RMS = 1.1
BALANCE_EVERY = 100
MIN_NOISE = 1e-12
"""Whitening a vanishing gradient needs ever larger factors. This much noise keeps them finite."""
POWER_ITERATIONS = 6
TINY = 1e-30


def identity(size: int, dense: bool, scale: float, dtype: DType) -> jax.Array:
    """A multiple of the identity, as a matrix or as its diagonal."""
    return (scale * (jnp.eye(size) if dense else jnp.ones(size))).astype(dtype or jnp.float32)


def multiply(factor: jax.Array, x: jax.Array, axis: int) -> jax.Array:
    """Applies a factor to each fibre of `x` along `axis`."""
    if factor.ndim == 1:
        return x * jnp.expand_dims(factor, [i for i in range(x.ndim) if i != axis])
    if axis == x.ndim - 1:
        return x @ factor.T
    return jnp.moveaxis(jnp.tensordot(factor, x, (1, axis)), 0, axis)


def gram(x: jax.Array, axis: int, dense: bool = True) -> jax.Array:
    """X Xᵀ, or just its diagonal, where the rows of X run along `axis`."""
    others = [i for i in range(x.ndim) if i != axis]
    return jnp.tensordot(x, x, (others, others)) if dense else jnp.sum(x * x, others)


def precondition(factors: Factors, x: jax.Array) -> jax.Array:
    """Applies QᵀQ along every axis."""
    for axis, q in enumerate(factors):
        x = multiply(q.T, multiply(q, x, axis), axis)
    return x


def limit_rms(x: jax.Array) -> jax.Array:
    """Scales an update down to the size that whitening aims at, while the factors catch up."""
    return x * (MAX_RMS / jnp.maximum(jnp.sqrt(jnp.mean(x * x)), MAX_RMS))


def unit_norm(role: Role, x: jax.Array) -> jax.Array:
    """Scales each of the layers in `x` to norm 1."""
    return x / (jnp.sqrt(jnp.sum(x * x, range(role.stacked, x.ndim), keepdims=True)) + TINY)


def spectral_norm(a: jax.Array) -> jax.Array:
    """A close lower bound on the 2-norm of a symmetric, skew-symmetric or diagonal factor."""
    largest = jnp.max(jnp.abs(a))
    if a.ndim == 1:
        return largest
    a = a / jnp.maximum(largest, TINY)

    def iterate(_: int, v: jax.Array) -> jax.Array:
        return a @ (v / jnp.maximum(jnp.linalg.norm(v), TINY))

    longest_row = a[jnp.argmax(jnp.sum(a * a, axis=1))]
    return largest * jnp.linalg.norm(jax.lax.fori_loop(0, POWER_ITERATIONS, iterate, longest_row))


def balance(factors: Sequence[jax.Array], refits: jax.Array) -> Factors:
    """Now and then gives the factors equal largest entries. Their product stays the same."""
    logs = jnp.log(jnp.stack([jnp.max(jnp.abs(q)) for q in factors]))
    scales = jnp.where(refits % BALANCE_EVERY == 0, jnp.exp(logs.mean() - logs), 1)
    return tuple(q * scales[axis] for axis, q in enumerate(factors))


def noise(seed: int, count: jax.Array, tile: jax.Array, like: jax.Array) -> jax.Array:
    """Standard normal numbers that depend on nothing but the seed, the step and the tile."""
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), count), tile)
    return jax.random.normal(key, like.shape, like.dtype)
