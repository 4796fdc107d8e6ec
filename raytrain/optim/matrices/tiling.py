"""Cuts a parameter into stacks of equal tiles, and joins them again."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from raytrain.optim.matrices.exchange import interleave
from raytrain.optim.roles import Shape


def merge_axes(shape: Shape, target: int) -> Shape:
    """Joins adjacent axes from the left while they fit in `target`, but never below two axes."""
    sizes, axis = list(shape), 0
    while len(sizes) > 2 and axis + 1 < len(sizes):
        left, right = sizes[axis : axis + 2]
        if left * right <= target or 1 in (left, right):
            sizes[axis : axis + 2] = [left * right]
        else:
            axis += 1
    return tuple(sizes)


def squarest(shape: Shape) -> Shape:
    """The squarest matrix that splitting `shape` between two axes gives."""
    splits = [(math.prod(shape[:i]), math.prod(shape[i:])) for i in range(1, len(shape))]
    return min(splits, key=max, default=shape)


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How one parameter is tiled.

    What is left at the end of an axis becomes smaller tiles in a stack of their own. Padding them
    would give the preconditioners directions that never see a gradient.
    """

    layers: int
    shape: Shape
    """The shape of one layer."""
    dense: tuple[bool, ...]
    """The axes that get a full matrix as their factor. Only these are cut."""
    block: int | None
    units: Shape | None = None
    """How many of the block's elements each entry along an axis stands for. None is one."""

    def of_size(self, elements: int) -> "Tiling":
        """The same tiling for as many layers as have this many elements."""
        return dataclasses.replace(self, layers=elements // math.prod(self.shape))

    def _runs(self, axis: int) -> list[tuple[int, int, int]]:
        """The runs of equal tiles along an axis, as (start, tiles, size)."""
        length, unit = self.shape[axis], self.units[axis] if self.units else 1
        if not self.dense[axis] or self.block is None or length * unit <= self.block:
            return [(0, 1, length)]
        whole, rest = divmod(length, self.block // unit)
        return [(0, whole, self.block // unit)] + [(length - rest, 1, rest)] * bool(rest)

    def _regions(self) -> list[tuple[Shape, ...]]:
        """For each stack: its starts, tile counts and tile sizes, by axis."""
        runs = itertools.product(*map(self._runs, range(len(self.shape))))
        return [tuple(zip(*region, strict=True)) for region in runs]

    def stacks(self) -> list[Shape]:
        """The shape of each stack, tiles first."""
        return [(self.layers * math.prod(counts), *sizes) for _, counts, sizes in self._regions()]

    def split(self, x: jax.Array) -> list[jax.Array]:
        """The stacks of `x`."""
        x = x.reshape(self.layers, *self.shape)
        rank = len(self.shape)
        stacks = []
        for (starts, counts, sizes), shape in zip(self._regions(), self.stacks(), strict=True):
            window = (slice(a, a + n * s) for a, n, s in zip(starts, counts, sizes, strict=True))
            grid = x[:, *window].reshape(self.layers, *interleave(counts, sizes))
            grid = grid.transpose(0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2))
            stacks.append(grid.reshape(shape))
        return stacks

    def join(self, stacks: Sequence[jax.Array]) -> jax.Array:
        """The inverse of `split`, in the shape (layers, *shape)."""
        rank = len(self.shape)
        order = interleave(range(1, rank + 1), range(rank + 1, 2 * rank + 1))
        parts = []
        for (_, counts, sizes), stack in zip(self._regions(), stacks, strict=True):
            grid = stack.reshape(self.layers, *counts, *sizes).transpose(0, *order)
            lengths = (n * size for n, size in zip(counts, sizes, strict=True))
            parts.append(grid.reshape(self.layers, *lengths))
        for axis in reversed(range(rank)):
            n = len(self._runs(axis))
            parts = [jnp.concatenate(parts[i : i + n], axis + 1) for i in range(0, len(parts), n)]
        return parts[0]
