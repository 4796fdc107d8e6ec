"""Decides how each array of a user's state is split over the mesh."""

from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from raytrain import paths
from raytrain.axes import Spec
from raytrain.distributed.shards import path_name
from raytrain.errors import ConfigError, did_you_mean
from raytrain.trainer.model.sharding import default_spec, fit_spec
from raytrain.trainer.model.tree_layers import annotations


def shard_state(
    tree: Any, shapes: Mapping[str, Any], given: Any, rules: Mapping[str, Spec], mesh: Mesh
) -> dict[str, NamedSharding]:
    """By path: as `given`, else by rule, else by Flax's annotation, else over fsdp."""
    asked, annotated = _given_specs(given, shapes, mesh), annotations(tree)
    for pattern in rules:
        if not any(_matches(path, pattern) for path in shapes):
            raise ConfigError(
                f"model_parallel.rules: '{pattern}' matches no array of the state. "
                + did_you_mean(pattern, shapes)
            )

    def spec_of(path: str, shape: tuple[int, ...]) -> P:
        if path in asked:
            # One spec for a subtree, such as an optimizer's state, passes over its counters.
            spec, is_exact = asked[path]
            owner = f"run.restore: the sharding of '{path}'"
            return fit_spec(spec, shape, mesh, owner) if shape or is_exact else P()
        for pattern, spec in rules.items():
            # An optimizer may keep a weight's statistics in fewer dimensions than the weight has.
            if _matches(path, pattern) and len(spec) <= len(shape):
                return fit_spec(
                    spec, shape, mesh, f"model_parallel.rules['{pattern}'], on '{path}',"
                )
        if path in annotated and len(annotated[path]) <= len(shape):
            return fit_spec(annotated[path], shape, mesh, f"The annotation of '{path}'")
        return default_spec(shape, mesh)

    return {path: NamedSharding(mesh, spec_of(path, like.shape)) for path, like in shapes.items()}


def _matches(path: str, pattern: str) -> bool:
    """Whether a rule matches from any level, so that a weight's covers its moments and averages."""
    return paths.matches(path, [pattern, f"*/{pattern}"])


def _given_specs(given: Any, shapes: Mapping[str, Any], mesh: Mesh) -> dict[str, tuple[Spec, bool]]:
    """For each array that `given` covers, its spec, and whether that was for it alone."""
    specs: dict[str, tuple[Spec, bool]] = {}
    for keys, entry in jax.tree.leaves_with_path(given, is_leaf=lambda node: isinstance(node, P)):
        at = path_name(keys)
        if isinstance(entry, NamedSharding) and entry.mesh == mesh:
            entry = entry.spec
        if not isinstance(entry, P):
            raise ConfigError(
                f"run.restore: shardings holds {entry!r:.80}{f' at {at!r}' * bool(at)}. Give a "
                "PartitionSpec, or a NamedSharding on run.mesh."
            )
        if not (covered := [p for p in shapes if not at or f"{p}/".startswith(f"{at}/")]):
            raise ConfigError(
                f"run.restore: shardings has '{at}', and the state has not. "
                + did_you_mean(at, shapes)
            )
        specs |= {path: (tuple(entry), path == at) for path in covered}
    return specs
