"""`run.jit`: `jax.jit` under the run's mesh, with executables that a restart loads."""

import dataclasses
import functools
import hashlib
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from raytrain.distributed import trees
from raytrain.engine.engine import Engine
from raytrain.errors import ConfigError
from raytrain.loop import alike
from raytrain.loop.body_timer import BodyTimer
from raytrain.loop.state import LoopTree
from raytrain.tracebacks import at_users_line

_TYPE, _SHARDING = operator.attrgetter("aval"), operator.attrgetter("sharding")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    """An argument that `static_argnums` or `static_argnames` names."""

    value: Any
    kind: type


class _Program(NamedTuple):
    """An executable over flat lists of arrays, so that a stored one refers to no user's class."""

    compiled: jax.stages.Compiled
    inputs: list[int]
    """Which of the arguments' leaves it takes."""
    results: Any
    """The structure of the results."""
    constants: dict[int, Any]
    """The results' leaves that it does not compute, by position."""


class LoopJit:
    """A jitted function of any pytrees. Every rank must call it alike."""

    def __init__(
        self,
        engine: Engine,
        timer: BodyTimer,
        state: Callable[[], LoopTree | None],
        function: Callable[..., Any],
        options: Mapping[str, Any],
    ) -> None:
        """`state` gives the state's layout, once it is restored."""
        functools.update_wrapper(self, function, updated=())
        self._engine, self._state, self._function = engine, state, function
        self._timer = timer
        self._static = _arguments_named(function, options, "static")
        self._donated = _arguments_named(function, options, "donate")
        if engine.config.recovery.keep_previous_state:
            self._donated.clear()
        self._compiler_options = options.get("compiler_options")
        undonated = {k: v for k, v in options.items() if not k.startswith(("donate", "compiler"))}
        self._nested = jax.jit(function, **undonated)
        if options.keys() & {"in_shardings", "out_shardings"}:
            self._function = self._nested
        self._keeps_shardings = "out_shardings" not in options
        self._programs: dict[Any, _Program] = {}
        self._last: tuple[Any, _Program] | None = None
        self._calls = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._timer.is_running:
            return self._call(args, kwargs)
        with self._timer.paused():
            return jax.block_until_ready(self._call(args, kwargs))

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = self._with_static(args, kwargs) if self._static else (args, kwargs)
        leaves, structure = jax.tree.flatten(arguments)
        # Lists compare by identity first, so the usual call needs no Python for each array.
        try:
            signature = structure, list(map(_TYPE, leaves)), list(map(_SHARDING, leaves))
        except AttributeError:
            signature = None
        if signature and self._last and signature == self._last[0]:
            program = self._last[1]
        elif found := self._program(arguments, leaves, structure):
            program = found
        else:
            return self._nested(*args, **kwargs)
        self._last = signature, program
        self._calls += 1
        if self._engine.world_size > 1 and alike.is_due(self._calls):
            alike.require_alike(arguments, self._engine)
        inputs = leaves if signature else [leaves[number] for number in program.inputs]
        try:
            results = program.compiled(*inputs)
        except (RuntimeError, ValueError):
            _refuse_donated(arguments)
            raise
        for number, constant in program.constants.items():
            results.insert(number, constant)
        return program.results.unflatten(results)

    def _with_static(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        def mark(key: int | str, value: Any) -> Any:
            return _Static(value, type(value)) if key in self._static else value

        marked = {name: mark(name, value) for name, value in kwargs.items()}
        return tuple(mark(number, value) for number, value in enumerate(args)), marked

    def _program(self, arguments: Any, leaves: list[Any], structure: Any) -> _Program | None:
        """The executable for these arguments. None under a trace, where the call is inlined."""
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return None
        traced = list(_are_traced(arguments))
        likes = tuple(
            self._like(leaf) if is_traced else _Static(leaf, type(leaf))
            for leaf, is_traced in zip(leaves, traced, strict=True)
        )
        if (structure, likes) not in self._programs:
            if isinstance(jax.device_put(0), jax.core.Tracer):
                return None
            self._programs[structure, likes] = self._compile(arguments, structure, likes)
        return self._programs[structure, likes]

    def _like(self, leaf: Any) -> jax.ShapeDtypeStruct:
        """An argument's type and sharding. One that is not on the mesh yet is replicated."""
        kind, sharding = jax.typeof(leaf), NamedSharding(self._engine.mesh, P())
        if isinstance(leaf, jax.Array) and leaf.committed and not leaf.is_deleted():
            is_whole = leaf.sharding.is_equivalent_to(sharding, leaf.ndim)
            sharding = sharding if is_whole else leaf.sharding  # type: ignore[assignment]
        weak = getattr(kind, "weak_type", False)
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=weak)

    def _compile(self, arguments: Any, structure: Any, likes: tuple[Any, ...]) -> _Program:
        _refuse_donated(arguments)
        inputs = [number for number, like in enumerate(likes) if not isinstance(like, _Static)]
        seen: dict[str, Any] = {}

        def flat(*arrays: jax.Array) -> list[Any]:
            given = dict(zip(inputs, arrays, strict=True))
            leaves = [given.get(n, _unwrap_static(like)) for n, like in enumerate(likes)]
            args, kwargs = structure.unflatten(leaves)
            result = self._function(
                *map(_unwrap_static, args), **{k: _unwrap_static(kwargs[k]) for k in kwargs}
            )
            if self._keeps_shardings and (state := self._state()):
                result = _sharded_like(result, state)
            leaves, seen["results"] = jax.tree.flatten(result)
            traced = list(_are_traced(result))
            seen["constants"] = {n: leaf for n, leaf in enumerate(leaves) if not traced[n]}
            return [leaf for n, leaf in enumerate(leaves) if traced[n]]

        # A stored executable is found by its module's text, which shows the name but no options.
        flat.__name__ = getattr(self, "__name__", "function")
        if options := self._compiler_options:
            flat.__name__ += f"_{hashlib.sha256(repr(options).encode()).hexdigest()[:16]}"
        named = (*enumerate(arguments[0]), *sorted(arguments[1].items()))
        gives = [key in self._donated for key, value in named for _ in jax.tree.leaves(value)]
        donated = [place for place, number in enumerate(inputs) if gives[number]]
        jitted = self._engine.jit(flat, donate_argnums=donated, compiler_options=options)
        compiled = jitted.compiled(*(likes[number] for number in inputs))
        return _Program(compiled, inputs, seen["results"], seen["constants"])


