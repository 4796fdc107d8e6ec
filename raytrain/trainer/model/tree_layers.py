"""What the containers in a pytree say of its arrays: Flax's annotations, and Equinox's layers."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
from flax import linen, nnx

from raytrain import paths
from raytrain.axes import AXES, Spec, axis_names
from raytrain.distributed.shards import path_name
from raytrain.optim.roles import Role, Shape, guess_role
from raytrain.trainer.model.param_roles import find_heads

_ATTENTION_INPUTS = {"query": 1, "key": 1, "value": 1, "out": 2}
"""Of a Linen attention kernel's three axes, how many are inputs."""


def _nodes(tree: Any, is_wanted: Callable[[Any], bool]) -> Iterator[tuple[str, Any]]:
    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=is_wanted):
        if is_wanted(node):
            yield path_name(keys), node


def boxes(tree: Any) -> dict[str, Any]:
    """Flax's wrappers around single arrays, by the path of the array inside."""
    found = _nodes(tree, lambda node: isinstance(node, nnx.Variable | linen.meta.AxisMetadata))
    return {f"{path}/value".lstrip("/"): box for path, box in found}


def annotation_of(box: Any) -> Spec | None:
    """The sharding that a wrapper asks for. Linen's may name logical axes, which say nothing."""
    if isinstance(box, nnx.Variable) and box.get_metadata().get("out_sharding"):
        return tuple(nnx.get_partition_spec(box).get_raw_value())
    if isinstance(box, linen.Partitioned):
        names = {name for entry in box.names for name in axis_names(entry)}
        return tuple(box.names) if names and names <= set(AXES) else None
    return None


def annotations(tree: Any) -> dict[str, Spec]:
    return {path: spec for path, box in boxes(tree).items() if (spec := annotation_of(box))}


def _equinox_layers(tree: Any) -> dict[str, Any]:
    """Equinox's linear, convolution and embedding layers, by the path of their weight."""
    if not (equinox := sys.modules.get("equinox")):
        return {}
    kinds = equinox.nn.Linear, equinox.nn.Conv, equinox.nn.ConvTranspose, equinox.nn.Embedding
    found = _nodes(tree, lambda node: isinstance(node, kinds))
    return {f"{path}/weight".lstrip("/"): layer for path, layer in found}


def flax_axis_orders(tree: Any) -> dict[str, tuple[int, ...]]:
    """For Equinox's weights, whose outputs come first, the transposition that puts them last."""
    orders = {}
    for path, layer in _equinox_layers(tree).items():
        if not hasattr(layer, "num_embeddings"):
            ndim = len(layer.weight.shape)
            out = ndim - 2 - getattr(layer, "num_spatial_dims", 0)
            orders[path] = (*range(out), *range(out + 2, ndim), out + 1, out)
    return orders


def tree_roles(tree: Any, shapes: Mapping[str, Shape], scanned: Iterable[str]) -> dict[str, Role]:
    """The role of each weight, whose shape is given in Flax's order of axes."""
    layers, boxed, roles = _equinox_layers(tree), boxes(tree), {}
    for path, shape in shapes.items():
        name = path.removesuffix("/value") if path in boxed else path
        role = guess_role(name, shape, int(paths.matches(path, scanned)))
        *_, parent, leaf = f"/{name}".split("/")
        if hasattr(layer := layers.get(path), "num_embeddings"):
            role = Role("embedding", len(shape) - 2, 1)
        elif layer is not None:
            stacked = len(shape) - 2 - getattr(layer, "num_spatial_dims", 0)
            role = Role("head" if role.kind == "head" else "matrix", stacked)
        elif leaf == "kernel" and len(shape) - role.stacked == 3 and parent in _ATTENTION_INPUTS:
            role = Role("matrix", role.stacked, _ATTENTION_INPUTS[parent])
        if role.kind != "vector" and len(shape) - role.stacked == 2:
            role = dataclasses.replace(role, inputs=1)
        roles[path] = role
    if not any(role.kind == "head" for role in roles.values()):
        dense = [
            path
            for path, role in roles.items()
            if (role.kind, role.stacked, len(shapes[path])) == ("matrix", 0, 2)
        ]
        for path in find_heads({}, shapes, roles, dense):
            roles[path] = dataclasses.replace(roles[path], kind="head")
    return roles
