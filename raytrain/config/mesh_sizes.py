"""The arithmetic of meshes and batches: which device counts and host counts a config allows."""

import contextlib
import math
from typing import TYPE_CHECKING

from raytrain.axes import AXES, BATCH_AXES
from raytrain.errors import ConfigError

if TYPE_CHECKING:
    from raytrain.config.root import Config


def _requested_shape(config: "Config") -> dict[str, int]:
    """The size of each axis, with -1 for the one that takes the remaining devices."""
    parallel = config.model_parallel
    shape = {axis: getattr(parallel, axis) or 1 for axis in AXES}
    if -1 not in shape.values():
        if config.trainer.distributed_parallelism == "fsdp" and parallel.fsdp == 1:
            shape["fsdp"] = -1
        elif parallel.data is None:
            shape["data"] = -1
    return shape


def mesh_shape(config: "Config", devices: int) -> dict[str, int]:
    """The size of each axis on this many devices."""
    shape = _requested_shape(config)
    fixed = math.prod(size for size in shape.values() if size != -1)
    is_open = -1 in shape.values()
    if devices % fixed if is_open else devices != fixed:
        sizes = " x ".join(f"{axis}={size}" for axis, size in shape.items() if size > 1) or "data=1"
        raise ConfigError(
            f"model_parallel ({sizes}) needs {'a multiple of ' * is_open}{fixed} device(s), but "
            f"the run has {devices}. Change the axes (-1 takes the remaining devices), "
            "cluster.hosts or cluster.devices_per_host."
        )
    return {axis: devices // fixed if size == -1 else size for axis, size in shape.items()}


def batch_shards(shape: dict[str, int]) -> int:
    """The number of parts that a mesh splits a batch's rows into."""
    return math.prod(abs(shape[axis]) for axis in BATCH_AXES)


def check_batch(config: "Config", shape: dict[str, int]) -> None:
    """Refuse a batch size that does not give every device whole rows of every micro-batch."""
    size, micro_batches = config.batch_size, config.trainer.grad_accum_iter
    shards = batch_shards(shape)
    if size % (unit := shards * micro_batches):
        raise ConfigError(
            f"dataloader_train.batch_size ({size}) must be a multiple of {unit}: {shards} "
            "device(s) on the data, fsdp and expert axes x trainer.grad_accum_iter "
            f"({micro_batches}). Try {math.ceil(size / unit) * unit}."
        )


def allowed_hosts(config: "Config", devices_per_host: int, unit: int = 1) -> list[int]:
    """The host counts, in whole units, that the mesh and the batch allow, in rising order."""
    most = config.cluster.hosts
    least = config.cluster.min_hosts or most
    check_batch(config, mesh_shape(config, most * devices_per_host))
    sizes = []
    for hosts in range(least, most):
        with contextlib.suppress(ConfigError):
            check_batch(config, mesh_shape(config, hosts * devices_per_host))
            if hosts % unit == 0:
                sizes.append(hosts)
    if least < most and not sizes:
        raise ConfigError(
            f"cluster.min_hosts is {least}, but model_parallel and the batch size allow no size "
            f"below {most} hosts. Set the data or fsdp axis to -1, or remove cluster.min_hosts."
        )
    return [*sizes, most]


def scaled_micro_batches(config: "Config", shape: dict[str, int], hosts: int) -> int:
    """Micro-batches that give a device no more rows on `hosts` hosts than on all of them."""
    devices_per_host = math.prod(shape.values()) // hosts
    full = mesh_shape(config, devices_per_host * config.cluster.hosts)
    size, least = config.batch_size, config.trainer.grad_accum_iter
    row_limit = size // (least * batch_shards(full))
    rows = size // batch_shards(shape)
    return next(n for n in range(least, rows + 1) if rows % n == 0 and rows // n <= row_limit)


def check_sizes(config: "Config") -> None:
    """Check all of the layout that can be checked without seeing the hosts."""
    cluster, shape = config.cluster, _requested_shape(config)
    if config.trainer.distributed_parallelism == "fsdp" and shape["fsdp"] == 1:
        raise ConfigError(
            "trainer.distributed_parallelism is 'fsdp', but another axis of model_parallel takes "
            "the remaining devices. Set model_parallel.fsdp instead."
        )
    if devices := cluster.known_devices_per_host:
        allowed_hosts(config, devices, cluster.tpu_slice.hosts if cluster.tpu_slice else 1)
    else:
        check_batch(config, shape)
