"""How a sharded weight's tiles reach the devices that keep their state, and come back.

A stack's state is split into runs of consecutive tiles. If each run is made of whole layers, one
exchange of layers will do. Otherwise a device needs tiles that only a few others hold, and an
all-to-all, whose messages are of one size, would be mostly padding. So there are two: the first
leaves each device a sliver of every tile, and the second brings each tile's slivers together.
"""

import itertools
import math
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from raytrain.axes import ANNOTATED_AXES, WEIGHT_AXES
from raytrain.optim.matrices import exchange
from raytrain.optim.matrices.exchange import Axes, Exchange, Sizes, flat, interleave, ways
from raytrain.optim.matrices.tiling import Tiling
from raytrain.optim.roles import Shape

SPLITTING_AXES = {*WEIGHT_AXES, *ANNOTATED_AXES}
"""The axes that may split the state of a single tile."""


def stack_splits(shape: Shape, sizes: Sizes) -> tuple[Axes, ...]:
    """The axes that split each dimension of the state of a stack of tiles.

    The stack is split over as many devices as divide it. Those left over split each tile.
    """
    splits: list[Axes] = []
    for length in shape:
        allowed = [name for name in sizes if name in SPLITTING_AXES or not splits]
        splits.append(dividing(length, sizes, [n for n in allowed if n not in flat(splits)]))
    return tuple(splits)


def stack_sharding(shape: Shape, mesh: Mesh) -> NamedSharding:
    """Where to keep the state of a stack of tiles."""
    return NamedSharding(mesh, exchange.spec_of(stack_splits(shape, exchange.sizes_of(mesh))))


def dividing(length: int, sizes: Sizes, among: Collection[str]) -> Axes:
    """The axes that span the most devices and still divide `length`."""
    fitting = [axes for axes in exchange.subsets(among) if length % ways(sizes, axes) == 0]
    return max(fitting, key=lambda axes: ways(sizes, axes))


class Owners:
    """The devices that work on a stack of tiles."""

    def __init__(self, count: int, sizes: Sizes, holders: Axes) -> None:
        self._sizes = sizes
        self.keepers = dividing(count, sizes, sizes)
        """The axes that split the state into runs of tiles."""
        rest = [name for name in sizes if name not in self.keepers]
        self.helpers = exchange.best_owners(
            count // ways(sizes, self.keepers), sizes, rest, holders
        )
        """The axes that share out each run, which they do not divide evenly."""

    def of_stack(self, splits: Sequence[Axes]) -> Exchange:
        """The exchange for an array that has all the tiles, each split by `splits`."""
        runs = ways(self._sizes, self.keepers)
        return Exchange(self._sizes, self.keepers + self.helpers, tuple(splits), runs)

    def of_state(self, shape: Shape) -> Exchange:
        """The exchange for a shard of the state of this whole shape."""
        return Exchange(self._sizes, self.helpers, stack_splits(shape, self._sizes)[1:])


