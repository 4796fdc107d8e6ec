"""Global arrays on devices, and the blocks of them that one host holds.

Checkpoints and snapshots both use it. A *region* is a box within an array, and a *block* is the
NumPy data of a region.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

Region = tuple[tuple[int, int], ...]
"""A start and a stop for each axis."""


def path_name(keys: Iterable[Any]) -> str:
    """A pytree's key path as text, such as `0/mu/head/kernel`."""
    return jax.tree_util.keystr(tuple(keys), simple=True, separator="/")


def by_path(tree: Any) -> dict[str, Any]:
    """The leaves of any pytree, in order, by their `path_name`."""
    return {path_name(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}


def region_of(index: tuple[slice, ...], shape: Iterable[int]) -> Region:
    """The region that an index of slices selects in an array of this shape."""
    return tuple(part.indices(size)[:2] for part, size in zip(index, shape, strict=True))


def slices(region: Region) -> tuple[slice, ...]:
    return tuple(slice(start, stop) for start, stop in region)


def whole(shape: Iterable[int]) -> Region:
    """The region that covers an array of this shape."""
    return tuple((0, size) for size in shape)


def extent(region: Region) -> tuple[int, ...]:
    """The shape of a region."""
    return tuple(stop - start for start, stop in region)


def clip(region: Region, shape: Iterable[int]) -> Region:
    """The part of `region` that lies inside an array of this shape. It may be empty."""
    return tuple((min(a, size), min(b, size)) for (a, b), size in zip(region, shape, strict=True))


def copy_overlap(source: np.ndarray, at: Region, target: np.ndarray, wanted: Region) -> None:
    """Copy what the regions `at` (of `source`) and `wanted` (of `target`) have in common."""
    both = [(max(a, c), max(a, c, min(b, d))) for (a, b), (c, d) in zip(at, wanted, strict=True)]

    def within(region: Region) -> tuple[slice, ...]:
        return tuple(slice(a - r, b - r) for (a, b), (r, _) in zip(both, region, strict=True))

    target[within(wanted)] = source[within(at)]


def is_key(leaf: Any) -> bool:
    """Whether it is an array of typed random keys, concrete or abstract."""
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def key_data(array: Any) -> Any:
    """An array as it is stored: typed random keys as their data, and any other as it is."""
    return jax.random.key_data(array) if isinstance(array, jax.Array) and is_key(array) else array


def wrap_keys(array: Any, like: Any) -> Any:
    """The inverse of `key_data`, for the abstract leaf `like`."""
    return jax.random.wrap_key_data(array, dtype=like.dtype) if is_key(like) else array


def as_stored(leaf: Any) -> Any:
    """The same as `key_data`, for an abstract leaf."""
    if not is_key(leaf):
        return leaf
    data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
    return jax.ShapeDtypeStruct(data.shape, data.dtype, sharding=leaf.sharding)


def local_regions(leaf: Any) -> dict[Region, Any]:
    """The regions of a leaf that this host holds, each with one device that holds it."""
    return _local_regions(leaf.sharding, tuple(leaf.shape))


@functools.lru_cache(4096)
def _local_regions(sharding: Any, shape: tuple[int, ...]) -> dict[Region, Any]:
    indices = sharding.addressable_devices_indices_map(shape)
    return {region_of(index, shape): device for device, index in indices.items()}


def local_blocks(array: jax.Array) -> dict[Region, np.ndarray]:
    """This host's blocks of an array. On CPUs they are views of the devices' buffers."""
    data = {shard.device: shard.data for shard in array.addressable_shards}
    return jax.device_get({at: alias(data[device]) for at, device in local_regions(array).items()})


def alias(shard: jax.Array) -> jax.Array:
    """A new array on the same device buffer.

    JAX caches the host copy of an array that is read. Reading an alias lets that copy be freed.
    """
    return jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard])


def to_devices(leaf: Any, blocks: Mapping[Region, np.ndarray]) -> jax.Array:
    """The global array described by the abstract `leaf`, from a block for each local region."""
    stored = as_stored(leaf)
    cast = {region: np.asarray(block, stored.dtype) for region, block in blocks.items()}
    array = jax.make_array_from_callback(
        stored.shape,
        stored.sharding,
        lambda index: cast[region_of(index or (), stored.shape)],
        dtype=stored.dtype,
    )
    return wrap_keys(array, leaf)
