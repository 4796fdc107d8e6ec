"""Language-model examples from text files: tokenized once, and cut to one length."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from loguru import logger

from raytrain.data.base import BatchSource, check_length
from raytrain.data.cache import Writer, cached_arrays
from raytrain.data.corpus.encoder import Encoded, Encoder, describe_counts, in_batches
from raytrain.data.corpus.folders import has_tables, record_files
from raytrain.data.corpus.reader import Piece
from raytrain.data.corpus.recipe import Recipe
from raytrain.data.corpus.record import ReadOptions
from raytrain.data.corpus.texts import TextReader
from raytrain.data.files import DataFile, Finder, Path, Paths
from raytrain.data.tokenizer import Tokenizer
from raytrain.data.windows import Windows
from raytrain.errors import ConfigError
from raytrain.storage.location import Location

Encode = Callable[[DataFile], Iterator[Encoded]]

_LARGE_CORPUS = 10 << 30


class TokenizedSource(BatchSource):
    """The base of sources whose files are tokenized once, into the cache.

    It has `tokenizer`, `vocab_size`, and `counts`: of the records, and of those cut or left out.
    """

    def __init__(
        self,
        paths: Paths,
        length: int,
        tokenizer: Path | None,
        options: ReadOptions,
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        self._owner = type(self).__name__
        self.length = check_length(length, self._owner)
        self._files = Finder(self._owner, storage_options).find(paths, self._choose)
        self.files = list(map(str, self._files))
        self.tokenizer = Tokenizer(tokenizer, storage_options)
        self._options, self.recipe = options, Recipe()

    def describe_counts(self) -> str | None:
        """A sentence on the records that were cut or left out, if any were."""
        return describe_counts(self.recipe.kind, self.counts, self.length)

    def _choose(self, files: list[Location]) -> list[Location]:
        """Which of the files below a folder to read."""
        return record_files(files)

    def _open(
        self, settings: list[Any], write: Callable[[Writer, Encode], dict[str, int]]
    ) -> dict[str, np.ndarray]:
        """The cached arrays. `write` makes them, and returns counts of its own."""
        tokenizer, text_files = self.tokenizer, self._options.format == "text"

        def build(writer: Writer) -> dict[str, Any]:
            if tokenizer.name:
                logger.info(f"Tokenizing {len(self.files)} files; this happens once on each host.")
            if sum(file.size for file in self._files) > _LARGE_CORPUS:
                logger.warning(
                    "`raytrain tokenize` would do a corpus this large once for all hosts."
                )
            reader = TextReader(self.recipe, self._options, tokenizer, text_files=text_files)
            encoder = Encoder(tokenizer, self.recipe.kind)

            def encode(file: DataFile) -> Iterator[Encoded]:
                for texts in in_batches(reader.read(Piece(file))):
                    yield from encoder.encode(texts)

            writer.append("tokens", np.empty(0, tokenizer.dtype))
            counts = write(writer, encode)
            return {"vocab_size": tokenizer.vocab_size, "counts": {**encoder.counts, **counts}}

        stored = list(tokenizer.definition.stored().values()) if tokenizer.definition else []
        key = [dataclasses.asdict(self.recipe), dataclasses.asdict(self._options), *settings]
        arrays, facts = cached_arrays(
            [*self._files, *stored], [bool(stored) or tokenizer.name, key], build
        )
        self.vocab_size: int = facts["vocab_size"]
        self.counts: dict[str, int] = facts["counts"]
        self._digest = arrays["digest"]
        return arrays

    def _write_documents(self, writer: Writer, encode: Encode) -> dict[str, int]:
        """Write the tokens of all files in one row, and where each file ends in it."""
        for file in self._files:
            for document in encode(file):
                writer.append("tokens", document.tokens)
            writer.append("ends", np.array([writer.lengths["tokens"]], np.int64))
        return {}

    def _fingerprint_arrays(self) -> list[np.ndarray]:
        return [self._digest]

    def _cut(self, arrays: dict[str, np.ndarray], split: str | None, fraction: float) -> None:
        """Cut the tokens that `_write_documents` wrote into the examples of one split."""
        tokens = arrays["tokens"]
        if len(tokens) < self.length:
            others = f" and {len(self.files) - 1} more" if len(self.files) > 1 else ""
            raise ConfigError(
                f"{self._owner}: the text in {self.files[0]}{others} is "
                + (f"only {len(tokens)} tokens long" if len(tokens) else "empty")
                + f", and one example takes length={self.length}. Add text or lower length."
            )
        self._windows = Windows(tokens, arrays["ends"], self.length, split, fraction, self._owner)
        self._split = self._windows.split


class TextSource(TokenizedSource):
    """Text files, joined and cut into examples `{"tokens": int32[length]}`.

    `paths` holds files, folders and glob patterns, on a disk or at fsspec URLs. Of a Parquet or
    Arrow file, the column "text" is read. `tokenizer` is None for bytes, or a Hugging Face name or
    folder. With `split` "train" or "validation", the source is one side of a fixed division that
    holds out `validation_fraction` of the examples.
    """

    def __init__(
        self,
        paths: Paths,
        length: int,
        tokenizer: Path | None = None,
        *,
        split: str | None = None,
        validation_fraction: float = 0.01,
        encoding: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(paths, length, tokenizer, ReadOptions("text", encoding), storage_options)
        self._cut(self._open([], self._write_documents), split, validation_fraction)

    def read_batch(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        return {"tokens": self._windows.read(indices)}

    def _choose(self, files: list[Location]) -> list[Location]:
        return record_files(files) if has_tables(files) else files
