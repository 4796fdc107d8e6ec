"""From texts to tokens, with their special tokens and their loss mask."""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from raytrain.data.corpus.recipe import CHAT, DOCUMENTS, PAIRS
from raytrain.data.corpus.texts import LACKING_CALLS, ODD_ROLES, Text
from raytrain.data.tokenizer import Tokenizer

_BATCH_TEXTS, _BATCH_CHARACTERS = 1024, 1 << 20
_CONTEXT = "a"

EMPTY, CUT, ALL_PROMPT = "left_out_empty", "cut", "left_out_long"
"""Keys of `counts`: records that are empty, cut to length, or left with nothing to predict."""
RETOKENIZED = "retokenized"
"""Counts the texts whose tokens are not those that release 0.1.0 gave them."""


class Encoded(NamedTuple):
    """A text with its tokens."""

    text: Text
    tokens: np.ndarray
    predicted: np.ndarray | None
    """The loss mask of a pair or a conversation. None for a document."""


def in_batches(texts: Iterable[Text]) -> Iterator[list[Text]]:
    """The texts in lists that are large enough to tokenize in parallel."""
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        size += len(text.text)
        if len(batch) == _BATCH_TEXTS or size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class Encoder:
    """Tokenizes texts of one kind. `counts` has the number of them, and of the odd cases."""

    def __init__(self, tokenizer: Tokenizer, kind: str) -> None:
        self._tokenizer, self._kind = tokenizer, kind
        self._end_text = tokenizer.decode(tokenizer.ending, special=True).strip()
        self._opening = tokenizer.opening.tolist()
        self.counts: collections.Counter[str] = collections.Counter()

    def encode(self, texts: Sequence[Text]) -> Iterator[Encoded]:
        """Tokenize the texts. One with nothing to predict is counted and left out."""
        given = [t.text if t.is_first else self._context + t.text for t in texts]
        for text, tokens in zip(texts, self._tokenizer.encode_batch(given), strict=True):
            self.counts["records"] += text.is_first
            if self._kind == DOCUMENTS:
                encoded = self._document(text, tokens)
            else:
                encoded = (self._pair if self._kind == PAIRS else self._chat)(text, tokens)
            if encoded:
                yield encoded
            else:
                self.counts[EMPTY] += 1

    def _document(self, text: Text, tokens: np.ndarray) -> Encoded | None:
        if text.is_first and text.is_last and not len(tokens):
            return None
        if not text.is_first and self._context:
            context = self._tokenizer.encode(self._context)
            is_apart = _common_length(context, tokens) == len(context)
            tokens = tokens[len(context) :] if is_apart else self._tokenizer.encode(text.text)
            self.counts[RETOKENIZED] += is_apart
        return Encoded(text, self._enclosed(text, tokens, text.text)[0], None)

    def _pair(self, text: Text, bare: np.ndarray) -> Encoded | None:
        prompt, completion = text.text[: text.predicted[0][0]], text.text[text.predicted[0][0] :]
        apart = self._tokenizer.encode_batch([prompt, completion])
        given, _ = self._boundary(apart[0], bare)
        self.counts[RETOKENIZED] += not np.array_equal(np.concatenate(apart), bare)
        tokens, before = self._enclosed(text, bare, completion)
        predicted = np.arange(len(tokens)) >= max(before + given, 1)
        return Encoded(text, tokens, predicted) if predicted.any() else None

    def _chat(self, text: Text, tokens: np.ndarray) -> Encoded | None:
        """Mask a rendered conversation. It gets no special tokens: its template wrote them."""
        assert self._kind == CHAT
        predicted = np.zeros(len(tokens), bool)
        places = sorted({place for span in text.predicted for place in span})
        found = dict(zip(places, self._boundaries(text.text, tokens, places), strict=True))
        for start, end in text.predicted:
            predicted[found[start][0] : found[end][1]] = True
        predicted[:1] = False
        self.counts.update(text.oddities)
        tokens = tokens.astype(self._tokenizer.dtype)
        return Encoded(text, tokens, predicted) if predicted.any() else None

    def _enclosed(self, text: Text, tokens: np.ndarray, last: str) -> tuple[np.ndarray, int]:
        """The tokens with any start and end tokens that they lack, and how many were put first."""
        parts, opening = [tokens], self._opening
        if text.is_first and opening:
            if tokens[: len(opening)].tolist() == opening:
                self.counts[RETOKENIZED] += 1
            else:
                parts.insert(0, self._tokenizer.opening)
        before = len(opening) * (len(parts) - 1)
        if text.is_last:
            if self._end_text and last[-256:].rstrip().endswith(self._end_text):
                self.counts[RETOKENIZED] += 1
            else:
                parts.append(self._tokenizer.closing(last))
        return np.concatenate(parts, dtype=self._tokenizer.dtype, casting="unsafe"), before

    def _boundaries(
        self, text: str, tokens: np.ndarray, places: Sequence[int]
    ) -> list[tuple[int, int]]:
        """For each place in the text, the number of tokens wholly before it, and begun before it.

        They differ where a token spans the place. Version 1 of `tokenizers` gives no offsets.
        """
        edges = [0, *places, len(text)]
        pieces = self._tokenizer.encode_batch([text[a:b] for a, b in itertools.pairwise(edges)])
        if np.array_equal(np.concatenate(pieces), tokens):
            return [(n, n) for n in itertools.accumulate(map(len, pieces[:-1]))]
        return [self._boundary(self._tokenizer.encode(text[:place]), tokens) for place in places]

    def _boundary(self, prefix: np.ndarray, tokens: np.ndarray) -> tuple[int, int]:
        """`_boundaries` for one place, from the tokens of the text before it."""
        if (shared := _common_length(prefix, tokens)) == len(prefix):
            return shared, shared
        start = max(shared - 4, 0)  # Far enough back to be outside the character that was cut.

        def spelled(ids: np.ndarray) -> int:
            return len(self._tokenizer.decode(ids[start:], special=True))

        wanted = spelled(prefix)
        for count in range(shared + 1, len(tokens) + 1):
            if (length := spelled(tokens[:count])) >= wanted:
                return count - (length > wanted), count
        return len(tokens), len(tokens)

    @functools.cached_property
    def _context(self) -> str:
        """What to put before a later chunk, if the tokenizer would begin it with a space."""
        whole, *apart = self._tokenizer.encode_batch([f"{_CONTEXT}\nb", _CONTEXT, "\nb"])
        return "" if np.array_equal(whole, np.concatenate(apart)) else _CONTEXT


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    size = min(len(first), len(second))
    different = np.flatnonzero(first[:size] != second[:size])
    return int(different[0]) if len(different) else size


def describe_counts(kind: str, counts: dict[str, int], length: int | None = None) -> str | None:
    """A sentence on the records that are not trained on as they stand, if there are any."""
    empty = "are empty" if kind == DOCUMENTS else "have nothing to predict"
    notes = {
        CUT: f"were cut to length={length}",
        ALL_PROMPT: "were left out because nothing remained to predict after the cut",
        EMPTY: f"were left out because they {empty}",
        LACKING_CALLS: "have tool calls that the chat template does not write",
        ODD_ROLES: "have a message of an unknown role, which is not predicted",
    }
    found = [f"{counts[name]:,} {note}" for name, note in notes.items() if counts.get(name)]
    return f"Of {counts['records']:,} {kind}, {'; '.join(found)}." if found else None
