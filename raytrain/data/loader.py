"""Opens a source, and reads its training batches: a function of the seed and the data position."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import jax

from raytrain.config.data import DataConfig
from raytrain.data.base import check_source, is_endless
from raytrain.data.loading import collate
from raytrain.data.loading.grain_slices import pin_slices
from raytrain.data.loading.order import Cursor, Draws, Shuffle
from raytrain.data.loading.prefetch import Prefetcher
from raytrain.data.loading.readers import Lanes, Progress, Tasks
from raytrain.data.loading.stream_rows import ShardRows, shard_rows
from raytrain.data.mixture import has_stream, parts_of, with_optional_fields
from raytrain.data.stream import Stream
from raytrain.errors import ConfigError

_Fetch = Callable[[dict[str, Any]], tuple[Any, Any]]
"""Reads part of a batch. Returns its examples and their rows, and updates the data position."""


def open_source(config: DataConfig, field: str) -> Any:
    """Build the source of the section at `field`, such as "dataloader_train"."""
    name = f"{field.removesuffix('.source')}.source"
    try:
        source = config.source.build()
    except ConfigError as error:
        if str(error).startswith(name):
            raise
        raise ConfigError(f"{name}: {error}") from error
    check_source(source, name)
    if isinstance(source, Stream) and config.shuffle:
        raise ConfigError(
            f"{field}.shuffle: a stream keeps its own order. Remove it, and shuffle in make, by "
            "its `seed` and `epoch`."
        )
    is_uneven = isinstance(source, Stream) and config.batch_size % source.shards
    if is_uneven and field == "dataloader_train":
        raise ConfigError(
            f"{field}.batch_size ({config.batch_size}) must be a multiple of the stream's "
            f"{source.shards} shards, since each gives an equal part of every batch."
        )
    for part in parts_of(source):
        pin_slices(part.source)
    return source


class TrainLoader(Iterator[tuple[Any, dict[str, Any]]]):
    """An endless iterator over `(batch, position after it)` that reads only `rows` of each batch.

    Reading starts at construction. A loader made with a returned position continues from there,
    whatever its batch size and rows; of a stream, all hosts' must be joined by `whole_position`.
    `position` is where this one started. With `children`, other processes do the reading.
    """

    def __init__(
        self,
        source: Any,
        *,
        batch_size: int,
        rows: Sequence[int],
        seed: int,
        shuffle: bool | None = True,
        position: Mapping[str, Any] | None = None,
        prefetch: int = 2,
        threads: int = 1,
        children: Lanes | None = None,
        progress: Progress = lambda text: None,
    ) -> None:
        assert len(rows) > 0, "every host holds some rows"
        self._parts, self._seed, self._children = parts_of(source), seed, children
        self._labels = [f"the source '{p.name}'" if p.name else "the source" for p in self._parts]
        self._complete = functools.partial(with_optional_fields, source)
        # An endless Grain data set has no epochs that we know of: its order is its own.
        self._shuffles = [
            None
            if shuffle is False or isinstance(p.source, Stream) or is_endless(p.source)
            else Shuffle(len(p.source), seed)
            for p in self._parts
        ]
        self._uniform = collate.Uniform()
        self._cursor = Cursor(self._parts, batch_size, rows, position)
        self.position = self._cursor.position()
        self._lanes = children
        if has_stream(source) and not children:
            self._lanes = Lanes(lambda: Tasks(source, progress), threads)
        self._lane_of: dict[tuple[int, int], int] = {}
        self._read: dict[str, dict[str, Any]] = {
            part.name: {} for part in self._parts if isinstance(part.source, Stream)
        }
        """For each stream, the positions of this host's shards after the last batch handed over."""
        if children:
            prefetch, threads = prefetch and max(prefetch, 2 * children.count), 1
        self._batches = Prefetcher(self._jobs(), prefetch, threads)

    def __next__(self) -> tuple[Any, dict[str, Any]]:
        batch, position = next(self._batches)
        for name, read in self._read.items():
            read |= position["sources"][name].get("read", {})
            position["sources"][name]["read"] = dict(read)
        return batch, position

    def close(self) -> None:
        self._batches.close()
        if self._lanes:
            self._lanes.close()

    def _jobs(self) -> Iterator[Callable[[], Any]]:
        """For each batch in turn, a function that returns it and the position after it."""
        for number in itertools.count():
            fetches = []
            for drawn in self._cursor.advance():
                if isinstance(self._parts[drawn.part].source, Stream):
                    fetches += self._from_shards(drawn)
                else:
                    fetches.append(self._by_index(drawn, number))
            yield functools.partial(_assemble, fetches, self._cursor.position())

    def _by_index(self, drawn: Draws, number: int) -> _Fetch:
        """The fetch of an indexed source's rows in batch `number`. A child starts on it at once."""
        source, label = self._parts[drawn.part].source, self._labels[drawn.part]
        shuffle = self._shuffles[drawn.part]
        order = functools.cache(lambda: shuffle(drawn.draws) if shuffle else drawn.draws)
        sent = self._children and self._children.submit(number, "rows", drawn.part, order(), label)

        def fetch(position: dict[str, Any]) -> tuple[Any, Any]:
            batch = sent.result() if sent else collate.read(source, order(), label)
            first = int(order()[0]) % len(source)
            return self._uniform(self._complete(batch), f"{first} of {label}"), drawn.rows

        return fetch

    def _from_shards(self, drawn: Draws) -> list[_Fetch]:
        """A fetch for each shard of a stream that fills rows here. Their lanes start at once."""
        assert self._lanes
        (name, stream, _), label = self._parts[drawn.part], self._labels[drawn.part]
        saved = self.position["sources"][name]["positions"]

        def fetch(sent: Future, part: ShardRows, position: dict[str, Any]) -> tuple[Any, Any]:
            batch, first, at = sent.result()
            position["sources"][name].setdefault("read", {})[str(part.shard)] = at
            example = f"{first} of shard {part.shard} of {label}"
            batch = self._uniform(self._complete(batch), example)
            return jax.tree.map(lambda leaf: leaf[part.used], batch), part.rows

        fetches: list[_Fetch] = []
        for part in shard_rows(drawn, stream.shards):
            key = drawn.part, part.shard
            start = None if key in self._lane_of else saved.get(str(part.shard))
            lane = self._lane_of.setdefault(key, len(self._lane_of))
            sent = self._lanes.submit(lane, "shard", *key, part.span, self._seed, label, start)
            fetches.append(functools.partial(fetch, sent, part))
        return fetches


def _assemble(fetches: list[_Fetch], position: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    batches, rows = zip(*(fetch(position) for fetch in fetches), strict=True)
    return collate.interleave(batches, rows), position
