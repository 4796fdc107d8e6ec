"""Trades a part of every item in a stack for the whole of a few items, inside `jax.shard_map`.

An item is a matrix or a tile, and the first dimension of an array counts them. The devices that
store parts of an item are its *holders*. The one that works on it is its *owner*.

The collectives are written out because the compiler, asked for the same move, may gather the whole
stack on every device.
"""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from raytrain.axes import Spec

Axes = tuple[str, ...]
"""Mesh axes, the slowest first."""
Sizes = Mapping[str, int]
"""The size of each mesh axis that has more than one device."""

ELEMENTS_AT_ONCE = 2**24
"""A device works on items of this many elements in all, or on one item, before it takes more."""


def sizes_of(mesh: Mesh | None) -> Sizes:
    return {name: size for name, size in mesh.shape.items() if size > 1} if mesh else {}


def ways(sizes: Sizes, axes: Iterable[str]) -> int:
    """How many devices some axes span."""
    return math.prod(sizes[name] for name in axes)


def splits_of(spec: Spec, ndim: int, sizes: Sizes) -> tuple[Axes, ...]:
    """The axes that split each dimension of an array."""
    entries = [(each,) if isinstance(each, str) else each or () for each in spec]
    entries += [()] * (ndim - len(entries))
    return tuple(tuple(name for name in each if name in sizes) for each in entries)


def spec_of(splits: Iterable[Axes]) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in splits))


def flat(splits: Iterable[Axes]) -> Axes:
    return tuple(itertools.chain.from_iterable(splits))


def subsets(axes: Collection[str]) -> list[Axes]:
    return [each for n in range(len(axes) + 1) for each in itertools.combinations(axes, n)]


def best_owners(count: int, sizes: Sizes, among: Collection[str], holders: Axes = ()) -> Axes:
    """The axes that leave a device the fewest of `count` items: holders if possible, and few."""

    def cost(axes: Axes) -> tuple[int, ...]:
        return -(-count // ways(sizes, axes)), ways(sizes, {*axes} - {*holders}), ways(sizes, axes)

    return min(subsets(among), key=cost)


def pad_to_multiple(x: jax.Array, axis: int, multiple: int) -> jax.Array:
    if not (missing := -x.shape[axis] % multiple):
        return x
    return jnp.pad(x, [(0, missing * (dim == axis % x.ndim)) for dim in range(x.ndim)])


def interleave(first: Iterable[int], second: Iterable[int]) -> list[int]:
    return [item for pair in zip(first, second, strict=True) for item in pair]


def untranspose(x: jax.Array, order: Sequence[int]) -> jax.Array:
    """The inverse of `x.transpose(order)`."""
    return x.transpose(np.argsort(order).tolist())


@dataclasses.dataclass(frozen=True)
class Exchange:
    """Gives each owner a run of consecutive items, whole, and takes the results back.

    An axis that both holds and owns takes part in one all-to-all each way. One that only owns picks
    its items and gathers the results. One that only holds gathers its items and repeats the work.
    Owners that are left short get zeros.
    """

    sizes: Sizes
    owners: Axes
    splits: tuple[Axes, ...]
    """The axes that split each dimension of an item."""
    runs: int = 1
    """The stack is cut into this many equal runs, and each is padded by itself."""

    def send(self, x: jax.Array) -> jax.Array:
        """From this device's part of all the items to the whole of its own."""
        if not self.owners and not flat(self.splits):
            return x
        part = x.shape[1:]
        x = x.reshape(self.runs, -1, *part)
        x = pad_to_multiple(x, 1, ways(self.sizes, self.owners) // self.runs)
        x = x.reshape(*self._lengths(self.owners), -1, *part)
        picking, trading, repeating = self._kinds()
        x = x.transpose(self._by_kind(x.ndim))
        x = x.reshape(ways(self.sizes, picking), ways(self.sizes, trading), -1, *part)
        x = _all_to_all(_pick(x, picking), trading)
        x = _gather(x, repeating).reshape(*self._lengths(repeating + trading), -1, *part)
        whole = (n * ways(self.sizes, axes) for n, axes in zip(part, self.splits, strict=True))
        return x.transpose(self._by_dimension()).reshape(-1, *whole)

    def take_back(self, x: jax.Array, count: int) -> jax.Array:
        """The inverse of `send`, for a stack of `count` items."""
        if not self.owners and not flat(self.splits):
            return x
        dims = list(zip(x.shape[1:], self.splits, strict=True))
        part = [n // ways(self.sizes, axes) for n, axes in dims]
        grid = [(*self._lengths(axes), n) for n, axes in zip(part, self.splits, strict=True)]
        x = untranspose(x.reshape(len(x), *itertools.chain(*grid)), self._by_dimension())
        picking, trading, repeating = self._kinds()
        x = x.reshape(ways(self.sizes, repeating), ways(self.sizes, trading), -1, *part)
        x = _gather(_all_to_all(_pick(x, repeating), trading), picking)
        x = x.reshape(*self._lengths(picking + trading), -1, *part)
        x = untranspose(x, self._by_kind(x.ndim)).reshape(self.runs, -1, *part)
        return x[:, : count // self.runs].reshape(count, *part)

    def _lengths(self, axes: Axes) -> list[int]:
        return [self.sizes[name] for name in axes]

    def _kinds(self) -> tuple[Axes, Axes, Axes]:
        """The axes that only own, that own and hold, and that only hold."""
        holders = flat(self.splits)
        return (
            tuple(name for name in self.owners if name not in holders),
            tuple(name for name in self.owners if name in holders),
            tuple(name for name in holders if name not in self.owners),
        )

    def _by_kind(self, ndim: int) -> list[int]:
        """Reorders (*owners, ...) so that the axes that only own come first."""
        picking, trading, _ = self._kinds()
        return [*map(self.owners.index, picking + trading), *range(len(self.owners), ndim)]

    def _by_dimension(self) -> list[int]:
        """Reorders (*holders, items, *part) so that each holder precedes what it splits."""
        _, trading, repeating = self._kinds()
        holders = repeating + trading
        order = [len(holders)]
        for dim, axes in enumerate(self.splits, len(holders) + 1):
            order += [*map(holders.index, axes), dim]
        return order


def _pick(x: jax.Array, axes: Axes) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(x, jax.lax.axis_index(axes), 0, False) if axes else x[0]


def _gather(x: jax.Array, axes: Axes) -> jax.Array:
    return jax.lax.all_gather(x, axes) if axes else x[None]


def _all_to_all(x: jax.Array, axes: Axes) -> jax.Array:
    return jax.lax.all_to_all(x, axes, 0, 0, tiled=True) if axes else x
