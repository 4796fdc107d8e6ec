"""How devices share the work of a sharded output layer.

Under fsdp each device has its own tokens, and some rows of the kernel. Gathering the whole kernel
is costly for a large vocabulary, and gathering all the tokens for many devices. So the devices form
*teams*. The members of a team pool their tokens, and each takes a part of the vocabulary. For 4,096
tokens a device and a vocabulary of 128,256, a team of 8 gathers under 40% of the kernel's size.

The methods run inside `jax.shard_map`. Without a mesh they change nothing.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Array = jax.Array


def team_size(devices: int, vocabulary: int, tokens: int) -> int:
    """The size at which a device gathers least. `tokens` is the number that one device has."""
    sizes = [size for size in range(1, devices + 1) if devices % size == 0]
    if vocabulary > tokens and devices > 1:
        sizes.remove(1)  # That would gather the whole kernel.
    return min(sizes, key=lambda size: vocabulary / size + size * tokens)


@dataclasses.dataclass(frozen=True)
class Teams:
    """The devices along `axes`, in teams of `size` neighbours."""

    axes: tuple[str, ...]
    devices: int
    size: int

    def place(self) -> Array | int:
        """This device's number in its team."""
        return jax.lax.axis_index(self.axes) % self.size if self.size > 1 else 0

    def take_part(self, rows: Array) -> Array:
        """From some rows of the kernel to all its rows, for this device's part of the vocabulary.

        The vocabulary is padded to a multiple of the team's size.
        """
        rows = jnp.pad(rows, ((0, 0), (0, -rows.shape[1] % self.size)))
        rows = self._within(jax.lax.all_to_all, rows, split_axis=1, concat_axis=0, tiled=True)
        return self._across(jax.lax.all_gather, rows, tiled=True)

    def return_part(self, gradient: Array) -> Array:
        """The reverse of `take_part`, which adds up the teams' gradients. The padding stays."""
        rows = self._across(jax.lax.psum_scatter, gradient, tiled=True)
        return self._within(jax.lax.all_to_all, rows, split_axis=0, concat_axis=1, tiled=True)

    def pool(self, x: Array) -> Array:
        """The members' arrays, one after another."""
        return self._within(jax.lax.all_gather, x, tiled=True)

    def share_out(self, x: Array) -> Array:
        """The reverse of `pool`, which adds up what the members have for each other."""
        return self._within(jax.lax.psum_scatter, x, tiled=True)

    def _within(self, collective: Callable[..., Array], x: Array, **options: Any) -> Array:
        starts = range(0, self.devices, self.size)
        groups = [list(range(start, start + self.size)) for start in starts]
        return self._among(groups, collective, x, options)

    def _across(self, collective: Callable[..., Array], x: Array, **options: Any) -> Array:
        groups = [list(range(place, self.devices, self.size)) for place in range(self.size)]
        return self._among(groups, collective, x, options)

    def _among(
        self, groups: list[list[int]], collective: Callable[..., Array], x: Array, options: Any
    ) -> Array:
        if len(groups[0]) == 1:
            return x
        some = {"axis_index_groups": groups} if len(groups) > 1 else {}
        return collective(x, self.axes, **some, **options)
