"""Turns each host's rows into global arrays, and fingerprints them."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from raytrain.axes import BATCH_AXES

PyTree = Any


def batch_sharding(shape: Sequence[int], mesh: Mesh, *, uneven: bool = False) -> NamedSharding:
    """Rows over the batch axes, and the sequence over context, where those divide them."""
    divides = shape[0] % math.prod(mesh.shape[axis] for axis in BATCH_AXES) == 0
    ways = mesh.shape["context"]
    sequence = ["context"] if len(shape) > 1 and ways > 1 and shape[1] % ways == 0 else []
    return NamedSharding(mesh, P(BATCH_AXES if divides or uneven else None, *sequence))


class BatchPlacer:
    """Builds global arrays from the rows of a batch that this host's devices hold."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._rows: dict[int, list[int]] = {}
        self._plans: dict[tuple[int, ...], tuple[NamedSharding, dict[int, int]]] = {}

    def rows(self, size: int) -> list[int]:
        """This host's rows of a global batch: all of them, if the devices do not divide it."""
        if size not in self._rows:
            held = batch_sharding((size,), self._mesh).addressable_devices_indices_map((size,))
            self._rows[size] = sorted({r for at in held.values() if at for r in range(size)[at[0]]})
        return self._rows[size]

    def place(self, batch: PyTree, size: int) -> PyTree:
        """The global batch of `size` rows, from this host's."""
        return jax.tree.map(lambda rows: self._place(rows, (size, *rows.shape[1:])), batch)

    def _place(self, rows: np.ndarray, shape: tuple[int, ...]) -> jax.Array:
        if shape not in self._plans:
            offsets = {row: offset for offset, row in enumerate(self.rows(shape[0]))}
            self._plans[shape] = batch_sharding(shape, self._mesh), offsets
        sharding, offsets = self._plans[shape]

        def shard(index: Any) -> np.ndarray:
            first, stop, _ = index[0].indices(shape[0])
            return rows[offsets[first] : offsets[first] + stop - first, *index[1:]]

        return jax.make_array_from_callback(shape, sharding, shard)


def fingerprint(batch: PyTree) -> jax.Array:
    """A 32-bit hash of every value of a batch and its place, which is the same on any mesh."""
    row_sums = jnp.uint32(0)
    for number, leaf in enumerate(jax.tree.leaves(batch)):
        if jnp.issubdtype(leaf.dtype, jnp.inexact):
            leaf = jax.lax.bitcast_convert_type(leaf.real.astype(jnp.float32), jnp.uint32)
        place = jax.lax.iota(jnp.uint32, leaf.size).reshape(leaf.shape)
        mixed = leaf.astype(jnp.uint32) ^ ((place + number * 65599 + 1) * np.uint32(0x9E3779B1))
        mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA6B)
        row_sums += (mixed ^ (mixed >> 13)).sum(range(1, leaf.ndim), dtype=jnp.uint32)
    if row_sums.size > 2**16:
        return row_sums.sum(dtype=jnp.uint32)
    # The same sum, byte by byte in floats, shares the loss's collective and needs none of its own.
    shifts = np.arange(0, 32, 8, dtype=np.uint32)
    totals = ((row_sums.reshape(-1, 1) >> shifts) & 255).astype(jnp.float32).sum(0)
    return (totals.astype(jnp.uint32) << shifts).sum(dtype=jnp.uint32)
