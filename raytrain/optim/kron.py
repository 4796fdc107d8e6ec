"""Kron: PSGD with triangular Kronecker factors (arXiv:1512.04202, arXiv:2402.11858)."""

import contextlib
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from raytrain.optim.chain import DType, Mask, descend
from raytrain.optim.matrices import factors, lapack
from raytrain.optim.matrices.factors import Factors
from raytrain.optim.matrices.tiles import Tiles
from raytrain.optim.matrices.tiling import Tiling, merge_axes
from raytrain.optim.roles import Role, Roles, Shape, map_roles

_DAMPING = 3.45e-4
_REFIT_DECAY = 0.001


class KronState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    refits: jax.Array
    since_refit: jax.Array
    mu: optax.Updates
    per_tile: dict[str, Any]


def _precision(name: str | None) -> contextlib.AbstractContextManager[Any]:
    return jax.default_matmul_precision(name) if name else contextlib.nullcontext()


def _solve(q: jax.Array, x: jax.Array, axis: int) -> jax.Array:
    """Applies Q⁻ᵀ along an axis."""
    if q.ndim == 1:
        return factors.multiply(1 / q, x, axis)
    rows = jnp.moveaxis(x, axis, -1)
    solved = lapack.solve_from_right(q, rows.reshape(-1, len(q)))
    return jnp.moveaxis(solved.reshape(rows.shape), -1, axis)


def _refit(qs: Factors, momentum: jax.Array, noise: jax.Array, rate: float) -> list[jax.Array]:
    a = momentum + (_DAMPING * jnp.mean(jnp.abs(momentum)) + factors.MIN_NOISE) * noise
    b = noise
    for axis, q in enumerate(qs):
        a, b = factors.multiply(q, a, axis), _solve(q, b, axis)
    fitted = []
    for axis, q in enumerate(qs):
        dense = q.ndim == 2
        aa, bb = factors.gram(a, axis, dense), factors.gram(b, axis, dense)
        slope = (aa - bb) / jnp.maximum(factors.spectral_norm(aa + bb), factors.TINY)
        fitted.append(q - rate * (jnp.triu(slope) @ q if dense else slope * q))
    return fitted


def kron(
    learning_rate: optax.ScalarOrSchedule,
    *,
    beta1: float = 0.9,
    normalize_grads: bool = False,
    preconditioner_update_probability: float = 0.05,
    update_prob_flat_start: int = 500,
    max_size_triangular: int = 25000,
    min_ndim_triangular: int = 2,
    memory_save_mode: Literal["one_diag", "all_diag"] | None = None,
    preconditioner_lr: float = 0.1,
    preconditioner_init_scale: float = 1.0,
    precond_update_precision: str | None = "tensorfloat32",
    precond_grads_precision: str | None = None,
    lax_map_scanned_layers: bool = False,
    lax_map_batch_size: int = 8,
    partition_grads_into_blocks: bool = True,
    block_size: int = 256,
    merge_small_dims: bool = True,
    target_merged_dim_size: int = 8192,
    mu_dtype: DType = None,
    precond_dtype: DType = None,
    max_grad_norm: float | None = 1.0,
    weight_decay: float = 0.1,
    mask: Mask = None,
    roles: Roles | None = None,
    mesh: jax.sharding.Mesh | None = None,
    seed: int = 0,
) -> optax.GradientTransformation:
    """Kron. `KronConfig` explains the options."""

    def tiling(role: Role, shape: Shape) -> Tiling:
        axes = role.axes(shape)
        if merge_small_dims:
            axes = merge_axes(axes, target_merged_dim_size)
        allowed = len(axes) >= min_ndim_triangular and memory_save_mode != "all_diag"
        dense = [allowed and 1 < size <= max_size_triangular for size in axes]
        if memory_save_mode == "one_diag":
            dense[axes.index(max(axes))] = False
        block = block_size if partition_grads_into_blocks else None
        return Tiling(role.layers(shape), axes, tuple(dense), block)

    def start(shape: Shape, dense: tuple[bool, ...]) -> Factors:
        scale = preconditioner_init_scale ** (1 / len(shape))
        axes = zip(shape, dense, strict=True)
        return tuple(factors.identity(*axis, scale, precond_dtype) for axis in axes)

    tiles = Tiles(tiling, roles, mesh, lax_map_batch_size if lax_map_scanned_layers else None)

    def init(params: Any) -> KronState:
        count, refits, since_refit = (jnp.zeros((), jnp.int32) for _ in range(3))
        mu = optax.tree.zeros_like(params, dtype=mu_dtype)
        return KronState(count, refits, since_refit, mu, tiles.init(start, params))

    def update(grads: Any, state: KronState, params: Any = None) -> tuple[Any, KronState]:
        t = optax.safe_increment(state.count)
        if normalize_grads:
            grads = map_roles(factors.unit_norm, roles, grads)
        mu = optax.tree.update_moment(grads, optax.tree.cast_like(state.mu, grads), beta1, 1)
        falling = jnp.exp(-_REFIT_DECAY * (t - update_prob_flat_start))
        share = jnp.clip(falling, preconditioner_update_probability, 1)
        due = (state.since_refit + 1) * share >= 1 - 1e-6
        refits = state.refits + due

        def rule(tile: jax.Array, old: Factors, m: jax.Array) -> tuple[jax.Array, Factors]:
            def refit(qs: Factors) -> Factors:
                with _precision(precond_update_precision):
                    fitted = _refit(qs, m, factors.noise(seed, t, tile, m), preconditioner_lr)
                return factors.balance(fitted, refits)

            qs = jax.lax.cond(due, refit, lambda qs: qs, optax.tree.cast(old, m.dtype))
            with _precision(precond_grads_precision):
                step = factors.precondition(qs, m)
            return factors.limit_rms(step), optax.tree.cast_like(qs, old)

        corrected = optax.tree.bias_correction(mu, beta1, t)
        updates, per_tile = tiles.update(rule, state.per_tile, corrected)
        since_refit = jnp.where(due, 0, state.since_refit + 1)
        mu = optax.tree.cast_like(mu, state.mu)
        return updates, KronState(t, refits, since_refit, mu, per_tile)

    max_grad_norm = None if normalize_grads else max_grad_norm
    direction = optax.GradientTransformation(init, update)
    return descend(direction, learning_rate, max_grad_norm, weight_decay, mask)
