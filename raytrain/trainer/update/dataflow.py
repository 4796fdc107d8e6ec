"""A traced function as one flat list of operations on arrays, for estimating its memory.

Calls are inlined, and so is one iteration of every loop's body. The graph also knows which
dimensions of different arrays are the same dimension, so a sharding that is known for one array
can be read off the others, much as the compiler propagates it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jax.extend import core

from raytrain.axes import axis_names

_CALLS = {"jit", "closed_call", "checkpoint", "remat2", "custom_jvp_call", "custom_vjp_call"}
# Operations whose result shares the memory of their operand.
_VIEWS = {"reshape", "squeeze", "transpose", "sharding_constraint", "stop_gradient", "name", "copy"}


class Dimension:
    """One dimension of one array. Dimensions that are joined share their mesh axes."""

    def __init__(self) -> None:
        self._parent = self
        self._axes: set[str] = set()

    def _root(self) -> "Dimension":
        node = self
        while node._parent is not node:
            node._parent = node._parent._parent
            node = node._parent
        return node

    @property
    def axes(self) -> set[str]:
        """The mesh axes that split it."""
        return self._root()._axes

    def join(self, other: "Dimension") -> None:
        mine, theirs = self._root(), other._root()
        mine._axes |= theirs._axes
        theirs._parent = mine


class Array:
    """A value of the traced function. `local` ones, inside a `shard_map`, are one device's part."""

    def __init__(self, variable: Any, local: bool = False) -> None:
        self.shape: tuple[int, ...] = getattr(variable.aval, "shape", ())
        itemsize = getattr(getattr(variable.aval, "dtype", None), "itemsize", 0)
        self.bytes = math.prod(self.shape) * itemsize
        self.dimensions = [Dimension() for _ in self.shape]
        self.local = local
        self.base = self
        """The array that owns this one's memory: itself, unless it is a view or a slice."""

    def shard(self, spec: Sequence[Any]) -> None:
        """Record the mesh axes of a partition spec."""
        for dimension, entry in zip(self.dimensions, spec, strict=False):
            if isinstance(entry, str | tuple):
                dimension.axes.update(axis_names(entry))


@dataclass
class Operation:
    """A primitive of JAX, or the `start` or `end` of a loop, a branch or a `shard_map`."""

    name: str
    inputs: list[Array]
    outputs: list[Array]


@dataclass
class Graph:
    """A traced function: its arguments, its results and its operations in order."""

    inputs: list[Array]
    outputs: list[Array]
    operations: list[Operation]


def flatten(jaxpr: core.Jaxpr) -> Graph:
    """The graph of a trace, without the operations that its outputs do not need."""
    arguments = [Array(variable) for variable in jaxpr.invars]
    operations: list[Operation] = []
    results = _inline(jaxpr, arguments, operations, local=False)
    needed, kept = {array.base for array in results}, []
    for operation in reversed(operations):
        if outputs := [array for array in operation.outputs if array in needed]:
            inputs = list(dict.fromkeys(array.base for array in operation.inputs))
            needed.update(inputs)
            kept.append(Operation(operation.name, inputs, outputs))
    return Graph(arguments, results, kept[::-1])


