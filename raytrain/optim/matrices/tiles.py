"""Runs a rule for one tile on all the tiles of a tree of parameters, over the mesh."""

import collections
import dataclasses
import functools
import itertools
import math
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from raytrain import paths
from raytrain.optim.matrices import exchange, routes
from raytrain.optim.matrices.exchange import Axes, Sizes
from raytrain.optim.matrices.routes import Route
from raytrain.optim.matrices.tiling import Tiling
from raytrain.optim.roles import Role, Roles, Shape, path_of, role_of

# Stacks of like tiles share one copy of the rule in the program, which compiles much faster.
# Joining them copies them, so it stops at this many elements a device.
_JOIN_LIMIT = 2**22
# The compiler splits an unstacked weight that is a single tile larger than the first of these, or
# that has fewer tiles than there are devices, each larger than the second.
_LARGE_TILE = 2**22
_HUGE_TILE = 2**26

Rule = Callable[..., tuple[jax.Array, Any]]
"""`rule(tile id, tile state, *tiles of trees) -> (tile update, tile state)`."""


@dataclasses.dataclass(frozen=True)
class Tiles:
    """The tiles of a tree of parameters.

    Their state is a nested dict by path, with one entry for each of a parameter's stacks. Neither
    its shapes nor any tile's random numbers depend on the mesh.
    """

    tiling: Callable[[Role, Shape], Tiling]
    roles: Roles | None = None
    mesh: Mesh | None = None
    layers_at_once: int | None = None

    def _tilings(self, tree: Any) -> dict[str, Tiling]:
        shapes = {path_of(keys): x.shape for keys, x in jax.tree.leaves_with_path(tree)}
        return {p: self.tiling(role_of(self.roles, p, s), s) for p, s in shapes.items()}

    def init(self, start: Callable[[Shape, tuple[bool, ...]], Any], params: Any) -> dict[str, Any]:
        """Every tile's state, from `start(tile shape, dense axes)`."""

        def stack(shape: Shape, dense: tuple[bool, ...]) -> Any:
            return jax.vmap(lambda: start(shape[1:], dense), axis_size=shape[0])()

        tilings = self._tilings(params).items()
        return paths.nest({p: tuple(stack(s, t.dense) for s in t.stacks()) for p, t in tilings})

    def update(self, rule: Rule, state: dict[str, Any], *trees: Any) -> tuple[Any, dict[str, Any]]:
        """Calls `rule` on every tile. Gives the tree of updates, and the next state."""
        tilings, states = self._tilings(trees[0]), paths.flatten(state)
        arrays = dict(zip(tilings, zip(*map(jax.tree.leaves, trees), strict=True), strict=True))
        sizes = exchange.sizes_of(self.mesh)
        shared = [path for path, tiling in tilings.items() if _is_shared_out(tiling, sizes)]

        def run(chosen: list[str], sizes: Sizes) -> dict[str, Any]:
            plan, inputs = {}, {path: (arrays[path], states[path]) for path in chosen}
            for path in chosen:
                shape = arrays[path][0].shape
                plan[path] = Route(tilings[path], shape, self._splits(path, shape, sizes), sizes)
            local = functools.partial(self._update_shards, rule, plan, inputs)
            if not sizes or not chosen:
                return local(inputs)

            def kept(x: jax.Array) -> Any:
                return exchange.spec_of(routes.stack_splits(x.shape, sizes))

            specs = {
                path: (exchange.spec_of(route.splits), jax.tree.map(kept, states[path]))
                for path, route in plan.items()
            }
            return jax.shard_map(
                local, mesh=self.mesh, in_specs=(specs,), out_specs=specs, check_vma=False
            )(inputs)

        done = run(shared, sizes) | run([path for path in tilings if path not in shared], {})
        updates = jax.tree.unflatten(jax.tree.structure(trees[0]), [done[p][0] for p in tilings])
        return updates, paths.nest(states | {path: done[path][1] for path in tilings})

    def _splits(self, path: str, shape: Shape, sizes: Sizes) -> tuple[Axes, ...]:
        """How a weight is sharded. If its role does not say, along its longest dimension."""
        if (spec := role_of(self.roles, path, shape).spec) is not None:
            return exchange.splits_of(spec, len(shape), sizes)
        among = [name for name in sizes if name not in ("data", "context")]
        return tuple(
            routes.dividing(length, sizes, among) if dim == shape.index(max(shape)) else ()
            for dim, length in enumerate(shape)
        )

    def _update_shards(
        self, rule: Rule, plan: dict[str, Route], whole: dict[str, Any], shards: dict[str, Any]
    ) -> dict[str, Any]:
        """One device's work. `shards` has its part of the (arrays, state) in `whole`, by path."""
        groups: dict[Any, list[dict[Any, Any]]] = collections.defaultdict(lambda: [{}])
        trades = {}
        for path, route in plan.items():
            arrays, state = shards[path]
            for index, stacks in enumerate(zip(*map(route.send, arrays), strict=True)):
                owners, count = route.owners[index], route.tiling.stacks()[index][0]
                first = np.uint32(zlib.crc32(f"{path}:{index}".encode()))
                ids = owners.of_stack(()).send(first + jnp.arange(count, dtype=np.uint32))
                trade = jax.tree.map(lambda x, o=owners: o.of_state(x.shape), whole[path][1][index])
                trades[path, index] = trade
                own = jax.tree.map(lambda t, x: t.send(x), trade, state[index])
                batch = self._batch(stacks[0].shape, route.tiling.layers)
                jobs = groups[batch, stacks[0].shape[1:], stacks[0].dtype, route.tiling.dense]
                joined = stacks[0].size + sum(job[-1].size for job in jobs[-1].values())
                if jobs[-1] and (batch or joined > _JOIN_LIMIT):
                    jobs.append({})
                jobs[-1][path, index] = (ids, own, *stacks)

        done: dict[Any, Any] = {}
        for (batch, *_), jobs in groups.items():
            for job in jobs:
                done.update(zip(job, _run(rule, list(job.values()), batch), strict=True))

        results = {}
        for path, route in plan.items():
            keys = [(path, index) for index in range(len(route.owners))]
            stacks, new = zip(*(done[key] for key in keys), strict=True)
            back = tuple(trades[key] for key in keys)
            old = tuple(shards[path][1])
            new = jax.tree.map(lambda t, x, like: t.take_back(x, len(like)), back, new, old)
            results[path] = route.take_back(stacks), new
        return results

    def _batch(self, shape: Shape, layers: int) -> int | None:
        """How many of a device's tiles it works on at once. None is all of them."""
        count = shape[0]
        most = max(1, exchange.ELEMENTS_AT_ONCE // math.prod(shape[1:]))
        if self.layers_at_once:
            most = min(most, -(-count * self.layers_at_once // layers))
        if count <= most:
            return None
        # A batch that divides the stack needs no second copy of the rule for a remainder.
        return next((n for n in range(most, most // 2, -1) if count % n == 0), most)


def _is_shared_out(tiling: Tiling, sizes: Sizes) -> bool:
    """Whether devices take whole tiles of a weight, rather than the compiler splitting each."""
    count, *tile = tiling.stacks()[0]
    if tiling.layers > 1 or count >= exchange.ways(sizes, sizes):
        return True
    return math.prod(tile) <= (_LARGE_TILE if len(tiling.stacks()) == count == 1 else _HUGE_TILE)


def _run(rule: Rule, stacks: list[Any], batch: int | None) -> list[Any]:
    """Maps `rule` over several stacks of arguments, as one."""
    joined = jax.tree.map(lambda *parts: jnp.concatenate(parts), *stacks)
    results = _in_batches(rule, joined, batch) if batch else jax.vmap(rule)(*joined)
    ends = itertools.accumulate((len(stack[0]) for stack in stacks), initial=0)
    return [_rows(results, start, end) for start, end in itertools.pairwise(ends)]


def _in_batches(rule: Rule, arguments: Any, batch: int) -> Any:
    """Each batch's results overwrite its state and its last argument, so nothing is held twice."""
    ids, state, *others, last = arguments

    def replace(carry: Any, start: Any, count: int) -> Any:
        given = (ids, carry[1], *others, carry[0])
        part = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, count), given)
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(lambda x, y: put(x, y.astype(x.dtype)), carry, jax.vmap(rule)(*part))

    rounds, rest = divmod(len(ids), batch)
    carry = jax.lax.fori_loop(0, rounds, lambda i, c: replace(c, i * batch, batch), (last, state))
    return replace(carry, rounds * batch, rest) if rest else carry


def _rows(tree: Any, start: int, end: int) -> Any:
    return jax.tree.map(lambda x: x[start:end], tree)
