"""Starts JAX in a process that has reserved a host's devices for a task other than training."""

import os
from collections.abc import Mapping

from raytrain.errors import RaytrainError
from raytrain.host.devices import set_environment, wait_for_devices, worker_environment
from raytrain.host.keeper import find_port
from raytrain.protocol.hosts import Host
from raytrain.protocol.messages import Failure


def prepare(host: Host, env: Mapping[str, str], port: int | None) -> tuple[int, int]:
    """Set a worker's environment. Returns the process id, and a port for JAX's coordinator."""
    set_environment(worker_environment(host, env))
    import jax  # noqa: F401  Imported now, so that it does not count against the next deadline.

    if isinstance(found := find_port(host.address, port), Failure):
        raise RaytrainError(found.cause)
    return os.getpid(), found.port


def join_peers(
    host: Host, env: Mapping[str, str | None], coordinator: tuple[str, int], hosts: int, rank: int
) -> None:
    """Start JAX with the other hosts of the group, after `prepare`."""
    from raytrain.host import collectives

    set_environment(env)
    wait_for_devices(host)
    collectives.initialize(coordinator, hosts, rank, host.address)
