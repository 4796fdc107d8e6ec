"""The tree that a user's loop carries, and the sharded arrays as which the engine stores it.

A leaf is an *array*, a Python *scalar*, or *static*: anything else, such as an Equinox module's
activation function. A static leaf is not stored. It comes from `init` and may not change.

JAX compiles another program for a Python scalar, a weakly typed array or another sharding, and that
program may round differently. So each leaf's *form* is stored too, and a restore gives it back.
"""

import functools
import json
import operator
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from raytrain import paths
from raytrain.axes import AXES
from raytrain.checkpoint.load import scalar_of
from raytrain.distributed import shards, trees
from raytrain.distributed.host_values import encode
from raytrain.engine.engine import Engine
from raytrain.engine.saves import Items
from raytrain.errors import ConfigError
from raytrain.loop.alike import first_difference
from raytrain.loop.shardings import shard_state
from raytrain.records.formatting import some

_AVAL, _IS_DELETED = operator.attrgetter("aval"), operator.methodcaller("is_deleted")


class LoopTree(Items):
    """The structure of the state, from one trace of `init`. `like` describes the stored arrays."""

    def __init__(self, engine: Engine, init: Callable[[], Any], shardings: Any) -> None:
        self._engine = engine
        with jax.set_mesh(engine.mesh):
            self._jaxpr = jax.make_jaxpr(functools.partial(self._trace, init))()
        for number, aval in zip(self._stored, self._jaxpr.out_avals, strict=True):
            if number not in self._scalars:
                self._first[number] = jax.ShapeDtypeStruct(aval.shape, aval.dtype)
        self.paths = [self._paths[number] for number in self._stored]
        shapes = dict(zip(self.paths, self._jaxpr.out_avals, strict=True))
        self.abstract = self.structure.unflatten(self._first)
        rules = engine.config.model_parallel.rules
        self.shardings = shard_state(self.abstract, shapes, shardings, rules, engine.mesh)
        self.like = [
            jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=self.shardings[path])
            for path, aval in shapes.items()
        ]
        self.outline = json.dumps(encode(trees.outline(self.abstract, shapes.keys())))
        self._checked: list[Any] = [None] * len(self._first)
        """The type of each leaf that was one of JAX's arrays at the last check."""
        self._is_deleted: Callable[[Any], bool] = _IS_DELETED

    def _trace(self, init: Callable[[], Any]) -> list[jax.Array]:
        tree = init()
        leaves, structure = jax.tree.flatten(tree)
        self.structure: Any = structure
        self._paths = trees.leaf_paths(tree, "run.restore")
        self._scalars = {n for n, leaf in enumerate(leaves) if type(leaf) in trees.SCALARS}
        self._stored = [n for n, x in enumerate(leaves) if n in self._scalars or trees.is_array(x)]
        if not self._stored:
            raise ConfigError(
                f"run.restore: init() returned a {type(tree).__name__} with no arrays in it. "
                "Return dicts, lists or other pytrees of arrays, and give objects to run.track."
            )
        self._first = [None if trees.is_array(leaf) else leaf for leaf in leaves]
        return [
            trees.to_jax(_as_array(leaves[n]) if n in self._scalars else leaves[n], self._paths[n])
            for n in self._stored
        ]

    def initialize(self) -> list[jax.Array]:
        """The first arrays. Each device computes its own shards alone."""
        placed = [like.sharding for like in self.like]
        return self._engine.jit(lambda: jaxpr_as_fun(self._jaxpr)(), out_shardings=placed)()

    def split(self, state: list[Any]) -> dict[str, Any]:
        return {"model": paths.nest(dict(zip(self.paths, state, strict=True)))}

    def join(self, items: dict[str, Any], step: int) -> list[Any]:
        arrays = paths.flatten(items["model"])
        return [arrays[path] for path in self.paths]

    def checked_leaves(self, state: Any) -> list[Any]:
        """The leaves of a state, which must be like the first. This does not touch the devices."""
        try:  # The usual case, with no Python for each leaf.
            leaves = self.structure.flatten_up_to(state)
            is_alike = list(map(_AVAL, leaves)) == self._checked
            if is_alike and not any(map(self._is_deleted, leaves)):
                return leaves
        except (AttributeError, TypeError, ValueError):
            pass
        leaves, structure = jax.tree.flatten(state)
        if structure != self.structure:
            raise ConfigError(self._describe_new_structure(state))
        for number, leaf in enumerate(leaves):
            kind = getattr(leaf, "aval", None)
            if kind is None or kind is not self._checked[number] or leaf.is_deleted():
                _check_leaf(self._paths[number], leaf, self._first[number])
                self._checked[number] = kind
        kinds = set(map(type, leaves))  # Typed random keys have a class of their own.
        self._is_deleted = (
            getattr(kinds.pop(), "is_deleted", bool) if len(kinds) == 1 else _IS_DELETED
        )
        return leaves

    def _describe_new_structure(self, state: Any) -> str:
        now = [shards.path_name(keys) or "value" for keys, _ in jax.tree.leaves_with_path(state)]
        changes = [
            f"{verb} {some(map(repr, names), 4)}"
            for verb, names in (
                ("has gained", [path for path in now if path not in self._paths]),
                ("has lost", [path for path in self._paths if path not in now]),
            )
            if names
        ]
        change = " and ".join(changes) or (
            "has other containers, or other static fields in them: "
            f"{self.structure!s:.200} became {jax.tree.structure(state)!s:.200}"
        )
        return f"The state must keep the structure that run.restore gave it, but it {change}."

    def to_stored(self, leaves: Sequence[Any]) -> tuple[list[jax.Array], dict[str, Any]]:
        """The arrays to store, and the leaves' forms. Every rank must make the call."""
        arrays, forms, on_host = [], {}, {}
        for number, path, like in zip(self._stored, self.paths, self.like, strict=True):
            leaf, form = leaves[number], {}
            if type(leaf) in trees.SCALARS:
                form["value"] = [leaf.real, leaf.imag] if type(leaf) is complex else leaf
            elif getattr(leaf, "weak_type", False):
                form["weak"] = True
            if isinstance(leaf, jax.Array) and leaf.sharding.num_devices == like.sharding.mesh.size:
                if not leaf.sharding.is_equivalent_to(like.sharding, leaf.ndim):
                    if getattr(leaf.sharding, "mesh", None) == like.sharding.mesh:
                        form["spec"] = list(leaf.sharding.spec)  # type: ignore[attr-defined]
                    leaf = jax.device_put(leaf, like.sharding)
            else:
                whole = _as_array(leaf) if "value" in form else np.asarray(shards.key_data(leaf))
                on_host[path] = zlib.crc32(whole.tobytes() + repr(form).encode())
                regions = shards.local_regions(shards.as_stored(like))
                blocks = {at: np.array(whole[shards.slices(at)]) for at in regions}
                leaf = shards.to_devices(like, blocks)
            arrays.append(leaf)
            forms[path] = form
        if found := first_difference(on_host, self._engine):
            path, rank = found
            raise ConfigError(
                f"The state's '{path}' has one value on rank 0 and another on rank {rank}. "
                "The state is one tree for all ranks: give what is each rank's own to run.track."
            )
        leaf_forms = {path: form for path, form in forms.items() if form}
        return arrays, {"mesh": dict(self._engine.mesh.shape), "leaves": leaf_forms}

    def from_stored(self, arrays: Sequence[Any], forms: dict[str, Any] | None) -> Any:
        """The user's tree. Without `forms`, its leaves are as `init` makes them."""
        leaves, mesh = list(self._first), self._engine.mesh
        for number, path, array in zip(self._stored, self.paths, arrays, strict=True):
            form = forms["leaves"].get(path, {}) if forms else {}
            if "value" in form:
                array = scalar_of(form)
            elif number in self._scalars and not forms:
                value = np.asarray(array.addressable_data(0))
                array = leaves[number] if value == _as_array(leaves[number]) else value.item()
            if form.get("weak"):
                weak = {"new_dtype": array.dtype, "weak_type": True, "sharding": None}
                array = jax.lax.convert_element_type_p.bind(array, **weak)
            if forms and "spec" in form and dict.fromkeys(AXES, 1) | forms["mesh"] == mesh.shape:
                spec = (tuple(axes) if isinstance(axes, list) else axes for axes in form["spec"])
                array = jax.device_put(array, NamedSharding(mesh, P(*spec)))
            leaves[number] = array
        return self.structure.unflatten(leaves)


