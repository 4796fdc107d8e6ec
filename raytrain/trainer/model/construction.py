"""Traces a model's constructor into its structure and a function that makes its first arrays."""

import functools
import gc
import types
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend.core import jaxpr_as_fun

from raytrain.config.core.lazy import Lazy, seed_parameter
from raytrain.distributed import trees
from raytrain.errors import ConfigError
from raytrain.models import graph
from raytrain.trainer.model.flax_hooks import noting_sown, remove_sown, tracers_as_data

_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


class Construction:
    """The traced result of a model's constructor: its structure and shapes. Use it under the mesh.

    It is traced, so that no array is made whole. A constructor that reads an array's values, or
    keeps an array where Flax does not look (in a closure, say), is run again with its constants
    computed at once. If that is not enough, its random arrays are too, from `seed`.
    """

    def __init__(self, factory: Lazy, seed: int) -> None:
        self._factory = factory
        self.is_tree = False
        """Whether the model is a plain pytree, and no NNX module."""
        self.warnings: list[str] = []
        self.sown: set[str] = set()
        """The paths of the arrays that the constructor sowed, which are left out."""
        if self._succeeds(self._construct):
            return
        with jax.set_mesh(None):
            if self._succeeds(self._construct_eagerly):
                return
            self._trace(lambda _: self._construct_eagerly(seed))
        self.warnings.append(
            "The model's constructor reads a random array, or keeps one where Flax cannot see it, "
            "so every host builds the whole model. An array that Flax cannot see is not saved, "
            "but made again from trainer.seed: keep it in an attribute or in nnx.data(...)."
        )

    def first_arrays(self, seed: jax.Array) -> dict[str, jax.Array]:
        """The arrays as the constructor leaves them. Call this under `jit`."""
        return dict(zip(self.shapes, jaxpr_as_fun(self._jaxpr)(seed), strict=True))

    def assemble(self, arrays: Mapping[str, Any], *, abstract: bool = False) -> Any:
        """A new model over these arrays."""
        leaves = {**self._constants, **arrays}
        if self.is_tree:
            return self._values.unflatten(leaves[path] for path in self.order)
        if not abstract:
            leaves |= {path: jax.new_ref(leaves[path]) for path in self._refs}
        return nnx.merge(self._graphdef, self._values.unflatten(leaves[p] for p in self.order))

    def _succeeds(self, construct: Callable[[Any], list[jax.Array]]) -> bool:
        try:
            self._trace(construct)
        except _NEEDS_VALUES:
            return False
        return not _holds_tracer([self._graphdef, self._values, self._constants])

    def _trace(self, construct: Callable[[Any], list[jax.Array]]) -> None:
        self._jaxpr = jax.make_jaxpr(construct)(jax.ShapeDtypeStruct((), jnp.uint32))
        stored = [path for path in self.order if path not in self._constants]
        self.shapes = {
            path: jax.ShapeDtypeStruct(aval.shape, aval.dtype)
            for path, aval in zip(stored, self._jaxpr.out_avals, strict=True)
        }

    def _construct_eagerly(self, seed: Any) -> list[jax.Array]:
        with jax.ensure_compile_time_eval():
            return self._construct(seed)

    def _construct(self, seed: Any) -> list[jax.Array]:
        model = self._build(seed)
        if self.is_tree:
            return self._take_tree(model)
        self._graphdef, flat = nnx.flatten(model)
        values, structure = jax.tree.flatten([graph.raw_value(holder) for _, holder in flat])
        self._values: Any = structure
        leaves = list(graph.leaves(model))
        self.order = [path for path, _, _ in leaves]
        _check_distinct(self.order)
        self._refs = [p for p, v in zip(self.order, values, strict=True) if graph.is_ref(v)]
        self._constants = {path: value for path, _, value in leaves if not graph.is_numeric(value)}
        arrays = []
        for path, holder, value in leaves:
            if path not in self._constants:
                array = jnp.asarray(value)
                arrays.append(_strongly_typed(array))
                if isinstance(holder, nnx.Variable):
                    holder.set_raw_value(_Stale(path, array))
            elif isinstance(holder, nnx.Variable):
                raise ConfigError(
                    f"model: the variable '{path}' holds a {type(value).__name__}. "
                    "Variables hold arrays and numbers: make it a plain attribute."
                )
        return arrays

    def _take_tree(self, model: Any) -> list[jax.Array]:
        leaves, self._values = jax.tree.flatten(model)
        self._graphdef, self.order = None, trees.leaf_paths(model, "model")  # type: ignore[assignment]
        by_path = dict(zip(self.order, leaves, strict=True))
        self._constants = {path: leaf for path, leaf in by_path.items() if not trees.is_array(leaf)}
        arrays = (trees.to_jax(x, path) for path, x in by_path.items() if trees.is_array(x))
        return list(map(_strongly_typed, arrays))

    def _build(self, seed: Any) -> Any:
        rngs = nnx.Rngs()
        rngs.default = _Stream(jax.random.key(seed), tag="default")  # type: ignore[attr-defined]
        # The initialiser's output shardings place the variables, by rules as well as annotations.
        with nnx.use_eager_sharding(False), tracers_as_data(), noting_sown() as sown:
            name = seed_parameter(self._factory)
            model = self._factory.build(**{name: rngs if name == "rngs" else jax.random.key(seed)})
        self.is_tree = not isinstance(model, nnx.Module)
        if self.is_tree:
            _check_tree(model, f"model: {self._factory!r} returned a {type(model).__name__}")
        elif sown:  # Or what `lazy_init` sowed would come first among every step's values.
            self.sown = remove_sown(model, sown)
        return model


