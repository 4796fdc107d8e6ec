"""SOAP: Adam in the eigenbasis of Shampoo's preconditioner (arXiv:2409.11321)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from raytrain.optim.chain import DType, Mask, descend
from raytrain.optim.matrices import lapack
from raytrain.optim.matrices.factors import gram, multiply
from raytrain.optim.matrices.tiles import Tiles
from raytrain.optim.matrices.tiling import Tiling, merge_axes
from raytrain.optim.roles import Role, Roles, Shape

# Eigenvalues below this share of the largest are float32's rounding error. So are the vectors that
# go with them, which is why they are replaced: else each mesh would pick its own at random.
_NEGLIGIBLE = 2e-6


class SoapTile(NamedTuple):
    nu: jax.Array
    """The rotated gradients' mean square."""
    statistics: dict[str, jax.Array]
    """G Gᵀ averaged, for each rotated axis by its number."""
    bases: dict[str, jax.Array]
    """The eigenvectors of each, as columns."""


class SoapState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    mu: optax.Updates
    per_tile: dict[str, Any]


def _rotate(bases: dict[str, jax.Array], x: jax.Array, back: bool = False) -> jax.Array:
    for axis, basis in bases.items():
        x = multiply(basis if back else basis.T, x, int(axis))
    return x


def _first_bases(tile: SoapTile) -> SoapTile:
    bases = {}
    for axis, statistic in tile.statistics.items():
        values, vectors = lapack.eigh(statistic)
        values, vectors = values[::-1], vectors[:, ::-1]
        known = values > _NEGLIGIBLE * values[0]
        # The coordinate axes that the known vectors cover least complete the basis.
        covered = jnp.sum(jnp.where(known, vectors, 0) ** 2, axis=1)
        spare = jnp.eye(len(values), dtype=vectors.dtype)[:, jnp.argsort(-covered)]
        bases[axis] = lapack.q_factor(jnp.where(known, vectors, spare))
    return tile._replace(bases=bases)


def _refit_bases(tile: SoapTile) -> SoapTile:
    """One step of orthogonal iteration on each axis."""
    nu, bases = tile.nu, {}
    for axis, basis in tile.bases.items():
        product = jnp.matmul(tile.statistics[axis], basis, precision="highest")
        values = jnp.sum(basis * product, axis=0)
        floor = _NEGLIGIBLE * values.max()
        order = jnp.argsort(-jnp.maximum(values, floor))
        nu = jnp.take(nu, order, int(axis), mode="clip")
        basis, product = basis[:, order], product[:, order]
        known = jnp.abs(lapack.r_diagonal(product)) > floor
        bases[axis] = lapack.q_factor(jnp.where(known, product, basis))
    return tile._replace(nu=nu, bases=bases)


def soap(
    learning_rate: optax.ScalarOrSchedule,
    *,
    beta1: float = 0.95,
    beta2: float = 0.95,
    shampoo_beta: float = 0.95,
    epsilon: float = 1e-8,
    precondition_frequency: int = 10,
    max_precond_dim: int = 10000,
    one_diag: bool = False,
    partition_grads_into_blocks: bool = True,
    block_size: int = 256,
    merge_small_dims: bool = True,
    target_merged_dim_size: int = 2048,
    mu_dtype: DType = None,
    precond_dtype: DType = None,
    max_grad_norm: float | None = 1.0,
    weight_decay: float = 0.0,
    mask: Mask = None,
    roles: Roles | None = None,
    mesh: jax.sharding.Mesh | None = None,
) -> optax.GradientTransformation:
    """SOAP. Its first call only gathers statistics. `SoapConfig` explains the options."""

    def tiling(role: Role, shape: Shape) -> Tiling:
        axes = role.axes(shape)
        if merge_small_dims:
            axes = merge_axes(axes, target_merged_dim_size)
        dense = [len(axes) > 1 and size <= max_precond_dim for size in axes]
        if one_diag:
            dense = [eligible and not any(dense[:i]) for i, eligible in enumerate(dense)]
        block = block_size if partition_grads_into_blocks else None
        return Tiling(role.layers(shape), axes, tuple(dense), block)

    def start(shape: Shape, dense: tuple[bool, ...]) -> SoapTile:
        sizes = {str(axis): size for axis, size in enumerate(shape) if dense[axis]}
        dtype = precond_dtype or jnp.float32
        return SoapTile(
            jnp.zeros(shape, jnp.float32),
            {axis: jnp.zeros((size, size), dtype) for axis, size in sizes.items()},
            {axis: jnp.eye(size, dtype=dtype) for axis, size in sizes.items()},
        )

    tiles = Tiles(tiling, roles, mesh)

    def init(params: Any) -> SoapState:
        mu = optax.tree.zeros_like(params, dtype=mu_dtype)
        return SoapState(jnp.zeros((), jnp.int32), mu, tiles.init(start, params))

    def update(grads: Any, state: SoapState, params: Any = None) -> tuple[Any, SoapState]:
        t = state.count
        started = t > 0
        mu = jax.tree.map(
            lambda m, g: jnp.where(started, beta1 * m.astype(g.dtype) + (1 - beta1) * g, 0),
            state.mu,
            grads,
        )
        correction = jnp.sqrt(1 - beta2**t) / (1 - beta1 ** jnp.maximum(t, 1))
        action = jnp.where(started, jnp.where(t % precondition_frequency == 0, 1, 2), 0)

        def rule(_: jax.Array, old: SoapTile, g: jax.Array, m: jax.Array) -> tuple[Any, SoapTile]:
            nu, statistics, bases = optax.tree.cast(old, g.dtype)
            nu = jnp.where(started, beta2 * nu + (1 - beta2) * _rotate(bases, g) ** 2, 0)
            step = _rotate(bases, _rotate(bases, m) / (jnp.sqrt(nu) + epsilon), back=True)
            statistics = {
                axis: shampoo_beta * mean + (1 - shampoo_beta) * gram(g, int(axis))
                for axis, mean in statistics.items()
            }
            tile = SoapTile(nu, statistics, bases)
            if bases:
                tile = jax.lax.switch(action, (_first_bases, _refit_bases, lambda x: x), tile)
            return correction * step, optax.tree.cast_like(tile, old)

        updates, per_tile = tiles.update(rule, state.per_tile, grads, mu)
        mu = optax.tree.cast_like(mu, state.mu)
        return updates, SoapState(optax.safe_increment(t), mu, per_tile)

    direction = optax.GradientTransformation(init, update)
    return descend(direction, learning_rate, max_grad_norm, weight_decay, mask)
