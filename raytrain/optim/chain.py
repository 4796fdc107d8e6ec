"""What goes around an optimizer's rule: real views, float32, clipping, decay and the rate."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from raytrain.optim.roles import Role, Roles, Shape, path_of, role_of

Mask = Any | Callable[[Any], Any] | None
"""Which parameters decay, as in Optax: a tree of booleans, or a function that gives one."""
DType = jax.typing.DTypeLike | None


def clip(max_norm: float | None) -> optax.GradientTransformation:
    """Scales gradients down to a global norm, if there is one."""
    return optax.identity() if max_norm is None else optax.clip_by_global_norm(max_norm)


def decay(rate: float | None, mask: Mask) -> optax.GradientTransformation:
    """Adds a multiple of the weights. It has no state, so that a resumed run may change it."""

    def add(updates: Any, params: Any) -> Any:
        if not rate:
            return updates
        tx = optax.add_decayed_weights(rate, mask)
        return tx.update(updates, tx.init(params), params)[0]

    return optax.stateless(add)


def widen(tree: Any) -> Any:
    """Each array in float32, unless it is complex or wider already."""

    def wide(leaf: Any) -> jax.Array:
        x = jnp.asarray(leaf)
        is_wide = jnp.issubdtype(x.dtype, jnp.inexact) and x.dtype.itemsize >= 4
        return x.astype(x.dtype if is_wide else jnp.float32)

    return jax.tree.map(wide, tree)


def in_float32(*steps: optax.GradientTransformation) -> optax.GradientTransformation:
    """Chains `steps` in at least float32: slow averages stand still in bfloat16."""
    tx = optax.chain(*steps)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        # An infinite weight, as in a mask, would decay to inf - inf, or scale a step by inf.
        finite = jax.tree.map(lambda x: jnp.where(jnp.isinf(x), 0, x), widen(params))
        updates, state = tx.update(widen(grads), state, finite)
        return jax.tree.map(lambda u, g: u.astype(jnp.result_type(g)), updates, grads), state

    return optax.GradientTransformation(lambda params: tx.init(widen(params)), update)


def descend(
    direction: optax.GradientTransformation,
    learning_rate: optax.ScalarOrSchedule,
    max_grad_norm: float | None = None,
    weight_decay: float = 0.0,
    mask: Mask = None,
) -> optax.GradientTransformation:
    """The update `-learning_rate * (direction(clipped gradients) + weight_decay * weights)`."""
    return in_float32(
        clip(max_grad_norm),
        direction,
        decay(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
    )


def _real_view(x: jax.Array) -> jax.Array:
    if not jnp.size(x):
        return jnp.zeros(1, jnp.float32)
    return jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else x


def _restore(view: jax.Array, like: jax.Array) -> jax.Array:
    if not jnp.size(like):
        return jnp.zeros_like(like)
    return jax.lax.complex(view[0], view[1]) if jnp.iscomplexobj(like) else view


def on_real_views(
    make: Callable[[Roles], optax.GradientTransformation], roles: Roles
) -> optax.GradientTransformation:
    """Wrap `make(roles)`, a rule for real, non-empty arrays, so that it takes any arrays.

    A complex array's real and imaginary parts become two stacked layers. An empty array becomes
    a single zero.
    """

    def fitted(tree: Any) -> optax.GradientTransformation:
        arrays = {path_of(keys): x for keys, x in jax.tree.leaves_with_path(tree)}

        def role(path: str, shape: Shape) -> Role:
            if not jnp.size(arrays[path]):
                return Role("vector")
            own = role_of(roles, path, jnp.shape(arrays[path]))
            if not jnp.iscomplexobj(arrays[path]):
                return own
            spec = None if own.spec is None else (None, *own.spec)
            return dataclasses.replace(own, stacked=own.stacked + 1, spec=spec)

        return make(role)

    def init(params: Any) -> Any:
        return fitted(params).init(jax.tree.map(_real_view, params))

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        views, weights = jax.tree.map(_real_view, (grads, params))
        updates, state = fitted(grads).update(views, state, weights)
        return jax.tree.map(_restore, updates, grads), state

    return optax.GradientTransformation(init, update)
