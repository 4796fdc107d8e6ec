"""Arranges devices as a mesh, with the axes that talk most on the fastest links."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from raytrain.axes import AXES


def make_mesh(shape: Mapping[str, int], devices: Sequence[Any]) -> Mesh:
    """The first axes span slices or hosts, and the last stay inside them."""
    sizes = [shape.get(axis, 1) for axis in AXES]
    if devices[0].platform != "tpu":
        grid = np.array(sorted(devices, key=lambda d: (d.process_index, d.id))).reshape(sizes)
    elif (slices := len({getattr(d, "slice_index", 0) for d in devices})) == 1:
        grid = mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
    else:
        within, across = split_over_slices(sizes, slices)
        grid = mesh_utils.create_hybrid_device_mesh(
            within, across, devices, allow_split_physical_axes=True
        )
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def split_over_slices(sizes: Sequence[int], slices: int) -> tuple[list[int], list[int]]:
    """Each axis's size within a slice and across slices. The first axes cross first."""
    across = []
    for size in sizes:
        across.append(math.gcd(size, slices))
        slices //= across[-1]
    return [size // n for size, n in zip(sizes, across, strict=True)], across
