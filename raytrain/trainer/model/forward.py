"""What a forward pass changes in the model, and how much of that the next step gets."""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr
from loguru import logger

from raytrain import paths
from raytrain.errors import ConfigError
from raytrain.models import graph
from raytrain.records.formatting import some
from raytrain.trainer.model.flax_hooks import noting_sown, remove_sown
from raytrain.trainer.model.skeleton import Skeleton
from raytrain.trainer.state import PyTree

Result = TypeVar("Result")
Arrays = dict[str, jax.Array]
"""By path."""

_Fp8Scale = nnx.variable_type_from_name(linen.fp8_ops.OVERWRITE_WITH_GRADIENT, allow_register=True)
_OUTPUTS = (nnx.Intermediate, nnx.Perturbation, nnx.RngState)


class ForwardPasses:
    """Runs forward passes, and finds what they changed in the model. Use it under a trace."""

    def __init__(self, skeleton: Skeleton) -> None:
        self._skeleton = skeleton
        self._warn_once = functools.cache(logger.warning)
        self.rewrites_weights = False
        """Whether any pass traced so far has rewritten a trainable weight."""

    def run(
        self, call: Callable[[Any], tuple[Result, Any]], model: Any, params: PyTree, buffers: PyTree
    ) -> tuple[Result, Arrays, PyTree]:
        """The result of a pass, those of `params` that it rewrites, and the buffers after it.

        `call(model)` gives its result, and the model that the loss has returned, if it has.
        """

        def in_place(model: nnx.Module) -> Result:
            result, returned = call(model)
            if returned is not None and returned is not model:
                raise ConfigError("loss: an NNX module changes in place. Return no other one.")
            return result

        return *self._run_in_place(in_place, model, params), self.buffers_of(model)

    def _run_in_place(
        self, call: Callable[[nnx.Module], Result], model: nnx.Module, params: PyTree
    ) -> tuple[Result, Arrays]:
        """`call(model)`, and those of `params` that it rewrites, as `nnx.SpectralNorm` does."""
        original = nnx.clone(model)
        before = {path: value for path, _, value in graph.leaves(model)}
        with noting_sown() as sown:
            result = call(model)
        stored, changed = paths.flatten(params), {}
        for path, holder, value in graph.leaves(model):
            if path not in before and isinstance(holder, nnx.Param):
                raise ConfigError(
                    f"model: a forward pass creates the parameter '{path}', which could not be "
                    "trained. Create it in the constructor; for Linen, call lazy_init there."
                )
            if path in stored and value is not before[path]:
                changed[path] = value
        self._check_dropped(call, original, model, sown)
        if not changed or only_hands_back(lambda: _left_by(call, original, list(changed))):
            return result, {}
        self.rewrites_weights = True
        for path, value in changed.items():
            # What the compute type rounded, and nothing changed, keeps its precision.
            new = self._fitted(path, value)
            changed[path] = jnp.where(new == before[path].astype(new.dtype), stored[path], new)
        return result, changed

    def buffers_of(self, model: nnx.Module) -> PyTree:
        """The buffers as a forward pass has left them."""
        if not (buffers := self._skeleton.buffers):
            return {}
        now = {path: value for path, _, value in graph.leaves(model)}
        return paths.nest({path: self._fitted(path, now.get(path)) for path in buffers})

    def fp8_scales(self, buffers: PyTree) -> Arrays:
        """The buffers of Linen's float8 layers, whose gradients are their next values."""
        holders = self._skeleton.variables
        return {p: x for p, x in paths.flatten(buffers).items() if type(holders[p]) is _Fp8Scale}

    def with_fp8_scales(self, buffers: PyTree, gradients: Arrays) -> PyTree:
        """`buffers` with those next values. A layer that the loss did not use keeps its own."""
        old = self.fp8_scales(buffers)
        new = {path: jnp.where(grad.any(), grad, old[path]) for path, grad in gradients.items()}
        return paths.updated(buffers, new)

    def _fitted(self, path: str, value: Any) -> jax.Array:
        """What a forward pass has left at `path`, in the type that is stored there."""
        like = self._skeleton.shapes[path]
        shape = jnp.shape(value) if graph.is_numeric(value) else "none"
        if shape != like.shape:
            raise ConfigError(
                f"model: a forward pass changes the shape of '{path}' from "
                f"{like.shape} to {shape}. Create it with the shape that it keeps."
            )
        value = jnp.asarray(value)
        if value.dtype == like.dtype and not value.weak_type:
            return value
        change = f"forward pass changes the type of '{path}' from {like.dtype} to {value.dtype}"
        if _outgrows(value, like):
            raise ConfigError(f"model: a {change}. Create it with the type that it keeps.")
        is_finer = value.dtype.itemsize > like.dtype.itemsize and not value.weak_type
        if is_finer and jax.process_index() == 0:
            advice = f"Create it in {value.dtype}."
            self._warn_once(f"A {change}, and each step rounds it back. {advice}")
        return value.astype(like.dtype)

    def _check_dropped(
        self,
        call: Callable[[nnx.Module], Any],
        original: nnx.Module,
        used: nnx.Module,
        sown: set[tuple[type, str]],
    ) -> None:
        """Refuse a model that depends on an attribute that a pass has added or changed, such as
        a Python counter. It would be lost: each step starts from the constructor's."""
        if sown:
            remove_sown(used := nnx.clone(used), sown)
        first, second = _attributes(original), _attributes(used)
        if not (changed := [name for name in second if second[name] != first.get(name)]):
            return
        used = nnx.clone(used)
        nnx.update(used, nnx.state(original, nnx.Variable))
        self._skeleton.set_mode(used, train=True)
        # Without folding, a cache of constants would look like a difference.
        for folding in (contextlib.nullcontext, jax.ensure_compile_time_eval):
            if _behaviour(call, original, folding) == _behaviour(call, used, folding):
                return
        raise ConfigError(
            f"model: a forward pass sets {some(map(repr, changed), 4)}, and the next pass depends "
            "on it. Only arrays that the constructor creates are carried from step to step: make "
            "it an nnx.Variable there, with the shape that it keeps."
        )


