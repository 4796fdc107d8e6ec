"""The checks of a host's devices. They run in a process that has reserved the devices."""

import functools
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from raytrain.cluster.inspectors import classified
from raytrain.host.runtime import join_peers
from raytrain.protocol.hosts import Host

ACCELERATOR_BYTES = 256 * 2**20
"""Bytes that each device adds to an all-reduce: enough to measure bandwidth, not latency."""
CPU_BYTES = 8 * 2**20
REPEATS = 3


@classified
def start(
    host: Host, env: Mapping[str, str | None], coordinator: tuple[str, int], hosts: int, rank: int
) -> dict[str, Any]:
    """Start JAX with the other hosts of the group, and name this host's devices."""
    import jax

    join_peers(host, env, coordinator, hosts, rank)
    devices = jax.local_devices()
    return {"count": len(devices), "kind": devices[0].device_kind}


@classified
def within_host() -> float | None:
    """The bandwidth of each device in an all-reduce over the host's. None for a lone device."""
    import jax

    return _all_reduce(np.array(jax.local_devices())[:, None])


@classified
def between_hosts() -> float | None:
    """The bandwidth of a host whose devices each all-reduce with their peers on the others."""
    import jax

    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    grid = np.array(devices).reshape(jax.process_count(), -1)
    return (each := _all_reduce(grid)) and each * grid.shape[1]


def _all_reduce(grid: np.ndarray) -> float | None:
    """Sum over the grid's rows, check the sum, and return the bytes a second that a device sent."""
    import jax
    import jax.numpy as jnp
    from jax.sharding import Mesh, PartitionSpec

    rows = len(grid)
    size = CPU_BYTES if grid.flat[0].platform == "cpu" else ACCELERATOR_BYTES
    spec = PartitionSpec(("rows", "columns"))
    on_each = functools.partial(jax.shard_map, mesh=Mesh(grid, ("rows", "columns")), out_specs=spec)

    def own_values() -> jax.Array:
        return jnp.full(size // 4, jax.lax.axis_index("rows") + 1, jnp.float32)

    values = jax.jit(on_each(own_values, in_specs=()))()
    total = jax.jit(on_each(lambda part: jax.lax.psum(part, "rows"), in_specs=spec))
    for shard in total(values).addressable_shards:
        if not np.all(np.asarray(shard.data) == rows * (rows + 1) // 2):
            raise ArithmeticError(f"An all-reduce gave a wrong sum on {shard.device}.")
    seconds = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        total(values).block_until_ready()
        seconds.append(time.perf_counter() - began)
    # In a ring, each device sends all but its own part twice. NCCL's tests call this bus bandwidth.
    return 2 * (rows - 1) / rows * size / min(seconds) or None
