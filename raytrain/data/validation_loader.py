"""One pass over a source in batches: for validation, and for a look at the data."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from raytrain.data.base import is_endless
from raytrain.data.loading import collate
from raytrain.data.loading.order import Shuffle
from raytrain.data.loading.prefetch import Prefetcher
from raytrain.data.loading.readers import Lanes
from raytrain.data.loading.shard_reader import checksum, each_example
from raytrain.data.mixture import has_stream, parts_of, with_optional_fields
from raytrain.data.stream import Stream
from raytrain.errors import ConfigError

Batches = Generator[tuple[Any, int], None, None]


def validation_batches(
    source: Any,
    *,
    batch_size: int,
    rows_for: Callable[[int], Sequence[int]],
    shuffle: bool | None = False,
    seed: int = 0,
    max_batches: int | None = None,
    prefetch: int = 2,
    threads: int = 1,
    children: Lanes | None = None,
    gather: Callable[[Any], list[Any]] = lambda value: [value],
    label: str = "the validation source",
) -> Batches:
    """One pass, as `(this host's rows, size of the global batch)`. The last batch may be short.

    `rows_for(size)` gives this host's rows of a global batch of that size. `gather` returns every
    host's value, to check that all read the same stream.
    """
    if has_stream(source):
        whole = _streamed(source, batch_size, seed, prefetch, gather, label)
        with contextlib.closing(whole):
            for batch, size in itertools.islice(whole, max_batches):
                rows = np.asarray(rows_for(size), np.int64)
                yield jax.tree.map(lambda leaf: leaf[rows], batch), size  # noqa: B023
        return
    total = len(source)
    if max_batches is not None:
        total = min(total, max_batches * batch_size)
    elif is_endless(source):
        raise ConfigError(
            "dataloader_val.source never ends, so validation would not either. Remove its "
            "`repeat()`, or set trainer.max_val_iter."
        )
    order = Shuffle(len(source), seed) if shuffle and not is_endless(source) else None
    uniform = collate.Uniform()

    def read(indices: np.ndarray, sent: Any, size: int, has_rows: bool) -> tuple[Any, int]:
        batch = sent.result() if sent else collate.read(source, indices, label)
        batch = uniform(batch, f"{indices[0]} of {label}")
        return (batch if has_rows else jax.tree.map(lambda leaf: leaf[:0], batch)), size

    def jobs() -> Iterator[Callable[[], Any]]:
        for number, start in enumerate(range(0, total, batch_size)):
            rows = rows_for(size := min(batch_size, total - start))
            # A host with no rows of a short batch still needs its structure.
            draws = start + np.asarray(rows if len(rows) else [0], np.int64)
            indices = order(draws) if order else draws
            sent = children and children.submit(number, "rows", None, indices, label)
            yield functools.partial(read, indices, sent, size, len(rows) > 0)

    if children:
        prefetch, threads = prefetch and max(prefetch, 2 * children.count), 1
    with contextlib.closing(Prefetcher(jobs(), prefetch, threads)) as batches:
        yield from batches


def first_examples(source: Any, count: int, seed: int) -> Any:
    """A batch of up to `count` examples from the start of any source, for a look at the data."""
    batches = validation_batches(
        source,
        batch_size=count,
        rows_for=range,
        seed=seed,
        max_batches=1,
        prefetch=0,
        label="the source",
    )
    with contextlib.closing(batches):
        return next(batches)[0]


def _streamed(
    source: Any,
    batch_size: int,
    seed: int,
    prefetch: int,
    gather: Callable[[Any], list[Any]],
    title: str,
) -> Batches:
    """The global batches of a source with a stream in it.

    No host knows where a shard ends until it reads it, so every host reads all of them.
    """
    examples, uniform = _each_named_example(source, seed, title), collate.Uniform()

    def read() -> tuple[Any, int, int]:
        if not (taken := list(itertools.islice(examples, batch_size))):
            return None, 0, 0
        names = [name for _, name in taken]
        completed = [with_optional_fields(source, example) for example, _ in taken]
        batch = collate.stack(completed, names.__getitem__)
        return uniform(batch, names[0]), len(taken), checksum(batch)

    with contextlib.closing(Prefetcher(itertools.repeat(read), prefetch, 1)) as batches:
        for number, (batch, size, crc) in enumerate(batches):
            if len(set(map(tuple, gather([size, crc])))) > 1:
                raise ConfigError(
                    f"The hosts disagree on batch {number} of the validation stream. Every host "
                    "reads all of it: sort any listing, and seed any shuffle without the rank."
                )
            if not size:
                return
            yield batch, size


def _each_named_example(source: Any, seed: int, title: str) -> Iterator[tuple[Any, str]]:
    """Every example of each part in turn, with its name for errors."""
    for name, part, share in parts_of(source):
        label = title + f" '{name}'" * bool(name)
        if share and isinstance(part, Stream):
            yield from each_example(part, seed, label)
        elif share:
            for index in range(len(part)):
                batch = collate.read(part, np.array([index]), label)
                yield jax.tree.map(lambda leaf: leaf[0], batch), f"{index} of {label}"
