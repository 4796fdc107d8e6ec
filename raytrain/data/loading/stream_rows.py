"""Which shard of a stream fills which rows of a batch, and where all the shards stand.

A stream's draws go to its shards in turn. Within a batch they are sorted by shard, so that a host's
rows come from few shards. In the data position, a stream's entry also has `shards`, their number,
and `positions`, those of the shards that were ever read.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from raytrain.data.loading.order import Draws
from raytrain.errors import ConfigError


class ShardRows(NamedTuple):
    """One shard's part in one host's batch."""

    shard: int
    span: tuple[int, int]
    """The shard's examples in the global batch, counted over the run."""
    used: np.ndarray
    """Those of them that this host needs."""
    rows: np.ndarray
    """Where they go among this host's rows."""


def shard_rows(drawn: Draws, shards: int) -> list[ShardRows]:
    """The shards that fill a host's rows of a batch, each with its examples and their rows."""
    numbers = np.arange(shards)
    starts, stops = (
        (draws - numbers + shards - 1) // shards
        for draws in (drawn.first, drawn.first + drawn.count)
    )
    ends = np.cumsum(stops - starts)
    places = drawn.draws - drawn.first
    rows = np.arange(len(places)) if isinstance(drawn.rows, slice) else drawn.rows
    owners = np.searchsorted(ends, places, side="right")
    found = []
    for shard in np.unique(owners).tolist():
        start, stop, here = int(starts[shard]), int(stops[shard]), owners == shard
        used = places[here] - (ends[shard] - (stop - start))
        found.append(ShardRows(shard, (start, stop), used, rows[here]))
    return found


def whole_position(position: Mapping[str, Any] | None, gather: Callable[[Any], list[Any]]) -> Any:
    """One host's position, with the shards that the others have read. Every rank must call.

    A host's entry for a stream has `read`: the positions of the shards that it has read itself.
    """
    entries = position["sources"] if position else {}
    own = {name: entry["read"] for name, entry in entries.items() if "read" in entry}
    if not position or not own:
        return position
    ranks = gather(own)
    whole = {name: {k: v for k, v in e.items() if k != "read"} for name, e in entries.items()}
    for name in own:
        newest: dict[str, tuple[int, Any]] = {}
        for rank, theirs in enumerate(ranks):
            for shard, at in theirs[name].items():
                first, known = newest.setdefault(shard, (rank, at))
                if at["count"] == known["count"] and at["digest"] != known["digest"]:
                    title = f"shard {shard} of the stream" + f" '{name}'" * bool(name)
                    raise ConfigError(
                        f"The hosts disagree on {title}"
                        f": ranks {first} and {rank} both read it, and its first {at['count']} "
                        "examples differ. make must give the same ones on every host: sort any "
                        "listing, and seed any random numbers without the rank."
                    )
                if at["count"] > known["count"]:
                    newest[shard] = rank, at
        merged = whole[name]["positions"] | {shard: at for shard, (_, at) in newest.items()}
        whole[name]["positions"] = {shard: merged[shard] for shard in sorted(merged, key=int)}
    return {**position, "sources": whole}
