"""Runs a rule on each of a stack's layers by itself, with a state for each."""

from typing import Any

import jax
import optax
from jax.sharding import Mesh, NamedSharding

from raytrain.optim.matrices.exchange import Axes, Sizes, sizes_of, spec_of, splits_of, ways
from raytrain.optim.roles import Role, Roles, Shape, map_roles

STACKS = "stacks_of_"
"""Starts the name of the state of all stacks of one length."""


def per_layer(
    tx: optax.GradientTransformation, roles: Roles | None, mesh: Mesh | None = None
) -> optax.GradientTransformation:
    """Wrap `tx` so that it sees attention kernels as matrices, and stacked layers one by one."""
    stacked = optax.GradientTransformation(jax.vmap(tx.init), jax.vmap(tx.update))  # type: ignore[arg-type]
    sizes = sizes_of(mesh)

    def constrain(x: jax.Array, splits: tuple[Axes, ...]) -> jax.Array:
        assert mesh is not None
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec_of(splits)))

    def view(role: Role, x: jax.Array) -> jax.Array:
        if splits := _mergeable_splits(role, x.shape, sizes):
            x = constrain(constrain(x, splits_of(role.spec or (), x.ndim, sizes)), splits)
        return x.reshape(_view_shape(role, x.shape))

    def restore(role: Role, like: jax.Array, x: jax.Array) -> jax.Array:
        x = x.reshape(like.shape)
        if splits := _mergeable_splits(role, x.shape, sizes):
            x = constrain(constrain(x, splits), splits_of(role.spec or (), x.ndim, sizes))
        return x

    def label(role: Role, x: jax.Array) -> str:
        return f"{STACKS}{role.layers(x.shape)}" if role.stacked else "single"

    def partition(tree: Any) -> optax.GradientTransformation:
        labels = map_roles(label, roles, tree)
        rules = {name: tx if name == "single" else stacked for name in jax.tree.leaves(labels)}
        return optax.partition(rules, lambda _: labels)

    def init(params: Any) -> Any:
        return partition(params).init(map_roles(view, roles, params))

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        views = (map_roles(view, roles, grads), state, map_roles(view, roles, params))
        updates, state = partition(grads).update(*views)
        return map_roles(restore, roles, grads, updates), state

    return optax.GradientTransformation(init, update)


def layers_sharding(role: Role, shape: Shape, state: Shape, mesh: Mesh) -> NamedSharding | None:
    """Where to keep an array of the state of a weight that has several stacked axes.

    None leaves the choice to the caller.
    """
    if role.stacked < 2 or role.spec is None:
        return None
    sizes = sizes_of(mesh)
    splits = _mergeable_splits(role, shape, sizes) or splits_of(role.spec, len(shape), sizes)
    if state == (role.layers(shape), *shape[role.stacked :]):
        return NamedSharding(mesh, spec_of([splits[0], *splits[role.stacked :]]))
    is_vectors = len(state) == 2 and state[0] == role.layers(shape)
    return NamedSharding(mesh, spec_of(splits[:1])) if is_vectors else None


def _view_shape(role: Role, shape: Shape) -> Shape:
    return ((role.layers(shape),) if role.stacked else ()) + role.axes(shape)


def _mergeable_splits(role: Role, shape: Shape, sizes: Sizes) -> tuple[Axes, ...] | None:
    """A sharding under which the stacked axes can be merged, if the weight's own is not one.

    Merged with the layers before them, a device's experts would lie scattered, and the compiler
    would gather them all. So their mesh axes move to the first other dimension that they divide.
    """
    splits = list(splits_of(role.spec or (), len(shape), sizes))
    scattering = [dim for dim in range(1, role.stacked) if splits[dim]]
    for dim in scattering:
        moving, splits[dim] = splits[dim], ()
        for target in (0, *range(role.stacked, len(shape))):
            if shape[target] % ways(sizes, splits[target] + moving) == 0:
                splits[target] += moving
                break
    return tuple(splits) if scattering else None
