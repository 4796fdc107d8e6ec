"""A cheap summary of what a source holds. It ignores where the files lie, and their time stamps."""

import hashlib
from typing import Any, TypedDict

import jax
import numpy as np

from raytrain.data.base import BatchSource, is_endless, spread
from raytrain.data.loading import collate
from raytrain.data.loading.grain_slices import shuffled_length, wrapped_sources
from raytrain.data.stream import Stream
from raytrain.errors import StorageError

SAMPLED_EXAMPLES = 16
"""How many examples are read where a read may be slow."""
_SAMPLED_IN_MEMORY, _SAMPLED_BYTES = 4096, 16 << 20
_ENDLESS_SAMPLED_FROM = 1024
_REREADS = 8
_IN_MEMORY = (list, tuple, np.ndarray)


class Fingerprint(TypedDict):
    size: int | None
    """None if the source is endless, or a stream."""
    digest: str | None
    """None if an example could not be read. Training reports that, should it get there."""
    shuffled: int | None
    """The length of the shuffled Grain data set that the source is a slice of."""


def fingerprint(source: Any) -> Fingerprint:
    """The fingerprint of a source that is no mixture. A stream has an empty one."""
    if isinstance(source, Stream):
        return {"size": None, "digest": None, "shuffled": None}
    size = None if is_endless(source) else len(source)
    return {"size": size, "digest": _digest(source), "shuffled": shuffled_length(source)}


def is_repeatable(source: Any) -> bool:
    """Whether reading again gives the same examples. An unseeded augmentation does not."""
    first = _digest(source)
    return all(_digest(source) == first for _ in range(_REREADS))


def _digest(source: Any) -> str | None:
    """A hash of evenly spaced examples and of whatever else is cheap to read. None on an error."""
    size = _ENDLESS_SAMPLED_FROM if is_endless(source) else len(source)
    try:
        sample = collate.read(source, spread(size, SAMPLED_EXAMPLES), "the source")
        if type(source) in _IN_MEMORY:
            each = sum(leaf[:1].nbytes for leaf in jax.tree.leaves(sample))
            count = min(_SAMPLED_IN_MEMORY, _SAMPLED_BYTES // max(each, 1))
            if count > SAMPLED_EXAMPLES:
                sample = collate.read(source, spread(size, count), "the source")
        content = source._fingerprint_arrays() if isinstance(source, BatchSource) else ()
        cheap = [s for s in wrapped_sources(source) if isinstance(s, (BatchSource, *_IN_MEMORY))]
        wrapped = np.array([_digest(each) or "" for each in cheap], np.bytes_)
        digest = hashlib.sha256()
        for array in (*jax.tree.leaves(sample), *content, wrapped):
            digest.update(f"{array.dtype.name}{array.shape}".encode())
            digest.update(array.tobytes())
        return digest.hexdigest()[:16]
    except StorageError:
        raise
    except Exception:
        return None
