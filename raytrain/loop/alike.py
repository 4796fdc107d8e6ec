"""Checks that the ranks give a jitted function the same values from their hosts.

JAX takes such an argument as the same everywhere, and does not look. If it is not, each rank's copy
of a replicated result is different, and a restore keeps only one of them.
"""

import zlib
from typing import Any

import jax
import numpy as np

from raytrain.distributed import shards, trees
from raytrain.engine.engine import Engine
from raytrain.errors import ConfigError
from raytrain.tracebacks import at_users_line

_EVERY = 128


def is_due(call: int) -> bool:
    """Whether to check this call: 1, 2, 4 and so on, then every 128th. A check waits for all."""
    return call.bit_count() == 1 or call % _EVERY == 0


def require_alike(arguments: Any, engine: Engine) -> None:
    """Raise if the host values in `(args, kwargs)` differ by rank. Every rank must call this."""
    sums = {
        jax.tree_util.keystr(keys[1:]): zlib.crc32(np.asarray(shards.key_data(leaf)).tobytes())
        for keys, leaf in jax.tree.leaves_with_path(arguments)
        if _is_from_host(leaf)
    }
    if found := first_difference(sums, engine):
        name, rank = found
        raise ConfigError(
            at_users_line(
                f"The argument {name} has one value on rank 0 and another on rank {rank}, so they "
                "would train different states. Seed the ranks alike, or join their rows with "
                "jax.make_array_from_process_local_data. For work on one rank's own arrays, use "
                "jax.jit."
            )
        )


def first_difference(sums: dict[str, int], engine: Engine) -> tuple[str, int] | None:
    """A name, and a rank whose checksum for it is not rank 0's. Every rank must make the call."""
    ranks = engine.gather(sums) if sums else []
    for rank, theirs in enumerate(ranks):
        for name, first in ranks[0].items():
            if theirs.get(name) != first:
                return name, rank
    return None


def _is_from_host(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array):
        return leaf.is_fully_addressable and not leaf.is_deleted()
    return trees.is_array(leaf) or isinstance(leaf, trees.SCALARS)