class _Stream(nnx.RngStream):
    """Flax's random stream with the same keys, but without its query of the count's sharding.
    Under a trace each query raises an error that searches the trace, which takes quadratic time."""

    def __call__(self) -> jax.Array:
        count = self.count[...]
        self.count.set_value(count + 1)
        return jax.random.fold_in(self.key[...], count)


class _Stale:
    """Replaces an array in the constructor's own module, to raise if a closure still uses it."""

    def __init__(self, path: str, like: jax.Array) -> None:
        self._path = path
        self.shape, self.dtype, self.ndim, self.size = like.shape, like.dtype, like.ndim, like.size

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError(
            f"model: '{self._path}' is reached through a function or object that the constructor "
            "made, such as a lambda or a bound method. That refers to the module as it was built, "
            "not to the weights being trained. Use a method, or pass the module as an argument."
        )

    __getitem__ = __setitem__ = __array__ = __jax_array__ = astype = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = __matmul__ = __rmatmul__ = _refuse


def _strongly_typed(array: jax.Array) -> jax.Array:
    """The array without JAX's weak type, which a stored copy would not have."""
    return array.astype(array.dtype) if array.weak_type else array


def _check_tree(model: Any, returned: str) -> None:
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Module))
    if any(isinstance(node, nnx.Module) for node in nodes):
        raise ConfigError(f"{returned} that holds NNX modules. Put them into an nnx.Dict.")
    if not any(map(trees.is_array, nodes)):
        raise ConfigError(
            f"{returned}, not an nnx.Module or a pytree of arrays. Of a Linen or Haiku module, "
            "return what its `init` gives, and call its `apply` in the loss."
        )


def _check_distinct(paths: list[str]) -> None:
    seen = set()
    for path in paths:
        if (name := path.replace("/", ".")) in seen:
            raise ConfigError(
                f"model: two arrays would be saved as '{name}'. Take '.' and '/' out of the keys "
                "that lead to them."
            )
        seen.add(name)


def _holds_tracer(root: Any) -> bool:
    """Whether a traced array can be reached from `root`."""
    opaque = (type, types.ModuleType)
    containers = (functools.partial, jax.tree_util.PyTreeDef)
    seen, pending = {}, [root]
    while pending:
        value = pending.pop()
        if isinstance(value, jax.core.Tracer):
            return True
        is_jax = str(type(value).__module__).partition(".")[0] in ("jax", "jaxlib")
        if id(value) in seen or isinstance(value, opaque):
            continue
        seen[id(value)] = value
        if isinstance(value, types.FunctionType):  # Not its globals.
            pending += [value.__closure__, value.__defaults__, value.__kwdefaults__]
        elif not is_jax or isinstance(value, containers):
            pending += gc.get_referents(value)
    return False