def _left_by(
    call: Callable[[nnx.Module], Any], model: nnx.Module, weights: list[str]
) -> list[jax.Array]:
    call(copy := nnx.clone(model))
    left = {path: value for path, _, value in graph.leaves(copy)}
    return [left[path] for path in weights]


def only_hands_back(run: Callable[[], list[jax.Array]]) -> bool:
    """Whether a pass leaves the weights that `run` gives as they are, though they are new arrays.

    All weights do that under Flax's transforms, and keeping them would cost a copy of the model.
    """

    def computes(jaxpr: Any) -> bool:
        return any(
            any(map(computes, inner))
            if (inner := list(jaxprs_in_params(eqn.params)))
            else eqn.primitive.name != "sharding_constraint"
            for eqn in jaxpr.eqns
        )

    traced = jax.make_jaxpr(run)().jaxpr
    needed, _ = dce_jaxpr(traced, [True] * len(traced.outvars), instantiate=True)
    produced = {id(var) for eqn in needed.eqns for var in eqn.outvars}
    # An output that no equation produces is another array, which the pass assigned.
    return not computes(needed) and all(id(var) in produced for var in needed.outvars)


def _attributes(model: nnx.Module) -> dict[str, str]:
    """By path, the model's numbers and texts, and a mark for each array that is not an output."""
    found = {p: "array" for p, holder, _ in graph.leaves(model) if not isinstance(holder, _OUTPUTS)}
    for parts, module in nnx.iter_modules(model):
        for name, value in vars(module).items():
            if isinstance(value, bool | int | float | str):
                found[graph.join([*parts, name])] = repr(value)
    return found


def _behaviour(
    call: Callable[[nnx.Module], Any], model: nnx.Module, folding: Callable[[], Any]
) -> tuple[str, dict[str, str]]:
    """The computation that `call` makes on a copy of `model`, and the attributes that it leaves."""
    left: dict[str, str] = {}

    def run() -> Any:
        copy = nnx.clone(model)
        with folding(), noting_sown() as sown:
            result = call(copy)
        remove_sown(copy, sown)
        left.update(_attributes(copy))
        return result

    return re.sub(r"0x[0-9a-f]+", "", str(jax.make_jaxpr(run)())), left


def _outgrows(new: Any, old: Any) -> bool:
    """Whether `old`'s type would lose more of `new` than its last digits."""
    if jnp.issubdtype(old.dtype, jnp.inexact):
        return jnp.iscomplexobj(new) and not jnp.issubdtype(old.dtype, jnp.complexfloating)
    if jnp.issubdtype(old.dtype, jnp.integer) and jnp.issubdtype(new.dtype, jnp.integer):
        return not new.weak_type and jnp.iinfo(new.dtype).bits > jnp.iinfo(old.dtype).bits
    return new.dtype not in (old.dtype, bool)
