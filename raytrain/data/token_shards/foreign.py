"""Opens the token shards of other tools, such as Megatron-LM, datatrove and llm.c."""

import collections
import functools
import os
from collections.abc import Sequence

import numpy as np
from loguru import logger

from raytrain.data.base import spread
from raytrain.data.cache import Writer, cached_arrays
from raytrain.data.files import DataFile, Finder
from raytrain.data.token_shards import layouts
from raytrain.data.token_shards.layouts import Layout
from raytrain.data.token_shards.shard import Marks, Shard
from raytrain.errors import ConfigError
from raytrain.storage.location import in_parallel

FEW_SHARDS = 64
"""Up to this many shards in a bucket are all opened at the start."""
_SAMPLED = 8


class ForeignShard(Shard):
    """A shard that another tool wrote.

    Its layout may be assumed from other shards. Its own header is then read with its first tokens,
    and must agree.
    """

    def __init__(self, file: DataFile, finder: Finder, given: np.dtype | None) -> None:
        self.file, self._finder, self._given = file, finder, given

    @functools.cached_property
    def layout(self) -> Layout:
        return layouts.inspect(self.file, self._finder, self._given)

    def assume(self, layout: Layout) -> None:
        """Count the tokens by `layout`, or by the shard's own if the file's size does not fit."""
        self.assumed, self.dtype, self.offset = layout, layout.dtype, layout.offset
        self.has_boundaries, self.has_mask = layout.boundaries is not None, layout.mask is not None
        self.count, rest = divmod(self.file.size - self.offset, self.dtype.itemsize)
        if rest or self.count < 0:
            self.assume(self.layout)

    def read(self, start: int, end: int) -> np.ndarray:
        if (own := self.layout).form != (assumed := self.assumed).form:
            raise ConfigError(
                f"TokenSource: {self.file} ({own.tool}, {own.dtype}) is not laid out like the "
                f"shards that were opened ({assumed.tool}, {assumed.dtype}). Give each kind of "
                "shard a source of its own, in a Mixture."
            )
        return super().read(start, end)

    def marks(self, start: int, end: int, *, boundaries: bool) -> Marks:
        firsts, mask = None, self.layout.mask
        if boundaries and self.has_boundaries:
            starts, firsts = _document_starts(self.layout), np.zeros(end - start, bool)
            firsts[starts[slice(*np.searchsorted(starts, [start, end]))] - start] = True
        return Marks(firsts, np.frombuffer(mask.read(start, end), np.uint8) > 0 if mask else None)

    def tokenizer_name(self) -> str | None:
        """The tokenizer that the shard's metadata names. Only datatrove writes one."""
        if self.assumed.tool != layouts.DATATROVE:
            return None
        notes = self._finder.file(layouts.side_files(self.file.location)["metadata"])
        name = notes.read(0, notes.size).decode().splitlines()[0].split("|")[0] if notes else None
        return None if name == "Unknown Tokenizer" else name


@functools.lru_cache(128)  # Each holds a file open.
def _document_starts(layout: Layout) -> np.ndarray:
    def build(writer: Writer) -> dict[str, None]:
        writer.append("starts", layouts.document_starts(layout))
        return {}

    assert layout.boundaries
    return cached_arrays([layout.boundaries], "document starts", build)[0]["starts"]


def open_shards(
    files: Sequence[DataFile], finder: Finder, dtype: np.dtype | None
) -> list[ForeignShard]:
    """A shard for each file. Of many in a bucket, only a sample is inspected now."""
    shards = [ForeignShard(file, finder, dtype) for file in files]
    remote = [shard for shard in shards if not shard.file.location.is_local]
    alike = _sampled_layouts(remote) if len(remote) > FEW_SHARDS else {}
    in_parallel(lambda shard: shard.layout, [shard for shard in remote if shard not in alike])
    for shard in shards:
        shard.assume(alike.get(shard) or shard.layout)
    unlike = [shard for shard in shards if dtype and shard.dtype.itemsize != dtype.itemsize]
    if unlike and len(unlike) == len(shards):
        logger.warning(
            f"TokenSource: dtype is {dtype}, but {unlike[0].file} says that it holds "
            f"{unlike[0].dtype}, and is read as that. Leave dtype out."
        )
    return shards


def _sampled_layouts(shards: Sequence[ForeignShard]) -> dict[ForeignShard, Layout]:
    """The layout to assume for each group of shards with one suffix, where a sample agrees."""
    by_suffix = collections.defaultdict(list)
    alike: dict[ForeignShard, Layout] = {}
    for shard in shards:
        suffix = os.path.splitext(shard.file.location.name)[1]
        by_suffix[suffix * suffix[1:].isalpha()].append(shard)
    for group in by_suffix.values():
        # Also by size: a header's length may depend on it, and truncated files are small.
        by_size = sorted(group, key=lambda shard: shard.file.size)
        sample = [each[n] for each in (group, by_size) for n in spread(len(group), _SAMPLED)]
        found = in_parallel(lambda shard: shard.layout, dict.fromkeys(sample))
        if len({layout.form for layout in found}) == 1:
            alike |= dict.fromkeys(group, found[0])
    return alike
