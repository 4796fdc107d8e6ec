"""Language-model examples from records: documents, prompts with completions, or conversations."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np
from loguru import logger

from raytrain.data.cache import Writer
from raytrain.data.corpus.encoder import ALL_PROMPT, CUT
from raytrain.data.corpus.recipe import DOCUMENTS, choose_recipe
from raytrain.data.corpus.record import MAX_RECORD_SIZE, ReadOptions
from raytrain.data.files import Path, Paths
from raytrain.data.split import Division, Split, check_split, file_key
from raytrain.data.text import Encode, TokenizedSource
from raytrain.errors import ConfigError

# Flags kept beside each token of a pair or a conversation.
_PREDICTED, _FIRST = 1, 2


class RecordSource(TokenizedSource):
    """Records in JSON Lines, JSON arrays, CSV, Parquet or Arrow, on a disk or at fsspec URLs.

    Documents (`text_field`) are joined and cut like `TextSource`. A pair (`prompt_field` and
    `completion_field`) or a conversation (`messages_field`) is one example, padded or cut to
    `length`, whose `loss_mask` marks the completion or the assistant's turns; `pack` puts as many
    as fit in an example and adds `segment_ids`. With no field named, the first record decides.
    """

    def __init__(
        self,
        paths: Paths,
        length: int,
        tokenizer: Path | None = None,
        *,
        text_field: str | None = None,
        prompt_field: str | None = None,
        completion_field: str | None = None,
        messages_field: str | None = None,
        chat_template: Path | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        pack: bool = False,
        split: str | None = None,
        validation_fraction: float = 0.01,
        format: str | None = None,
        encoding: str | None = None,
        max_record_size: int = MAX_RECORD_SIZE,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        options = ReadOptions(format, encoding, max_record_size)
        super().__init__(paths, length, tokenizer, options, storage_options)
        check_split(split, validation_fraction, self._owner)
        self.recipe = choose_recipe(
            self._files,
            options,
            text_field=text_field,
            prompt_field=prompt_field,
            completion_field=completion_field,
            messages_field=messages_field,
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs,
            pack=pack,
            text_files=format == "text",
        )
        self._pack = pack
        if self.recipe.kind == DOCUMENTS:
            self._cut(self._open([], self._write_documents), split, validation_fraction)
            return
        arrays = self._arrays = self._open([self.length, pack], self._write_examples)
        division = Division(arrays["counts"], arrays["keys"], validation_fraction)
        total = len(arrays["starts"]) - 1
        self._split = Split(total, split, validation_fraction, self._owner, division)
        if split != "validation" and (note := self.describe_counts()):
            logger.warning(f"{self._owner}: {note}")

    def read_batch(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        if self.recipe.kind == DOCUMENTS:
            return {"tokens": self._windows.read(indices)}
        places, filled = self._places(indices)
        flags = self._arrays["flags"][places] * filled
        batch = {
            "tokens": (self._arrays["tokens"][places] * filled).astype(np.int32),
            "loss_mask": (flags & _PREDICTED).astype(np.float32),
        }
        if self._pack:
            batch["segment_ids"] = np.cumsum(flags >= _FIRST, axis=1, dtype=np.int32) * filled
        return batch

    def unpadded_lengths(self, indices: np.ndarray) -> np.ndarray:
        """The number of tokens in each of these examples that are not padding."""
        if self.recipe.kind == DOCUMENTS:
            return np.full(len(indices), self.length)
        return self._places(indices)[1].sum(axis=1)

    def _places(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each token of these examples is kept, and which of them are not padding."""
        indices = self._split.select(indices)
        starts = self._arrays["starts_by_file" if self._split.is_by_file else "starts"]
        places = starts[indices, None] + np.arange(self.length)
        filled = places < starts[indices + 1, None]
        return places * filled, filled

    def _write_examples(self, writer: Writer, encode: Encode) -> dict[str, int]:
        """Write the records, with two lists of starts: in a split, no pack may span two files."""
        counts: collections.Counter[str] = collections.Counter()
        written, rooms = 0, {"starts": 0, "starts_by_file": 0}
        for file in self._files:
            rooms["starts_by_file"], before, key = 0, writer.lengths["starts_by_file"], None
            for _, whole, predicted in encode(file):
                assert predicted is not None
                tokens, flags = whole[: self.length], predicted[: self.length].astype(np.uint8)
                if not flags.any():
                    counts[ALL_PROMPT] += 1
                    continue
                counts[CUT] += len(whole) > self.length
                key = file_key(tokens) if key is None else key
                for name, room in rooms.items():
                    if not self._pack or len(tokens) > room:
                        writer.append(name, np.array([written], np.int64))
                        room = self.length
                    rooms[name] = room - len(tokens)
                flags[0] = _FIRST
                writer.append("tokens", tokens)
                writer.append("flags", flags)
                written += len(tokens)
            writer.append("counts", np.array([writer.lengths["starts_by_file"] - before], np.int64))
            writer.append("keys", np.array([key or 0], np.int64))
        for name in rooms:
            writer.append(name, np.array([written], np.int64))
        if not written and counts[ALL_PROMPT]:
            raise ConfigError(
                f"{self._owner}: no prompt leaves room for its completion within "
                f"length={self.length} tokens. Raise length."
            )
        if not written:
            raise ConfigError(
                f"{self._owner}: {self.files[0]} is empty, or no record has a completion or a turn "
                "of the role 'assistant'. Add some."
            )
        return counts


class JsonLinesSource(RecordSource):
    """`RecordSource`, under its first name."""
