"""Runs a rule that needs whole matrices, such as Newton-Schulz, on a tree of sharded weights.

The devices divide a stack's matrices among themselves. Where there are too few to go round, a team
of devices shares each matrix by its long side.
"""

import collections
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from raytrain.optim.matrices import exchange
from raytrain.optim.matrices.exchange import Axes, Exchange, Sizes, flat, ways
from raytrain.optim.roles import Role, Roles, path_of, role_of


class Team(NamedTuple):
    """The devices that share a matrix. Each has some of its columns, and perhaps some of zeros."""

    columns: int
    """How many columns the whole matrix has."""
    total: Callable[[jax.Array], jax.Array] = lambda x: x
    """Sums an array over the team."""

    def inner(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """The inner product of each matrix in `x` with its own in `y`, shaped to broadcast."""
        return self.total(jnp.sum(x * y, axis=(-2, -1), keepdims=True))


Rule = Callable[[jax.Array, Team], jax.Array]
"""Maps a stack of wide matrices to another. Their rows and columns may come in any order."""


class _Kind(NamedTuple):
    """What matrices must have in common to be worked on as one stack."""

    rows: int
    columns: int
    row_axes: Axes
    column_axes: Axes
    free_axes: Axes
    """The axes over which the weight is replicated."""
    dtype: Any

    @property
    def at_once(self) -> int:
        return max(1, exchange.ELEMENTS_AT_ONCE // (self.rows * self.columns))


def map_matrices(rule: Rule, tree: Any, roles: Roles | None, mesh: Mesh | None) -> Any:
    """Applies `rule` to the hidden matrices of a tree, and leaves its other arrays as they are.

    A weight whose role gives no spec is left to the compiler.
    """
    entries, structure = jax.tree.flatten_with_path(tree)
    leaves = [x for _, x in entries]
    known = {}
    for index, (keys, x) in enumerate(entries):
        role = role_of(roles, path_of(keys), x.shape)
        if role.kind == "matrix" and len(role.flat(x.shape)) == 2:
            if role.spec is not None and exchange.sizes_of(mesh):
                known[index] = role
            else:
                (leaves[index],) = _map_shards(rule, {}, [role], [x])
    if known:
        sizes = exchange.sizes_of(mesh)
        specs = [exchange.spec_of(_splits(role, leaves[i], sizes)) for i, role in known.items()]
        local = functools.partial(_map_shards, rule, sizes, list(known.values()))
        spread = jax.shard_map(
            local, mesh=mesh, in_specs=(specs,), out_specs=specs, check_vma=False
        )
        for index, result in zip(known, spread([leaves[i] for i in known]), strict=True):
            leaves[index] = result
    return jax.tree.unflatten(structure, leaves)


def _splits(role: Role, x: jax.Array, sizes: Sizes) -> tuple[Axes, ...]:
    return exchange.splits_of(role.spec or (), x.ndim, sizes)


def _map_shards(
    rule: Rule, sizes: Sizes, roles: list[Role], shards: list[jax.Array]
) -> list[jax.Array]:
    """Like matrices of several weights are joined, so that unstacked layers are divided too."""
    jobs: dict[_Kind, list[dict[int, jax.Array]]] = collections.defaultdict(lambda: [{}])
    tall = set()
    for index, (role, shard) in enumerate(zip(roles, shards, strict=True)):
        splits = _splits(role, shard, sizes)
        middle = role.stacked + role.inputs if role.inputs else shard.ndim - 1
        x = shard.reshape(-1, *role.flat(shard.shape))
        axes = [flat(splits[role.stacked : middle]), flat(splits[middle:])]
        sides = [n * ways(sizes, each) for n, each in zip(x.shape[1:], axes, strict=True)]
        if sides[0] > sides[1]:
            x, sides, axes = x.mT, sides[::-1], axes[::-1]
            tall.add(index)
        free = tuple(name for name in sizes if name not in flat(splits))
        kind = _Kind(sides[0], sides[1], axes[0], axes[1], free, x.dtype)
        room = kind.at_once * ways(sizes, flat(axes) + free)
        if (job := jobs[kind][-1]) and len(x) + sum(map(len, job.values())) > room:
            jobs[kind].append({})
        jobs[kind][-1][index] = x

    results = list(shards)
    for kind, each in jobs.items():
        for job in each:
            done = _in_rounds(rule, sizes, kind, jnp.concatenate(list(job.values())))
            ends = list(itertools.accumulate(map(len, job.values())))
            for index, x in zip(job, jnp.split(done, ends[:-1]), strict=True):
                results[index] = (x.mT if index in tall else x).reshape(shards[index].shape)
    return results


def _in_rounds(rule: Rule, sizes: Sizes, kind: _Kind, x: jax.Array) -> jax.Array:
    """Works through a long stack in place, so that few temporaries exist at once."""
    step = kind.at_once * ways(sizes, kind.row_axes + kind.column_axes + kind.free_axes)
    if len(x) <= step:
        return _one_round(rule, sizes, kind, x)

    def replace(x: jax.Array, start: Any, count: int) -> jax.Array:
        done = _one_round(rule, sizes, kind, jax.lax.dynamic_slice_in_dim(x, start, count))
        return jax.lax.dynamic_update_slice_in_dim(x, done, start, 0)

    rounds, rest = divmod(len(x), step)
    x = jax.lax.fori_loop(0, rounds, lambda i, x: replace(x, i * step, step), x)
    return replace(x, rounds * step, rest) if rest else x


def _one_round(rule: Rule, sizes: Sizes, kind: _Kind, x: jax.Array) -> jax.Array:
    count, rows, columns = x.shape
    # In the mesh's order, a team is made of neighbours.
    holders = tuple(name for name in sizes if name in kind.row_axes + kind.column_axes)
    devices = ways(sizes, holders)
    helpers = exchange.best_owners(-(-count // devices), sizes, kind.free_axes)
    size = max(n for n in range(1, max(1, devices // count) + 1) if devices % n == 0)
    team = Team(kind.columns)
    if size > 1:
        teams = [list(range(first, first + size)) for first in range(0, devices, size)]
        groups = teams if len(teams) > 1 else None
        team = Team(kind.columns, lambda y: jax.lax.psum(y, holders, axis_index_groups=groups))
    trade = Exchange(sizes, helpers + holders, (kind.row_axes, kind.column_axes))

    x = exchange.pad_to_multiple(x, 2, size).reshape(count, rows, size, -1)
    x = x.swapaxes(1, 2).reshape(count * size, rows, -1)
    x = trade.take_back(rule(trade.send(x), team), count * size)
    return x.reshape(count, size, rows, -1).swapaxes(1, 2).reshape(count, rows, -1)[..., :columns]
