"""The optimizers that Optax provides, with one weight decay each and roles where they matter."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from optax import GradientTransformation

from raytrain.optim.chain import Mask, clip, decay, descend, in_float32
from raytrain.optim.muon import orthogonalized_momentum
from raytrain.optim.per_layer import per_layer
from raytrain.optim.roles import Role, Roles, map_roles

if TYPE_CHECKING:
    from raytrain.config import optimizers as configs

Rate: TypeAlias = optax.ScalarOrSchedule


def adamw(c: configs.AdamWConfig, rate: Rate, mask: Mask) -> GradientTransformation:
    rule = optax.scale_by_adam(c.b1, c.b2, c.eps, c.eps_root, c.mu_dtype)
    return descend(rule, rate, c.max_grad_norm, c.weight_decay, mask)


def lion(c: configs.LionConfig, rate: Rate, mask: Mask) -> GradientTransformation:
    rule = optax.scale_by_lion(c.b1, c.b2, c.mu_dtype)
    return descend(rule, rate, c.max_grad_norm, c.weight_decay, mask)


def rmsprop(c: configs.RMSPropConfig, rate: Rate, mask: Mask) -> GradientTransformation:
    """RMSProp. Optax applies momentum after the rate, so weight decay is added last."""
    rule = optax.rmsprop(
        rate, c.decay, c.eps, c.initial_scale, momentum=c.momentum, nesterov=c.nesterov
    )
    shrink = descend(optax.set_to_zero(), rate, weight_decay=c.weight_decay, mask=mask)

    def add_shrinkage(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        shrinkage, state = shrink.update(updates, state, params)
        return optax.tree.add(updates, shrinkage), state

    return in_float32(
        clip(c.max_grad_norm), rule, GradientTransformation(shrink.init, add_shrinkage)
    )


def adafactor(
    c: configs.AdafactorConfig, rate: Rate, mask: Mask, roles: Roles, mesh: Mesh | None = None
) -> GradientTransformation:
    """`optax.adafactor`, with its factors and RMS values taken layer by layer."""

    def second_moment_decay(step: Any, exponent: float) -> jax.Array:
        # Optax's own gives NaN until the step has passed the offset.
        return 1 - (jnp.maximum(step, 0) + 1.0) ** -exponent

    factoring = (c.factored, c.decay_rate, c.decay_offset, c.min_dim_size_to_factor)
    steps = [optax.scale_by_factored_rms(*factoring, c.eps, second_moment_decay)]
    if c.clipping_threshold is not None:
        steps.append(optax.clip_by_block_rms(c.clipping_threshold))
    if c.multiply_by_parameter_scale:
        steps.append(optax.scale_by_param_block_rms())
    return in_float32(
        clip(c.max_grad_norm),
        per_layer(optax.chain(*steps), roles, mesh),
        optax.scale_by_learning_rate(rate, flip_sign=False),
        optax.identity()
        if c.momentum is None
        else optax.ema(c.momentum, debias=False, accumulator_dtype=c.dtype_momentum),
        decay(c.weight_decay_rate, mask),
        optax.scale(-1),
    )


def muon(
    c: configs.MuonConfig, rate: Rate, mask: Mask, roles: Roles, mesh: Mesh | None = None
) -> GradientTransformation:
    """Muon, routed by role, with the decay mask covering Adam's parameters too."""

    def label(role: Role, _: jax.Array) -> str:
        return "muon" if role.kind == "matrix" else "adam"

    def scale_by_shape(role: Role, update: jax.Array) -> jax.Array:
        inputs, outputs = role.flat(update.shape)
        return update * math.sqrt(max(1, outputs / inputs))

    matrices = optax.chain(
        orthogonalized_momentum(c, roles, mesh),
        optax.stateless(lambda updates, _: map_roles(scale_by_shape, roles, updates)),
        decay(c.weight_decay, mask),
    )
    others = optax.chain(
        optax.scale_by_adam(
            c.adam_b1, c.adam_b2, c.eps, c.adam_eps_root, c.mu_dtype, nesterov=c.nesterov
        ),
        decay(c.adam_weight_decay, mask),
        optax.scale(c.adam_learning_rate_ratio),
    )
    rule = optax.partition({"muon": matrices, "adam": others}, lambda t: map_roles(label, roles, t))
    return descend(rule, rate, max_grad_norm=c.max_grad_norm)
