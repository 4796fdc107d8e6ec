"""Scion: steps toward the edge of a norm ball chosen by role (arXiv:2502.07529)."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from raytrain.optim.chain import descend
from raytrain.optim.matrices.whole import Team, map_matrices
from raytrain.optim.roles import Role, Roles, map_roles

_A, _B, _C = 3.4445, -4.775, 2.0315
# Rounding errors in a Gram matrix grow twelvefold a step, so it is recomputed this often.
_STEPS_PER_GRAM = 3


class ScionState(NamedTuple):
    mu: optax.Updates


def _iterate(x: jax.Array, steps: int, team: Team) -> jax.Array:
    """Newton-Schulz steps on a wide matrix, multiplied together at the size of its short side."""
    gram = team.total(x @ x.mT)
    product = None
    for step in range(steps):
        factor = _A * jnp.eye(gram.shape[-1], dtype=x.dtype) + _B * gram + _C * gram @ gram
        product = factor if product is None else factor @ product
        if step + 1 < steps:
            gram = factor @ gram @ factor
    return x if product is None else product @ x


def orthogonalize(x: jax.Array, steps: int, epsilon: float, team: Team | None = None) -> jax.Array:
    """Brings the singular values of each matrix in a stack near 1, by Muon's iteration.

    With a `team`, `x` has this device's columns of wide matrices.
    """
    if team is None:
        if x.shape[-2] > x.shape[-1]:
            return orthogonalize(x.mT, steps, epsilon).mT
        team = Team(x.shape[-1])
    x = x / (jnp.sqrt(team.inner(x, x)) + epsilon)
    # Staying on the short side takes fewer operations once the other is half as long again.
    stride = _STEPS_PER_GRAM if team.columns > 1.5 * x.shape[-2] else 1
    x = jax.lax.fori_loop(0, steps // stride, lambda _, x: _iterate(x, stride, team), x)
    return _iterate(x, steps % stride, team) if steps % stride else x


def scion(
    learning_rate: optax.ScalarOrSchedule,
    *,
    momentum: float = 0.95,
    beta1: float = 0.9,
    backend_steps: int = 10,
    epsilon: float = 1e-8,
    unconstrained: bool = False,
    spectral_radius: float = 50.0,
    sign_radius: float = 3000.0,
    max_grad_norm: float | None = None,
    roles: Roles | None = None,
    mesh: jax.sharding.Mesh | None = None,
) -> optax.GradientTransformation:
    """Scion. `ScionConfig` explains the options."""

    def average(role: Role, grad: jax.Array, mu: jax.Array) -> jax.Array:
        beta = beta1 if role.kind in ("embedding", "head") else momentum
        return beta * mu + (1 - beta) * grad

    def spectral(x: jax.Array, team: Team) -> jax.Array:
        return orthogonalize(x, backend_steps, epsilon, team)

    def edge(role: Role, mu: jax.Array) -> jax.Array:
        """A hidden matrix comes orthogonalised."""
        flat = role.flat(mu.shape)
        if role.kind in ("embedding", "head"):
            width = flat[-1] if role.kind == "embedding" else flat[0]
            return sign_radius / width * jnp.sign(mu)
        if len(flat) == 2:
            return spectral_radius * math.sqrt(flat[1] / flat[0]) * mu
        mean_square = jnp.mean(mu**2, tuple(range(role.stacked, mu.ndim)), keepdims=True)
        return spectral_radius * mu / (jnp.sqrt(mean_square) + epsilon)

    def update(grads: Any, state: ScionState, params: Any = None) -> tuple[Any, ScionState]:
        mu = map_roles(average, roles, grads, state.mu)
        return map_roles(edge, roles, map_matrices(spectral, mu, roles, mesh)), ScionState(mu)

    rule = optax.GradientTransformation(lambda p: ScionState(optax.tree.zeros_like(p)), update)
    shrink = 0.0 if unconstrained else 1.0
    return descend(rule, learning_rate, max_grad_norm=max_grad_norm, weight_decay=shrink)