def _unwrap_static(argument: Any) -> Any:
    return argument.value if isinstance(argument, _Static) else argument


def _arguments_named(
    function: Callable[..., Any], options: Mapping[str, Any], kind: str
) -> set[int | str]:
    """The positions and names of the arguments that `KIND_argnums` and `KIND_argnames` mean."""
    named: set[int | str] = set()
    for option in (f"{kind}_argnums", f"{kind}_argnames"):
        value = options.get(option)
        named.update([value] if isinstance(value, int | str) else value or ())
    if named:
        parameters = inspect.signature(function).parameters.values()
        positional = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
        for number, name in enumerate(positional):
            if named & {number, number - len(positional), name}:
                named |= {number, name}
    return named


def _are_traced(tree: Any) -> Iterator[bool]:
    """Whether each leaf is traced. As in `equinox.filter_jit`, a module's scalars are not."""
    module = trees.equinox_module()
    for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, module)):
        for leaf in jax.tree.leaves(node):
            yield trees.is_array(leaf) or (leaf is node and isinstance(leaf, trees.SCALARS))


def _sharded_like(result: Any, state: LoopTree) -> Any:
    """`result`, in which whatever looks like the state, or like a part of it, is sharded so."""
    placed = state.structure.unflatten(
        state.shardings.get(path) or leaf
        for path, leaf in zip(
            trees.leaf_paths(state.abstract, ""), jax.tree.leaves(state.abstract), strict=True
        )
    )
    parts: dict[Any, list[Any]] = {}
    level = [(state.abstract, placed)]
    while level:  # Of parts that look alike, such as weights and their moments, the highest wins.
        for node, shardings in level:
            parts.setdefault(_paths_and_shapes(node), jax.tree.leaves(shardings))
        level = [p for a, b in level for p in zip(_children(a), _children(b), strict=True)]

    def constrain(node: Any) -> Any:
        if (shardings := parts.get(_paths_and_shapes(node))) is None:
            return node
        leaves, structure = jax.tree.flatten(node)
        return jax.tree.unflatten(
            structure,
            [
                jax.lax.with_sharding_constraint(leaf, each) if trees.is_array(leaf) else leaf
                for leaf, each in zip(leaves, shardings, strict=True)
            ],
        )

    return jax.tree.map(constrain, result, is_leaf=lambda node: _paths_and_shapes(node) in parts)


def _paths_and_shapes(tree: Any) -> tuple[Any, ...]:
    """A key that is equal for trees whose leaves have the same paths and shapes."""
    return tuple(
        (str(keys), getattr(leaf, "shape", ()) if _is_number(leaf) else None)
        for keys, leaf in jax.tree.leaves_with_path(tree)
    )


def _is_number(leaf: Any) -> bool:
    return trees.is_array(leaf) or type(leaf) in trees.SCALARS


def _children(tree: Any) -> list[Any]:
    if jax.tree_util.all_leaves([tree]):
        return []
    first = iter([False])  # Only the root is opened.
    return jax.tree.leaves(tree, is_leaf=lambda node: next(first, True))


def _refuse_donated(arguments: Any) -> None:
    for keys, leaf in jax.tree.leaves_with_path(arguments):
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            raise ConfigError(
                at_users_line(
                    f"The argument {jax.tree_util.keystr(keys[1:])} was donated to an earlier "
                    "call, so it holds no values. Pass on the state that the call returned."
                )
            ) from None
