"""Decides how each array of the state is split over the mesh."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from raytrain import paths
from raytrain.axes import (
    ANNOTATED_AXES,
    AXES,
    BATCH_AXES,
    WEIGHT_AXES,
    Spec,
    axis_names,
    check_spec,
)
from raytrain.distributed.shards import path_name
from raytrain.errors import ConfigError, did_you_mean
from raytrain.trainer.model.skeleton import Skeleton
from raytrain.trainer.state import PyTree

# Gathering a shorter vector costs more time than its shards save memory.
SHORTEST_SHARDED_VECTOR = 2**16


def default_spec(shape: Sequence[int], mesh: Mesh) -> P:
    """Split the largest dimension that the fsdp and expert axes divide."""
    axes = tuple(name for name in WEIGHT_AXES if mesh.shape[name] > 1)
    ways = math.prod(mesh.shape[name] for name in axes)
    fitting = [dim for dim, size in enumerate(shape) if size and size % ways == 0]
    if ways == 1 or not fitting or (len(shape) == 1 and shape[0] < SHORTEST_SHARDED_VECTOR):
        return P()
    return P(*[None] * max(fitting, key=lambda dim: shape[dim]), axes)


def fit_spec(spec: Spec, shape: Sequence[int], mesh: Mesh, owner: str) -> P:
    """Check a requested spec. The axes of the batch are dropped where they do not divide."""
    if len(spec) > len(shape):
        raise ConfigError(f"{owner} has {len(spec)} entries, but the shape is {tuple(shape)}.")
    check_spec(spec, owner)
    fitted = []
    for entry, size in zip(spec, shape, strict=False):
        names = [name for name in axis_names(entry) if mesh.shape[name] > 1]
        if size % math.prod(mesh.shape[name] for name in names):
            names = [name for name in names if name not in BATCH_AXES]
        if size % (ways := math.prod(mesh.shape[name] for name in names)):
            raise ConfigError(
                f"{owner} splits a dimension of size {size} over {' and '.join(names)} "
                f"({ways} ways), which does not divide it. Change model_parallel.{names[0]}."
            )
        fitted.append(tuple(names) or None)
    return P(*fitted)


def shard_variables(
    skeleton: Skeleton, rules: Mapping[str, Spec], mesh: Mesh
) -> dict[str, jax.ShapeDtypeStruct]:
    """Every stored variable with its sharding: by rule, else by annotation, else over fsdp."""
    stored = [*skeleton.trainable, *skeleton.frozen, *skeleton.buffers]
    for pattern in rules:
        if not any(skeleton.matches(path, [pattern]) for path in stored):
            raise ConfigError(
                f"model_parallel.rules: '{pattern}' matches no variable of the model. "
                + did_you_mean(pattern, stored)
            )
    sharded = {}
    for path in stored:
        like = skeleton.shapes[path]
        if (rule := next((p for p in rules if skeleton.matches(path, [p])), None)) is not None:
            owner = f"model_parallel.rules['{rule}'], on '{path}',"
            spec = fit_spec(rules[rule], like.shape, mesh, owner)
        elif (annotation := skeleton.annotations.get(path)) is not None:
            spec = fit_spec(annotation, like.shape, mesh, f"model: the annotation of '{path}'")
        else:
            spec = default_spec(like.shape, mesh)
        sharded[path] = with_sharding(like, NamedSharding(mesh, spec))
    return sharded


def idle_axes(variables: PyTree, mesh: Mesh) -> list[str]:
    """A warning for each axis that was meant to split these variables, and hardly does."""
    leaves = jax.tree.leaves(variables)

    def share(axis: str) -> float:
        split = (x for x in leaves if any(axis in axis_names(entry) for entry in x.sharding.spec))
        return sum(x.size for x in split) / max(sum(x.size for x in leaves), 1)

    warnings = []
    for axis in ANNOTATED_AXES:
        if (ways := mesh.shape[axis]) > 1 and not share(axis):
            waste = "hold the same weights" if axis in BATCH_AXES else "repeat each other's work"
            warnings.append(
                f"model_parallel.{axis} is {ways}, but no weight is split over it, so those "
                f"devices {waste}. Annotate the model, set model_parallel.rules, or use fsdp."
            )
    if (ways := mesh.shape["fsdp"]) > 1 and share("fsdp") < 0.5:
        warnings.append(
            f"model_parallel.fsdp is {ways}, but {1 - share('fsdp'):.0%} of the weights are not "
            f"split over it: {ways} divides none of their dimensions, or their annotations or "
            "rules leave it out. `raytrain plan` shows each one."
        )
    return warnings


def with_sharding(like: Any, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)


def weight_of(path: str, like: Any, weights: Mapping[str, Any]) -> str | None:
    """The weight whose path ends `path`, and whose shape the array has."""
    parts = path.split("/")
    endings = ("/".join(parts[start:]) for start in range(len(parts)))
    return next((p for p in endings if p in weights and weights[p].shape == like.shape), None)


def follow_params(
    tree: PyTree,
    params: PyTree,
    mesh: Mesh,
    special: Callable[[str, Any], NamedSharding | None] = lambda path, leaf: None,
) -> PyTree:
    """Shard each leaf like the parameter whose path ends its own and whose shape it has."""
    weights = paths.flatten(params)

    def shard(key_path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
        path = path_name(key_path)
        if sharding := special(path, leaf):
            return with_sharding(leaf, sharding)
        if (weight := weight_of(path, leaf, weights)) is not None:
            return with_sharding(leaf, weights[weight].sharding)
        return with_sharding(leaf, NamedSharding(mesh, default_spec(leaf.shape, mesh)))

    return jax.tree.map_with_path(shard, tree)


def shardings_of(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def shard_bytes(tree: PyTree) -> int:
    """The bytes that one device holds of a tree of sharded arrays, real or abstract."""
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(tree)
    )


def global_norm(tree: PyTree, shardings: PyTree) -> jax.Array:
    """The L2 norm of a sharded tree, in one collective.

    Left to the compiler it takes one for each leaf, and those come between the gradients' own
    collectives, which then cannot be combined.
    """
    leaves, placed = jax.tree.leaves(tree), jax.tree.leaves(shardings)
    splits = [{name for entry in each.spec for name in axis_names(entry)} for each in placed]
    axes = tuple(name for name in AXES if any(name in split for split in splits))

    def squares(shards: list[jax.Array]) -> jax.Array:
        total = jnp.float32(0)
        for shard, each, split in zip(shards, placed, splits, strict=True):
            copies = math.prod(each.mesh.shape[name] for name in axes if name not in split)
            real = jnp.abs(shard) if jnp.iscomplexobj(shard) else shard
            total += jnp.square(real.astype(jnp.float32)).sum() / copies
        return jax.lax.psum(total, axes)

    if axes:
        specs = ([each.spec for each in placed],)
        squares = jax.shard_map(
            squares, mesh=placed[0].mesh, in_specs=specs, out_specs=P(), check_vma=False
        )
    return jnp.sqrt(squares(leaves))