class Route:
    """Moves one weight between its shards and its owners' tiles, inside `jax.shard_map`."""

    def __init__(self, tiling: Tiling, shape: Shape, splits: Sequence[Axes], sizes: Sizes) -> None:
        self.tiling, self.splits, self._sizes = tiling, tuple(splits), sizes
        self._shard = [n // ways(sizes, axes) for n, axes in zip(shape, splits, strict=True)]
        self._holders = tuple(name for name in sizes if name in flat(splits))
        self._counts = [stack[0] for stack in tiling.stacks()]
        self.owners = [Owners(count, sizes, self._holders) for count in self._counts]
        """For each of the weight's stacks."""
        self._segments = _segments((tiling.layers, *tiling.shape), shape, splits)
        segments = list(itertools.chain(*self._segments))
        self._lengths = [length // ways(sizes, axes) for length, axes in segments]
        self._axes = [axes for _, axes in segments]

        leading, first = self._lengths[0], self.owners[0]
        alike = all(o.keepers == first.keepers and not o.helpers for o in self.owners)
        even = alike and leading % ways(sizes, first.keepers) == 0
        self._by_layers = not self._axes[0] and (even or self._counts == [leading])

    def send(self, shard: jax.Array) -> list[jax.Array]:
        """This device's tiles from each of the weight's stacks."""
        if self._by_layers:
            layers = self._layer_exchange().send(shard.reshape(self._lengths))
            return self.tiling.of_size(layers.size).split(layers)
        if self._holders:
            stacks = self._coarse().split(self._to_slivers(shard))
        else:
            stacks = self.tiling.split(shard)
        sent = (self._tile_exchange(i, x.ndim).send(x) for i, x in enumerate(stacks))
        return [self._from_cells(x) if self._holders else x for x in sent]

    def take_back(self, stacks: Sequence[jax.Array]) -> jax.Array:
        """The inverse of `send`."""
        if self._by_layers:
            layers = self.tiling.of_size(sum(x.size for x in stacks)).join(stacks)
            whole = [
                n * ways(self._sizes, a) for n, a in zip(self._lengths, self._axes, strict=True)
            ]
            x = self._layer_exchange().take_back(layers.reshape(-1, *whole[1:]), whole[0])
            return x.reshape(self._shard)
        stacks = [self._to_cells(x) if self._holders else x for x in stacks]
        stacks = [
            self._tile_exchange(i, x.ndim).take_back(x, self._counts[i])
            for i, x in enumerate(stacks)
        ]
        if not self._holders:
            return self.tiling.join(stacks).reshape(self._shard)
        return self._from_slivers(self._coarse().join(stacks))

    def _layer_exchange(self) -> Exchange:
        return self.owners[0].of_stack(self._axes[1:])

    def _tile_exchange(self, stack: int, ndim: int) -> Exchange:
        inner: list[Axes] = [()] * (ndim - 1)
        return self.owners[stack].of_stack([*inner[1:], self._holders])

    def _sliver_exchange(self) -> Exchange:
        return Exchange(self._sizes, self._holders, (*self._axes, ()))

    def _cell(self) -> list[int]:
        """The shape of a cell: the largest box that crosses the edge of no shard and no tile."""
        ends = list(itertools.accumulate(map(len, self._segments)))[1:]
        tiles = zip(*(stack[1:] for stack in self.tiling.stacks()), strict=True)
        return [math.gcd(self._lengths[e - 1], *n) for e, n in zip(ends, tiles, strict=True)]

    def _coarse(self) -> Tiling:
        """The same tiling counted in cells, with a last axis for this device's sliver of each."""
        cell, tiling = self._cell(), self.tiling
        sliver = -(-math.prod(cell) // ways(self._sizes, self._holders))
        shape = [length // side for length, side in zip(tiling.shape, cell, strict=True)]
        return Tiling(
            tiling.layers, (*shape, sliver), (*tiling.dense, False), tiling.block, (*cell, 1)
        )

    def _cell_grid(self) -> tuple[list[int], list[int]]:
        """A shard's shape with each segment cut into (cells, side), and the order, cells first."""
        sides = []
        for segments, side in zip(self._segments, [1, *self._cell()], strict=True):
            sides += [1] * (len(segments) - 1) + [side]
        cells = [length // side for length, side in zip(self._lengths, sides, strict=True)]
        return interleave(cells, sides), _evens_first(2 * len(sides))

    def _to_slivers(self, shard: jax.Array) -> jax.Array:
        grid, order = self._cell_grid()
        devices = ways(self._sizes, self._holders)
        x = shard.reshape(grid).transpose(order).reshape(*grid[::2], -1)
        x = exchange.pad_to_multiple(x, -1, devices).reshape(*grid[::2], devices, -1)
        return self._sliver_exchange().send(jnp.moveaxis(x, -2, 0))

    def _from_slivers(self, x: jax.Array) -> jax.Array:
        grid, order = self._cell_grid()
        cells = [n * ways(self._sizes, a) for n, a in zip(grid[::2], self._axes, strict=True)]
        devices = ways(self._sizes, self._holders)
        x = self._sliver_exchange().take_back(x.reshape(1, *cells, -1), devices)
        x = jnp.moveaxis(x, 0, -2).reshape(*grid[::2], -1)[..., : math.prod(grid[1::2])]
        return exchange.untranspose(x.reshape(grid[::2] + grid[1::2]), order).reshape(self._shard)

    def _from_cells(self, x: jax.Array) -> jax.Array:
        """From (tiles, *cells, a cell's padded elements) to (tiles, *tile)."""
        cell, counts = [1, *self._cell()], x.shape[:-1]
        x = x[..., : math.prod(cell)].reshape(*counts, *cell)
        x = exchange.untranspose(x, _evens_first(x.ndim))
        return x.reshape([n * side for n, side in zip(counts, cell, strict=True)])

    def _to_cells(self, x: jax.Array) -> jax.Array:
        cell = [1, *self._cell()]
        counts = [length // side for length, side in zip(x.shape, cell, strict=True)]
        x = x.reshape(interleave(counts, cell)).transpose(_evens_first(2 * x.ndim))
        return exchange.pad_to_multiple(
            x.reshape(*counts, -1), -1, ways(self._sizes, self._holders)
        )


def _evens_first(ndim: int) -> list[int]:
    return [*range(0, ndim, 2), *range(1, ndim, 2)]


def _segments(view: Shape, shape: Shape, splits: Sequence[Axes]) -> list[list[tuple[int, Axes]]]:
    """Each axis of `view`, a reshaping of `shape`, as the (length, mesh axes) of its segments.

    An axis that merges several dimensions starts a new segment at each one that is sharded.
    """
    sharded = {math.prod(shape[:dim]): axes for dim, axes in enumerate(splits) if axes}
    found = []
    for start, end in itertools.pairwise(math.prod(view[:n]) for n in range(len(view) + 1)):
        cuts = [start, *(cut for cut in sharded if start < cut < end), end]
        pairs = itertools.pairwise(cuts)
        found.append([(b // a, sharded.get(a, ()) if b > a else ()) for a, b in pairs])
    return found
