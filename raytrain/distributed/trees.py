"""Takes a user's pytree apart into arrays by path, and puts it together again."""

import sys
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from raytrain.distributed.shards import path_name
from raytrain.errors import ConfigError

SCALARS = (bool, int, float, complex)


def is_array(leaf: Any) -> bool:
    """Whether it is an array of numbers or random keys: JAX's or NumPy's, traced or abstract."""
    if isinstance(leaf, type) or not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
        return False
    return getattr(leaf.dtype, "kind", "key") not in tuple("OSUMm")


def to_jax(leaf: Any, path: str) -> jax.Array:
    """The leaf as a JAX array. It refuses 64-bit integers that JAX would silently wrap around."""
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "iu":
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
        if not np.array_equal(leaf.astype(dtype), leaf):
            raise ConfigError(f"'{path}' has {leaf.dtype} values that do not fit JAX's {dtype}.")
    return jnp.asarray(leaf)


def equinox_module() -> Any:
    """`equinox.Module` for `isinstance`, without importing Equinox to find that it is not used."""
    return getattr(sys.modules.get("equinox"), "Module", ())


def leaf_paths(tree: Any, subject: str) -> list[str]:
    """The path of each leaf. A tree that is one array has the path "value"."""
    found = [path_name(keys) or "value" for keys, _ in jax.tree.leaves_with_path(tree)]
    parents = {path[:end] for path in found for end, char in enumerate(path) if char == "/"}
    seen = set()
    for path in found:
        if (name := path.replace("/", ".")) in seen or path in parents:
            raise ConfigError(
                f"{subject}: two arrays would be saved under '{name}'. Take '.' and '/' out of the "
                "keys that lead to them."
            )
        seen.add(name)
    return found


def outline(tree: Any, kept: Collection[str], path: str = "") -> Any:
    """The tree as plain lists and dicts, with the path of each `kept` leaf in its place.

    Sequences become lists, and other leaves None.
    """
    if tree is None or jax.tree_util.all_leaves([tree]):
        return (path or "value") if (path or "value") in kept else None
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    nodes = {
        keys[0]: outline(child, kept, f"{path}/{path_name(keys)}" if path else path_name(keys))
        for keys, child in children
    }
    if type(tree) in (list, tuple):
        return list(nodes.values())
    return {_plain_key(key): node for key, node in nodes.items()}


def _plain_key(entry: Any) -> str | int:
    key: Any = getattr(entry, "key", None)
    return key if type(key) in (str, int) else path_name([entry])
