"""Divides a corpus into parts. They depend on the files alone, and never on the workers."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from raytrain.data.corpus.reader import Piece, divide
from raytrain.data.corpus.recipe import DOCUMENTS, Recipe
from raytrain.data.corpus.record import ReadOptions
from raytrain.data.files import DataFile
from raytrain.data.token_shards.folder import FORMAT
from raytrain.data.tokenizer import Tokenizer
from raytrain.storage.location import Location, in_parallel

SHARD_TOKENS = 1 << 24
"""A part starts new shards once it holds this many tokens. That bounds a worker's memory."""
_SMALLEST_PART, _LARGEST_PART, _WANTED_PARTS = 256 << 10, 128 << 20, 32
_FILE_COST = 16 << 10
"""Opening a file takes about as long as tokenizing this many bytes, and longer in a bucket."""


@dataclasses.dataclass(frozen=True)
class Job:
    """The settings of one `raytrain tokenize`, which every worker gets."""

    folder: Location
    tokenizer: Tokenizer
    recipe: Recipe
    options: ReadOptions
    validation_fraction: float
    shard_tokens: int = SHARD_TOKENS

    @property
    def has_mask(self) -> bool:
        return self.recipe.kind != DOCUMENTS

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """All that decides the tokens, as JSON. The tokenizer counts by its content."""
        files = self.tokenizer.files()
        settings = {
            "format": FORMAT,
            "tokenizer": digest({n: hashlib.sha256(c).hexdigest() for n, c in files.items()}),
            **dataclasses.asdict(self.recipe),
            "input_format": self.options.format,
            "encoding": self.options.encoding,
            "validation_fraction": self.validation_fraction,
            "shard_tokens": self.shard_tokens,
        }
        return json.loads(json.dumps(settings))


class Part(NamedTuple):
    """The work of one task: some small files, or a piece of a large one."""

    number: int
    pieces: list[Piece]
    size: int
    """In bytes as stored."""

    def key(self, job: Job) -> str:
        """Changes with anything that the part's shards depend on."""
        return digest([job.settings, [(*describe_file(file), span) for file, span in self.pieces]])


def describe_file(file: DataFile) -> list[Any]:
    return [str(file), file.size, file.version]


def digest(value: Mapping[str, Any] | Sequence[Any]) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def make_parts(files: Sequence[DataFile], options: ReadOptions) -> list[Part]:
    """Group small files and divide large ones, into parts of about equal size."""
    # A power of two, so that mending a file rarely changes it.
    share = 1 << (sum(file.size + _FILE_COST for file in files) // _WANTED_PARTS).bit_length()
    wanted = min(max(share, _SMALLEST_PART), _LARGEST_PART)
    parts: list[Part] = []
    room = 0
    for pieces in in_parallel(lambda file: divide(file, options, wanted), files):
        for piece, size in pieces:
            if size + _FILE_COST > room:
                parts.append(Part(len(parts), [], 0))
                room = wanted
            parts[-1].pieces.append(piece)
            parts[-1] = parts[-1]._replace(size=parts[-1].size + size)
            room -= size + _FILE_COST
    return parts
