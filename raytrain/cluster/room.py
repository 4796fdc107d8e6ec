"""The cluster that this process has joined: its address, and how many runs it has room for."""

import contextlib
import math
from collections.abc import Sequence

import ray

from raytrain import ray_internals
from raytrain.cluster import needs
from raytrain.config.root import Config
from raytrain.errors import ConfigError

WAITING_RUNS = 8
"""How many runs may wait for nodes at once, so that an autoscaler starts several at a time."""


def joined_address() -> str:
    return ray.get_runtime_context().gcs_address


def how_many_fit(configs: Sequence[Config]) -> int:
    """How many of the first `configs` to run at once.

    It is at least one, which then waits for its hosts or says why they cannot come. Where others
    use the cluster too, runs wait their turn.
    """
    nodes = [needs.Node.from_row(row) for row in ray.nodes() if row["Alive"]]
    used, fitting = 0.0, 0
    for config in configs:
        if (used := used + _share(config, nodes)) > 1 + 1e-9:
            break
        fitting += 1
    if fitting < len(configs) and not needs.is_private(nodes) and ray_internals.has_autoscaler():
        return fitting + WAITING_RUNS
    return max(fitting, 1)


def _share(config: Config, nodes: Sequence[needs.Node]) -> float:
    """The part of these nodes that one run takes."""
    with contextlib.suppress(ConfigError):
        if room := needs.capacity(needs.resolve(config.cluster, nodes), nodes):
            return (config.cluster.hosts + config.recovery.spare_hosts) / room
    return math.inf
