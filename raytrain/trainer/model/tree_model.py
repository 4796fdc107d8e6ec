"""A model that is a plain pytree, such as a dict of arrays or an Equinox module."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from raytrain import paths
from raytrain.checkpoint.matching import ModelPaths
from raytrain.distributed import trees
from raytrain.distributed.shards import by_path, path_name
from raytrain.errors import ConfigError
from raytrain.records.formatting import some
from raytrain.trainer.model import tree_layers
from raytrain.trainer.model.construction import Construction
from raytrain.trainer.model.forward import Arrays, ForwardPasses, Result, only_hands_back
from raytrain.trainer.model.skeleton import Skeleton
from raytrain.trainer.state import PyTree


class TreeSkeleton(Skeleton):
    """The skeleton of a model that is a plain pytree.

    Inexact arrays train unless `frozen` names them. All others are buffers, which the loss may
    replace. Leaves that are no arrays stay as the model's function made them.
    """

    def _sort_variables(self) -> None:
        model = self.abstract_model
        boxes = tree_layers.boxes(model)
        self.variables = {path: boxes.get(path, like) for path, like in self.shapes.items()}
        self.streams, self.names = [], {path: {path} for path in self.shapes}
        self._weights = {
            path
            for path, holder in self.variables.items()
            if jnp.issubdtype(self.shapes[path].dtype, jnp.inexact)
            and (isinstance(holder, nnx.Param) or not isinstance(holder, nnx.Variable))
        }
        named = self._named_as_frozen(list(self.shapes))
        self.trainable = [path for path in self.shapes if path in self._weights - named]
        if not self.trainable:
            raise ConfigError(
                "model: there is nothing to train. It needs a float array that is not `frozen`."
            )
        self.frozen, self.buffers = [], [p for p in self.shapes if p not in set(self.trainable)]

    @property
    def model_paths(self) -> ModelPaths:
        """In plain Orbax's checkpoints, a '/' within a key, as Haiku has them, reads as '.'."""
        aliases = {
            "/".join(path_name([key]).replace("/", ".") for key in keys): path_name(keys)
            for keys, _ in jax.tree.leaves_with_path(self.abstract_model)
        }
        return ModelPaths(
            {a: path for a, path in aliases.items() if a != path and path in self.shapes}
        )

    def merge(
        self,
        params: PyTree,
        frozen: PyTree,
        buffers: PyTree,
        *,
        train: bool,
        key: jax.Array | None = None,
        cast: bool = False,
    ) -> PyTree:
        leaves = {**paths.flatten(params), **paths.flatten(buffers)}
        if cast and self._dtype is not None:
            floats = (
                p for p in sorted(self._weights) if jnp.issubdtype(leaves[p].dtype, jnp.floating)
            )
            leaves |= {path: leaves[path].astype(self._dtype) for path in floats}
        model = self.assemble(leaves)
        if not train and (equinox := sys.modules.get("equinox")):
            model = equinox.nn.inference_mode(model)
        return model

    def assemble(self, arrays: Mapping[str, Any]) -> PyTree:
        return self._construction.assemble(arrays)

    def as_users(self, params: PyTree) -> PyTree:
        """Nested weights in the model's own structure, with None for all that does not train."""
        given, structure = paths.flatten(params), jax.tree.structure(self.abstract_model)
        return jax.tree.unflatten(structure, map(given.get, self._construction.order))

    def from_users(self, tree: PyTree) -> PyTree:
        return paths.nest(arrays_of(tree))

    def statistics(self, buffers: PyTree) -> list[jax.Array]:
        return []


def arrays_of(model: PyTree) -> Arrays:
    leaves = zip(trees.leaf_paths(model, "model"), jax.tree.leaves(model), strict=True)
    return {path: leaf for path, leaf in leaves if trees.is_array(leaf)}


def _numbers_of(model: PyTree) -> dict[str, Any]:
    """The Python numbers by path, but no bools: the loss may have switched a layer's mode."""
    return {path: leaf for path, leaf in by_path(model).items() if type(leaf) in (int, float)}


class TreePasses(ForwardPasses):
    """Forward passes over a pytree, which changes only by being the third result of the loss."""

    _skeleton: TreeSkeleton

    def run(
        self, call: Callable[[Any], tuple[Result, Any]], model: Any, params: PyTree, buffers: PyTree
    ) -> tuple[Result, Arrays, PyTree]:
        given, stored = arrays_of(model), paths.flatten(buffers)
        result, returned = call(model)
        if returned is None:
            return result, {}, buffers
        changed = self._changed(call, given, returned)
        if trained := [repr(path) for path in changed if path not in stored]:
            raise ConfigError(
                f"loss: the model that it returns has new values for {some(trained, 4)}, which the "
                "optimizer trains. Name them in `frozen`, if they are statistics or the like."
            )
        # A running average would stall if each step rounded it to the compute type.
        if exact := {p: stored[p] for p in changed if given[p].dtype != stored[p].dtype}:
            result, returned = call(self._skeleton.assemble(given | exact))
        now = arrays_of(returned)
        return result, {}, paths.updated(buffers, {p: self._fitted(p, now[p]) for p in changed})

    def buffers_of(self, model: Any) -> PyTree:
        now = arrays_of(model)
        return paths.nest(
            {path: self._fitted(path, now.get(path)) for path in self._skeleton.buffers}
        )

    def _changed(self, call: Callable[[Any], Any], given: Arrays, returned: Any) -> list[str]:
        now = arrays_of(returned)
        if differing := sorted(now.keys() ^ given.keys()):
            raise ConfigError(
                "loss: its third result must be the whole model, in the structure that it was "
                f"given. They differ in {some(map(repr, differing), 4)}."
            )

        fixed = _numbers_of(self._skeleton.abstract_model).items()
        if lost := [repr(path) for path, _ in fixed - _numbers_of(returned).items()]:
            raise ConfigError(
                f"loss: the model that it returns has another {some(sorted(lost), 4)}, but a "
                "Python number is not carried. Make it an array, and name it in `frozen`."
            )

        def is_kept(wanted: Sequence[str]) -> bool:
            def run() -> list[jax.Array]:
                left = arrays_of(call(self._skeleton.assemble(given))[1])
                return [left[path] for path in wanted]

            return only_hands_back(run)

        # An array that has only passed through `jit` or `vmap` comes back as another object.
        new = [path for path in given if now[path] is not given[path]]
        weights = [path for path in new if path not in self._skeleton.buffers]
        return (
            [path for path in new if path not in weights]
            if not weights or is_kept(weights)
            else new
        )


def make_skeleton(
    factory: Any, frozen: Sequence[str], compute_dtype: str, seed: int = 0
) -> Skeleton:
    """The skeleton of whichever kind of model `factory` makes. Use it under the mesh."""
    construction = Construction(factory, seed)
    return (TreeSkeleton if construction.is_tree else Skeleton)(construction, frozen, compute_dtype)
