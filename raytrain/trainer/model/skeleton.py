"""The model without its arrays: takes an NNX module apart and puts it together again."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from raytrain import paths
from raytrain.checkpoint.matching import ModelPaths
from raytrain.errors import ConfigError, did_you_mean
from raytrain.models import graph, lora
from raytrain.records.formatting import some
from raytrain.trainer.model.construction import Construction
from raytrain.trainer.model.tree_layers import annotation_of
from raytrain.trainer.state import PyTree

_REWRITING_LAYERS = (nnx.SpectralNorm, nnx.WeightNorm)
"""These write their results over the weights of the layer inside them."""


def _has_dtype(kind: Any, array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, kind))


def _rounding_warnings(weights: dict[str, Any]) -> list[str]:
    """A warning for each type among the trainable weights that is too coarse for small updates."""
    coarse: dict[Any, list[str]] = {}
    for path, like in weights.items():
        if like.size and jnp.finfo(like.dtype).bits < 32:
            coarse.setdefault(like.dtype, []).append(path)
    return [
        f"Trainable weights are stored in {dtype} ({some(names, 3)}), which rounds away an update "
        f"below about 1/{2 / float(jnp.finfo(dtype).eps):.0f} of a weight's size, so they may "
        "never move. Create them in float32 (param_dtype), and set trainer.compute_dtype for speed."
        for dtype, names in coarse.items()
    ]


class Skeleton:
    """A model's structure, with its variables sorted into trainable, frozen and buffers.

    `tree_model.make_skeleton` makes one.
    """

    variables: dict[str, Any]
    """What holds each array: an `nnx.Variable`, or for a plain array its shape."""

    def __init__(
        self, construction: Construction, frozen: Sequence[str], compute_dtype: str
    ) -> None:
        self._frozen_patterns = frozen
        self._dtype = None if compute_dtype == "float32" else jnp.dtype(compute_dtype)
        self._construction = construction
        self.shapes = self._construction.shapes
        self.abstract_model = self._construction.assemble(self.shapes, abstract=True)
        self._sort_variables()
        self.annotations = {path: annotation_of(holder) for path, holder in self.variables.items()}
        weights = {path: self.shapes[path] for path in self.trainable}
        self.warnings = self._construction.warnings + _rounding_warnings(weights)

    def _sort_variables(self) -> None:
        holders = {path: holder for path, holder, _ in graph.leaves(self.abstract_model)}
        self.variables = {path: holders.get(path, like) for path, like in self.shapes.items()}
        streams = graph.stream_modules(self.abstract_model)
        self.streams = [p for p in self._of_type(nnx.RngState) if p.rpartition("/")[0] in streams]
        stored = [path for path in self.variables if path not in self.streams]
        self.names = graph.all_paths(self.abstract_model, stored)
        self._weights = {
            p for p in self._of_type(nnx.Param) if _has_dtype(jnp.inexact, self.shapes[p])
        }
        frozen = self._named_as_frozen(stored) | set(self._of_type(graph.Frozen))
        self.trainable = [path for path in stored if path in self._weights and path not in frozen]
        if not self.trainable:
            raise ConfigError(
                "model: there is nothing to train. It needs a float nnx.Param that `frozen` "
                "does not name."
            )
        self.frozen = [path for path in stored if path in frozen]
        self.buffers = [p for p in stored if p not in frozen and p not in self._weights]

    def _named_as_frozen(self, stored: list[str]) -> set[str]:
        for pattern in self._frozen_patterns:
            if not any(self.matches(path, [pattern]) for path in stored):
                names = self._modules_above(stored).union(*self.names.values()) - {""}
                raise ConfigError(
                    f"frozen: '{pattern}' matches no variable of the model. "
                    + did_you_mean(pattern, names)
                )
        return {path for path in stored if self.matches(path, self._frozen_patterns)}

    @property
    def untrained_weights(self) -> list[str]:
        """The frozen variables. A pytree's frozen weights are among its buffers."""
        return [*self.frozen, *(path for path in self.buffers if path in self._weights)]

    def _of_type(self, kind: Any) -> list[str]:
        return [path for path, holder in self.variables.items() if isinstance(holder, kind)]

    def matches(self, path: str, patterns: Sequence[str]) -> bool:
        """Whether a pattern names this stored variable, by any of the paths that lead to it."""
        return any(paths.matches(name, patterns) for name in self.names[path])

    @property
    def model_paths(self) -> ModelPaths:
        """What a checkpoint's reader needs to know besides the stored paths."""
        bare = self._of_type(jax.ShapeDtypeStruct | nnx.RngState)
        return ModelPaths(
            aliases={n: path for path, names in self.names.items() for n in sorted(names - {path})},
            once_omitted=frozenset(bare).difference(self.streams),
            once_stored=frozenset(self._construction.sown),
            adapter_scalings=lora.adapter_scalings(self.abstract_model),
            merge_kernel=lora.merge_kernel,
        )

    @property
    def depends_on_micro_batches(self) -> bool:
        """Whether the way that a batch is cut into micro-batches may change the result.

        It may if the model draws random numbers, keeps statistics, rewrites weights, or says so.
        """
        modules = self._modules()
        says_so = any(getattr(each, "depends_on_micro_batches", False) for _, each in modules)
        return bool(says_so or self.streams or self.buffers or self._rewriting_layers())

    def partition(self, leaves: dict[str, Any]) -> tuple[PyTree, PyTree, PyTree]:
        """Values by path as the state's `params`, `frozen` and `buffers`."""
        params, frozen, buffers = (
            paths.nest({path: leaves[path] for path in part})
            for part in (self.trainable, self.frozen, self.buffers)
        )
        return params, frozen, buffers

    def initialize(self, seed: jax.Array) -> tuple[PyTree, PyTree, PyTree]:
        """The constructor's arrays. Call this under `jit`, so that nothing is built whole."""
        return self.partition(self._construction.first_arrays(seed))

    def merge(
        self,
        params: PyTree,
        frozen: PyTree,
        buffers: PyTree,
        *,
        train: bool,
        key: jax.Array | None = None,
        cast: bool = False,
    ) -> Any:
        """A module over these arrays. `key` seeds its streams; `cast` applies the compute type."""
        leaves = {**paths.flatten(params), **paths.flatten(frozen), **paths.flatten(buffers)}
        cast = cast and self._dtype is not None
        if cast:
            exact = self._rewriting_layers()
            for path in sorted(self._weights):
                if _has_dtype(jnp.floating, leaves[path]) and not self.matches(path, exact):
                    leaves[path] = leaves[path].astype(self._dtype)
        for index, path in enumerate(self.streams):
            like = self.shapes[path]
            if isinstance(self.variables[path], nnx.RngKey):
                stream = jax.random.fold_in(jax.random.key(0) if key is None else key, index)
                leaves[path] = jax.random.split(stream, like.shape) if like.shape else stream
            else:
                leaves[path] = jnp.zeros(like.shape, like.dtype)
        model = self._construction.assemble(leaves)
        self.set_mode(model, train)
        # A layer that is told to compute in a real type discards imaginary parts.
        if cast and not any(_has_dtype(jnp.complexfloating, like) for like in self.shapes.values()):
            for _, module in nnx.iter_modules(model):
                is_free = getattr(module, "dtype", False) is None
                if is_free and not isinstance(module, _REWRITING_LAYERS):
                    module.dtype = self._dtype  # type: ignore[attr-defined]
        return model

    def _rewriting_layers(self) -> list[str]:
        """Patterns for the layers whose weights would be left rounded if they were cast."""
        modules = self._modules()
        return [graph.join(at) or "*" for at, m in modules if isinstance(m, _REWRITING_LAYERS)]

    def _modules(self) -> Iterable[tuple[Any, nnx.Module]]:
        """Each NNX module with the parts of its path. A plain pytree has none."""
        return () if self._construction.is_tree else nnx.iter_modules(self.abstract_model)

    def set_mode(self, model: nnx.Module, train: bool) -> None:
        """Put the model in train or eval mode. What is wholly frozen stays in eval mode."""
        model.train() if train else model.eval()
        learning = self._modules_above(self.trainable)
        holding_frozen = self._modules_above(self.frozen)
        modules = {graph.join(parts): module for parts, module in nnx.iter_modules(model)}
        for path, names in graph.all_paths(model, modules).items():
            named = any(paths.matches(name, self._frozen_patterns) for name in names)
            if (named or path in holding_frozen) and path not in learning:
                modules[path].eval()

    def _modules_above(self, variables: Sequence[str]) -> set[str]:
        parts = [name.split("/") for path in variables for name in self.names[path]]
        return {"/".join(path[:n]) for path in parts for n in range(len(path))}

    def statistics(self, buffers: PyTree) -> list[jax.Array]:
        """The batch statistics among the buffers. Others, such as masks, may hold infinities."""
        arrays = paths.flatten(buffers)
        return [arrays[p] for p in self.buffers if isinstance(self.variables[p], nnx.BatchStat)]
