"""WhiteKron: PSGD's whitening without inverses, in the variants `quad` and `skew`."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from raytrain.optim.chain import DType, Mask, descend
from raytrain.optim.matrices import factors
from raytrain.optim.matrices.factors import Factors
from raytrain.optim.matrices.tiles import Tiles
from raytrain.optim.matrices.tiling import Tiling, squarest
from raytrain.optim.roles import Role, Roles, Shape, map_roles

_RATE_FLOOR = 0.4
_BOUND_DECAY = 0.95
_MAX_TURN = 1 / 8


class WhiteKronTile(NamedTuple):
    factors: Factors
    bounds: jax.Array
    """For each factor, a running bound on the curvature of its fit, which limits its steps."""


class WhiteKronState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    mu: optax.Updates
    per_tile: dict[str, Any]


def _quad(q: jax.Array, error: jax.Array) -> jax.Array:
    if q.ndim == 1:
        return q * (1 - error / 2) ** 2
    q = q - error @ q / 2
    q = q - q @ error / 2
    return (q + q.T) / 2


def _skew(q: jax.Array, error: jax.Array) -> jax.Array:
    if q.ndim == 1:
        return q * (1 - error)
    q = q - error @ q
    # A rotation leaves QᵀQ as it is, and this one brings Q back toward symmetry.
    s = (q.T - q) / jnp.maximum(factors.spectral_norm(q.T - q), factors.TINY)
    sq = s @ q
    ssq = s @ sq
    slope, curve = jnp.trace(sq), jnp.trace(ssq)
    best = jnp.where(curve < 0, slope / jnp.maximum(-curve, factors.TINY), _MAX_TURN)
    turn = jnp.where(slope > 0, jnp.minimum(best, _MAX_TURN), 0)
    return q + turn * sq + turn**2 / 2 * ssq


def white_kron(
    learning_rate: optax.ScalarOrSchedule,
    *,
    variant: Literal["quad", "skew"] = "quad",
    lr_style: Literal["adam"] | None = "adam",
    b1: float = 0.95,
    normalize_grads: bool = False,
    max_size_dense: int = 16384,
    preconditioner_lr: float = 0.7,
    preconditioner_init_scale: float = 1.0,
    dtype: DType = jnp.bfloat16,
    block_size: int = 256,
    noise_scale: float = 1e-9,
    max_grad_norm: float | None = None,
    weight_decay: float = 0.1,
    mask: Mask = None,
    roles: Roles | None = None,
    mesh: jax.sharding.Mesh | None = None,
    seed: int = 0,
) -> optax.GradientTransformation:
    """WhiteKron. `WhiteKronConfig` explains the options."""
    move = {"quad": _quad, "skew": _skew}[variant]
    noise_scale = max(noise_scale, factors.MIN_NOISE)

    def tiling(role: Role, shape: Shape) -> Tiling:
        axes = squarest(role.axes(shape))
        if 1 in axes:
            axes = (max(axes),)
        dense = tuple(len(axes) > 1 and size <= max_size_dense for size in axes)
        return Tiling(role.layers(shape), axes, dense, block_size)

    def start(shape: Shape, dense: tuple[bool, ...]) -> WhiteKronTile:
        axes = zip(shape, dense, strict=True)
        qs = tuple(factors.identity(*axis, preconditioner_init_scale, dtype) for axis in axes)
        return WhiteKronTile(qs, jnp.zeros(len(shape), jnp.float32))

    tiles = Tiles(tiling, roles, mesh)

    def init(params: Any) -> WhiteKronState:
        mu = optax.tree.zeros_like(params, dtype=dtype)
        return WhiteKronState(jnp.zeros((), jnp.int32), mu, tiles.init(start, params))

    def update(grads: Any, state: WhiteKronState, params: Any = None) -> tuple[Any, Any]:
        t = optax.safe_increment(state.count)
        mu = optax.tree.update_moment(grads, optax.tree.cast_like(state.mu, grads), b1, 1)
        corrected = optax.tree.bias_correction(mu, b1, t)
        if normalize_grads:
            corrected = map_roles(factors.unit_norm, roles, corrected)
        floor = min(_RATE_FLOOR, preconditioner_lr)
        rate = jnp.maximum(floor, preconditioner_lr / jnp.sqrt(1 + t / 10000))

        def rule(tile: jax.Array, old: WhiteKronTile, m: jax.Array) -> tuple[Any, WhiteKronTile]:
            qs = optax.tree.cast(old.factors, m.dtype)
            y = factors.precondition(qs, m + noise_scale * factors.noise(seed, t, tile, m))
            fitted, bounds = [], []
            for axis, q in enumerate(qs):
                dense, target = q.ndim == 2, m.size // len(q)
                covariance = factors.gram(y, axis, dense)
                bound = factors.spectral_norm(covariance) + target
                average = _BOUND_DECAY * old.bounds[axis] + (1 - _BOUND_DECAY) * bound
                bound = jnp.maximum(average, bound)
                excess = covariance - factors.identity(len(q), dense, target, m.dtype)
                fitted.append(move(q, rate * excess / bound))
                bounds.append(bound)
            new = WhiteKronTile(factors.balance(fitted, t), jnp.stack(bounds))
            step = factors.limit_rms(factors.precondition(new.factors, m))
            return step / 5 if lr_style == "adam" else step, optax.tree.cast_like(new, old)

        updates, per_tile = tiles.update(rule, state.per_tile, corrected)
        return updates, WhiteKronState(t, optax.tree.cast_like(mu, state.mu), per_tile)

    direction = optax.GradientTransformation(init, update)
    return descend(direction, learning_rate, max_grad_norm, weight_decay, mask)
