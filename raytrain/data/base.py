"""What counts as a source, and the base of the built-in ones."""

import operator
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from raytrain.data.split import Split
from raytrain.data.stream import Stream
from raytrain.errors import ConfigError

# Grain gives a repeated data set the length sys.maxsize; a slice of one keeps a share of that.
_ENDLESS = 2**48

CHEAP_BYTES = 32 << 20
"""Data on this machine is read whole for its fingerprint, up to this size."""


class BatchSource:
    """A source that reads many examples in one call, which spares the loader a Python loop."""

    _split: Split
    """The examples that a built-in source offers. Other subclasses define `__len__`."""

    def __len__(self) -> int:
        return self._split.size

    def read_batch(self, indices: np.ndarray) -> Any:
        """The examples at these indices, stacked: an array, or a dict of arrays."""
        raise NotImplementedError

    def _fingerprint_arrays(self) -> list[np.ndarray]:
        """Arrays that stand for the data in its fingerprint: as much of it as is cheap to read."""
        return []

    def __getitem__(self, index: int) -> Any:
        index, size = operator.index(index), len(self)
        if not -size <= index < size:
            raise IndexError(f"index {index} is outside a source of {size} examples")
        batch = self.read_batch(np.array([index % size]))
        if isinstance(batch, dict):
            return {name: rows[0] for name, rows in batch.items()}
        return batch[0]


def reads_batches(source: Any) -> bool:
    """False for a subclass with its own `__getitem__`, which `read_batch` would bypass."""
    return isinstance(source, BatchSource) and type(source).__getitem__ is BatchSource.__getitem__


def is_grain(source: Any) -> bool:
    """Whether this is a Grain `MapDataset`, without importing Grain to find out."""
    dataset = getattr(sys.modules.get("grain"), "MapDataset", None)
    return dataset is not None and isinstance(source, dataset)


def is_endless(source: Any) -> bool:
    """Whether an indexed source repeats for ever, as a Grain data set does after `repeat()`."""
    return len(source) >= _ENDLESS


def check_source(source: Any, name: str) -> None:
    """Refuse what the loader cannot read. `name` is the field that holds the source."""
    if isinstance(source, Stream) or getattr(source, "_has_stream", False):
        return
    kind = type(source).__name__
    if isinstance(source, str | bytes | Mapping):
        raise ConfigError(
            f"{name} is a {kind}, not a sequence of examples. Use raytrain.TextSource for text "
            "files, ArraySource for a dict of arrays, or Mixture for a dict of sources."
        )
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
        what = "a stream" if isinstance(source, Iterable) else "not a sequence of examples"
        raise ConfigError(
            f"{name} ({kind}) is {what}: a source needs __len__ and __getitem__. For examples that "
            "can only be read in order, use rt.Stream(make, shards), where make(shard, shards) "
            "returns one shard of them."
        )
    if len(source) == 0:
        raise ConfigError(f"{name} ({kind}) is empty: give it at least one example.")


def check_length(length: Any, owner: str) -> int:
    """The tokens in an example, as an int. `owner` names the source in an error."""
    if isinstance(length, bool) or not isinstance(length, int | np.integer) or length < 2:
        raise ConfigError(
            f"{owner}: length is the number of tokens in an example and must be a whole number "
            f"of at least 2, not {length!r}."
        )
    return int(length)


def split_of(source: Any) -> Split | None:
    """How a built-in source divides its examples."""
    split = getattr(source, "_split", None)
    return split if isinstance(split, Split) else None


def spread(size: int, count: int) -> np.ndarray:
    """Up to `count` evenly spaced indices below `size`, with the first and the last."""
    count = min(count, size)
    return np.arange(count, dtype=np.int64) * (size - 1) // max(count - 1, 1)
