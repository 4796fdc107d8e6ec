"""Muon's rule for hidden matrices: a momentum, orthogonalised by Newton-Schulz iteration.

The arithmetic and the state are those of `optax.contrib.scale_by_muon`. They are written out here
so that devices can divide the matrices among themselves.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import optax
from optax.contrib import MuonState

from raytrain.optim.matrices.whole import Team, map_matrices
from raytrain.optim.per_layer import per_layer
from raytrain.optim.roles import Roles

if TYPE_CHECKING:
    from raytrain.config.optimizers import MuonConfig


def _momentum(c: MuonConfig) -> optax.GradientTransformation:
    def init(params: Any) -> MuonState:
        mu = optax.tree.zeros_like(params, dtype=c.mu_dtype)
        return MuonState(jnp.zeros((), jnp.int32), mu, jnp.asarray(c.ns_coeffs))

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, MuonState]:
        t = optax.safe_increment(state.count)
        mu = optax.tree.update_moment(grads, state.mu, c.beta, 1)
        if c.nesterov:
            ahead = optax.tree.bias_correction(mu, c.beta, optax.safe_increment(t))
            now = optax.tree.bias_correction(grads, c.beta, t)
            corrected = optax.tree.update_moment(now, ahead, c.beta, 1)
        else:
            corrected = optax.tree.bias_correction(mu, c.beta, t)
        return corrected, MuonState(t, optax.tree.cast(mu, c.mu_dtype), state.ns_coeffs)

    return optax.GradientTransformation(init, update)


def orthogonalized_momentum(
    c: MuonConfig, roles: Roles, mesh: jax.sharding.Mesh | None
) -> optax.GradientTransformation:
    """The direction of each matrix's update."""
    # Checkpoints of the adaptive rule hold a state for each layer.
    momentum = per_layer(_momentum(c), roles, mesh) if c.adaptive else _momentum(c)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        mu, state = momentum.update(grads, state, params)
        parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, MuonState))

        def orthogonalize(m: jax.Array, team: Team) -> jax.Array:
            k = parts[0].ns_coeffs.reshape(-1, 3)[0].astype(m.dtype)

            def iterate(_: int, x: jax.Array) -> jax.Array:
                gram = team.total(x @ x.mT)
                return k[0] * x + (k[1] * gram + k[2] * gram @ gram) @ x

            x = m / (jnp.sqrt(team.inner(m, m)) + c.eps)
            x = jax.lax.fori_loop(0, c.ns_steps, iterate, x)
            return team.inner(m, x) * x if c.adaptive else x

        return map_matrices(orthogonalize, mu, roles, mesh), state

    return optax.GradientTransformation(momentum.init, update)