def _inline(
    jaxpr: core.Jaxpr, arguments: list[Array], operations: list[Operation], local: bool
) -> list[Array]:
    """Append the jaxpr's operations to `operations`, and return its results."""
    arrays: dict[Any, Array] = dict(zip(jaxpr.invars, arguments, strict=True))

    def read(variable: Any) -> Array:
        known = isinstance(variable, core.Var) and variable in arrays
        return arrays[variable] if known else Array(variable)

    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, [read(v) for v in equation.invars]
        outputs = [Array(variable, local) for variable in equation.outvars]
        bodies = list(core.jaxprs_in_params(equation.params))
        if name in _CALLS:
            outputs = _inline(bodies[0], inputs, operations, local)
        elif name == "optimization_barrier":
            outputs = inputs
        elif name in ("scan", "while", "cond", "shard_map"):
            # Its results take memory from its start, and its operands until its end.
            results = [Array(variable, local) for variable in equation.outvars]
            operations.append(Operation("start", [], results))
            ends, is_local = [], local or name == "shard_map"
            for body in bodies:
                ends += _inline_body(body, inputs, results, operations, is_local)
            for output, result in zip(outputs, results, strict=True):
                output.dimensions = result.dimensions
            operations.append(Operation("end", [*inputs, *results, *ends], outputs))
        else:
            for one, other in _same_dimensions(name, equation.params, inputs, outputs):
                one.join(other)
            if name == "sharding_constraint":
                for array in (*inputs, *outputs):
                    array.shard(getattr(equation.params["sharding"], "spec", ()))
            if name in _VIEWS:
                outputs[0].base = inputs[0].base
            else:
                operations.append(Operation(name, inputs, outputs))
        arrays.update(zip(equation.outvars, outputs, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _inline_body(
    body: core.Jaxpr,
    operands: list[Array],
    results: list[Array],
    operations: list[Operation],
    local: bool,
) -> list[Array]:
    """`_inline` for the body of a loop or branch, which takes the last operands or their slices."""
    arguments = [Array(variable, local) for variable in body.invars]
    for argument, operand in zip(reversed(arguments), reversed(operands), strict=False):
        argument.base = operand.base
        _join_from_the_end(argument, operand)
    returned = _inline(body, arguments, operations, local)
    for part, result in zip(returned, results, strict=False):
        _join_from_the_end(part, result)
    return returned


def _join_from_the_end(part: Array, whole: Array) -> None:
    for index in range(-min(len(part.shape), len(whole.shape)), 0):
        if part.shape[index] == whole.shape[index] > 1:
            part.dimensions[index].join(whole.dimensions[index])


def _same_dimensions(
    name: str, params: dict[str, Any], inputs: list[Array], outputs: list[Array]
) -> Iterator[tuple[Dimension, Dimension]]:
    """The pairs of dimensions that an operation treats as one."""
    if not inputs or not outputs or name == "sharding_constraint":
        return
    first, result = inputs[0], outputs[0]

    def pairs(one: Array, these: Any, other: Array, those: Any) -> Iterator[Any]:
        for this, that in zip(these, those, strict=False):
            if min(one.shape[this], other.shape[that]) > 1:
                yield one.dimensions[this], other.dimensions[that]

    def besides(array: Array, indices: Sequence[int]) -> list[int]:
        return [index for index in range(len(array.shape)) if index not in indices]

    every = range(len(result.shape))
    if name == "dot_general":
        (summed, summed_too), (batch, batch_too) = params["dimension_numbers"]
        kept = [*batch, *besides(first, [*summed, *batch])]
        kept_too = besides(inputs[1], [*summed_too, *batch_too])
        yield from pairs(first, [*summed, *batch], inputs[1], [*summed_too, *batch_too])
        yield from pairs(first, kept, result, every)
        yield from pairs(inputs[1], kept_too, result, every[len(kept) :])
    elif name == "transpose":
        yield from pairs(first, params["permutation"], result, every)
    elif name == "broadcast_in_dim":
        yield from pairs(first, besides(first, ()), result, params["broadcast_dimensions"])
    elif name in ("reshape", "squeeze"):
        # A dimension that is cut up or merged passes its axes to the outermost part.
        starts = _outermost(result)
        for before, dimension in _outermost(first).items():
            if before in starts:
                yield dimension, starts[before]
    elif name.startswith(("reduce_", "arg")) and "axes" in params:
        yield from pairs(first, besides(first, params["axes"]), result, every)
    else:
        for operand in inputs:
            for output in outputs:
                if len(operand.shape) == len(output.shape):
                    same = [i for i, side in enumerate(output.shape) if side == operand.shape[i]]
                    yield from pairs(operand, same, output, same)


def _outermost(array: Array) -> dict[int, Dimension]:
    """The dimensions longer than 1, each by the product of those before it."""
    return {
        math.prod(array.shape[:index]): dimension
        for index, dimension in enumerate(array.dimensions)
        if array.shape[index] > 1
    }