def _as_array(scalar: Any) -> np.ndarray:
    """The nearest value that JAX's types hold. The scalar's form has the exact one."""
    dtype = jax.dtypes.canonicalize_dtype(type(scalar))
    if type(scalar) is int or (type(scalar) is float and np.isfinite(scalar)):
        limits: Any = np.iinfo(dtype) if type(scalar) is int else np.finfo(dtype)
        scalar = min(max(scalar, type(scalar)(limits.min)), type(scalar)(limits.max))
    return np.asarray(scalar, dtype)


def _check_leaf(path: str, leaf: Any, first: Any) -> None:
    if isinstance(leaf, jax.core.Tracer):
        raise ConfigError("run.commit was called under a JAX trace. Call it from the loop itself.")
    if isinstance(leaf, jax.Array) and leaf.is_deleted():
        raise ConfigError(
            f"The state's '{path}' was donated to a jitted call, so it holds no values. Commit the "
            "state that the call returned."
        )
    before, now = _kind_of(first), _kind_of(leaf)
    if before is None and leaf is not first and (now or leaf != first):
        raise ConfigError(
            f"The state's '{path}' has changed, but a {type(first).__name__} is not stored. Keep "
            "it in an object that is given to run.track."
        )
    if before != now:
        advice = "Have init() make it as the steps leave it."
        if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.itemsize == 8:
            advice = "The state has JAX's 32 bits: cast it, or give NumPy's arrays to run.track."
        elif type(first) is int:
            advice = "If it is to hold fractions, begin it as a float, such as 0.0."
        raise ConfigError(
            f"The state must keep its shapes and types, but '{path}' began as {before} and is now "
            f"{now or f'a {type(leaf).__name__}'}. {advice}"
        )


def _kind_of(leaf: Any) -> str | None:
    """Such as "float32[3, 4]". None for a static leaf."""
    if type(leaf) in trees.SCALARS:
        return f"{jax.dtypes.canonicalize_dtype(type(leaf))}[]"
    return f"{leaf.dtype}{list(leaf.shape)}" if trees.is_array(leaf) else None
