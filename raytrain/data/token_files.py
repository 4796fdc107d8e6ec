"""Language-model examples from token shards, read by byte range wherever they are."""

import collections
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from raytrain.data.base import CHEAP_BYTES, BatchSource, check_length, spread
from raytrain.data.corpus.encoder import describe_counts
from raytrain.data.corpus.recipe import Recipe
from raytrain.data.files import DataFile, Finder, Path, Paths
from raytrain.data.split import ShardDivision, Split, check_split, file_key
from raytrain.data.token_shards.finding import find_shards
from raytrain.data.token_shards.folder import TokenFolder
from raytrain.data.token_shards.foreign import FEW_SHARDS, open_shards
from raytrain.data.token_shards.shard import Marks, Shard
from raytrain.data.tokenizer import Tokenizer
from raytrain.errors import ConfigError

_KEY_TOKENS = 256
"""A shard is known by this many of its first tokens."""
_FINGERPRINTED_SHARDS = 16


class TokenSource(BatchSource):
    """Token ids, cut into examples `{"tokens": int32[length]}`.

    `paths` holds folders that `raytrain tokenize` wrote, or the shards of other tools as files,
    folders and glob patterns, on a disk or at fsspec URLs. `dtype` is for shards of bare integers,
    and `tokenizer` for those that do not name theirs. `segments` adds `segment_ids`, which keep
    attention and the loss inside each document. Only the examples that are asked for are read.
    """

    def __init__(
        self,
        paths: Paths,
        length: int,
        *,
        dtype: Any = None,
        segments: bool = False,
        tokenizer: Path | None = None,
        storage_options: Mapping[str, Any] | None = None,
        split: str | None = None,
        validation_fraction: float | None = None,
    ) -> None:
        self.length, self._segments = check_length(length, "TokenSource"), segments
        try:
            dtype = None if dtype is None else np.dtype(dtype)
        except TypeError:
            raise ConfigError(f"TokenSource: dtype {dtype!r} is unknown. Try 'uint16'.") from None
        fraction = 0.01 if validation_fraction is None else validation_fraction
        check_split(split, fraction, "TokenSource")
        self.tokenizer = None if tokenizer is None else Tokenizer(tokenizer, storage_options)
        """None if the shards do not say."""
        finder = Finder("TokenSource", storage_options)
        files, locations = find_shards(paths, finder)
        self._folders = [TokenFolder(location, finder) for location in locations]
        self.recipe = Recipe(self._folders[0].kind) if self._folders else Recipe()
        # Each run of shards is cut into examples as one row of tokens.
        if not self._folders:
            runs = self._open_foreign(files, finder, dtype)
        elif self._check_folders(dtype, validation_fraction):
            runs, split = [folder.shards(split or "train") for folder in self._folders], None
        else:
            runs = [folder.shards("train") for folder in self._folders]
        self._shards = [shard for run in runs for shard in run]
        self._has_mask = any(shard.has_mask for shard in self._shards)
        # Requests to a bucket overlap; on a disk, threads would only add cost.
        remote = not all(shard.file.location.is_local for shard in self._shards)
        self._map: Any = ThreadPoolExecutor(16, "raytrain-shards").map if remote else map
        sizes = np.array([sum(shard.count for shard in run) for run in runs], np.int64)
        self._shard_starts = np.cumsum([0, *(shard.count for shard in self._shards)])
        self._run_starts = np.cumsum(sizes) - sizes
        self._first_examples = np.cumsum([0, *sizes // self.length])
        if not (total := int(self._first_examples[-1])):
            what = f"this split of {locations[0]}" if locations else "the longest shard"
            raise ConfigError(
                f"TokenSource: {what} has {sizes.max()} tokens, and one example takes "
                f"length={self.length}. Add tokens or lower length."
            )
        division = ShardDivision(sizes // self.length, self._keys, fraction) if split else None
        self._split = Split(total, split, fraction, "TokenSource", division)

    @property
    def vocab_size(self) -> int:
        if self._folders:
            return max(folder.vocab_size for folder in self._folders)
        if self.tokenizer is None:
            raise AttributeError("These shards do not name their tokenizer. Pass tokenizer=.")
        return self.tokenizer.vocab_size

    def describe_counts(self) -> str | None:
        """A sentence on the records that `raytrain tokenize` left out, if it left any."""
        counts = sum((collections.Counter(f.counts) for f in self._folders), collections.Counter())
        return describe_counts(self._folders[0].kind, counts) if self._folders else None

    def read_batch(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        indices = self._split.select(indices)
        runs = np.searchsorted(self._first_examples, indices, "right") - 1
        starts = self._run_starts[runs] + (indices - self._first_examples[runs]) * self.length
        ranges = [each for start in starts.tolist() for each in self._ranges(start, self.length)]
        # Both are under way before either is waited for.
        read = self._map(_read, ranges)
        marked = self._map(self._marks, ranges) if self._segments or self._has_mask else ()

        def stacked(pieces: Any, dtype: type) -> np.ndarray:
            joined: Any = np.concatenate(
                [np.empty(0, dtype), *pieces], dtype=dtype, casting="unsafe"
            )
            return joined.reshape(len(indices), self.length)

        batch, marks = {"tokens": stacked(pieces := list(read), np.int32)}, list(marked)
        if self._has_mask:
            masks = zip(pieces, (each.is_predicted for each in marks), strict=True)
            filled = (np.ones(len(tokens)) if mask is None else mask for tokens, mask in masks)
            batch["loss_mask"] = stacked(filled, np.float32)
        if self._segments:
            firsts = stacked(map(self._document_starts, pieces, marks), np.int32)
            firsts[:, 0] = 1
            batch["segment_ids"] = np.cumsum(firsts, axis=1, dtype=np.int32)
        return batch

    def _ranges(self, start: int, count: int) -> list[tuple[Shard, int, int]]:
        """The shards that hold these tokens of the whole, each with its own range."""
        number, ranges = int(np.searchsorted(self._shard_starts, start, "right")) - 1, []
        first = start - int(self._shard_starts[number])
        while count:
            end = min(first + count, self._shards[number].count)
            ranges.append((self._shards[number], first, end))
            number, first, count = number + 1, 0, count - (end - first)
        return ranges

    def _marks(self, where: tuple[Shard, int, int]) -> Marks:
        return where[0].marks(*where[1:], boundaries=self._segments)

    def _document_starts(self, tokens: np.ndarray, marks: Marks) -> np.ndarray:
        """Which tokens start a document: by the shard's index, or else after each end token."""
        if marks.starts_document is not None:
            return marks.starts_document
        assert self.tokenizer
        return np.roll(tokens == self.tokenizer.ending[-1], 1)

    def _keys(self, runs: list[int]) -> list[int]:
        """The `file_key` of each of these runs of shards."""

        def key(run: int) -> int:
            ranges = self._ranges(int(self._run_starts[run]), min(self.length, _KEY_TOKENS))
            return file_key(np.concatenate(list(map(_read, ranges))))

        return list(self._map(key, runs))

    def _fingerprint_arrays(self) -> list[np.ndarray]:
        if self._folders:
            return [np.frombuffer(folder.digest, np.uint8) for folder in self._folders]
        shards = self._shards
        size = sum(shard.count * shard.dtype.itemsize for shard in shards)
        if size <= CHEAP_BYTES and len(shards) <= FEW_SHARDS:
            ranges = [(shard, 0, shard.count) for shard in shards]
        else:
            count = len(shards) if len(shards) <= FEW_SHARDS else _FINGERPRINTED_SHARDS
            sample = (shards[n] for n in spread(len(shards), count))
            ranges = [(shard, 0, min(shard.count, _KEY_TOKENS)) for shard in sample]
        return [self._shard_starts, *self._map(_read, ranges)]

    def _open_foreign(
        self, files: list[DataFile], finder: Finder, dtype: np.dtype | None
    ) -> list[list[Shard]]:
        """Open other tools' shards, each as a run of its own. They may name their tokenizer."""
        shards = open_shards(files, finder, dtype)
        if self.tokenizer is None and (name := shards[0].tokenizer_name()):
            try:
                self.tokenizer = Tokenizer(name)
            except ConfigError:  # A path on the machine that made the shards.
                self.tokenizer = None
        unmarked = next((shard for shard in shards if not shard.has_boundaries), None)
        if self._segments and unmarked and not (self.tokenizer and len(self.tokenizer.ending)):
            raise ConfigError(
                f"TokenSource: segments=True needs the documents' boundaries, and {unmarked.file} "
                "has no index of them. Pass the tokenizer, whose end token then marks them."
            )
        return [[shard] for shard in shards]

    def _check_folders(self, dtype: np.dtype | None, fraction: float | None) -> bool:
        """Refuse what contradicts the manifests. Returns whether they hold out documents."""
        first, given = self._folders[0], self.tokenizer
        self.tokenizer = first.tokenizer
        for folder in self._folders:
            problem, tokenizer = None, given or first.tokenizer
            is_same = not given and folder.tokenizer_digest == first.tokenizer_digest
            if dtype and dtype.itemsize != folder.dtype.itemsize:
                problem = f"holds {folder.dtype.name}, and dtype is {dtype}. Leave dtype out"
            elif not (is_same or folder.tokenizer.agrees_with(tokenizer)):
                problem = f"was tokenized with {folder.tokenizer}, which differs from {tokenizer}"
            elif bool(folder.held_out) != bool(first.held_out):
                problem = f"and {first.location} must both hold out documents, or neither"
            elif folder.held_out and fraction not in (None, folder.held_out):
                problem = f"holds out {folder.held_out} already. Leave validation_fraction out"
            if problem:
                raise ConfigError(f"TokenSource: {folder.location} {problem}.")
        return bool(first.held_out)


def _read(where: tuple[Shard, int, int]) -> np.ndarray:
    return where[0].read(*where[1:])
