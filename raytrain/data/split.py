"""Divides a source's examples into a training side and a validation side.

An example's side depends only on its place in its file and on what the file holds up to there.
So neither appending to a file nor adding a file moves an example. Release 0.1.0 spaced the held-out
examples over the whole source, and a run that it began keeps that *original split*.
"""

import contextlib
import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction

import numpy as np
from loguru import logger
from numpy.typing import ArrayLike

from raytrain.errors import ConfigError

SIDES = ("train", "validation")
_DRAWS, _DRAW_TOKENS = 16, 64

Totals = Mapping[tuple[int, float], int]
"""The number of examples that a source had when its run began, by today's number and fraction."""

# Not a context variable: sources are read on other threads, and may be older than the run.
_original: Totals | None = None


@contextlib.contextmanager
def original_split(totals: Totals) -> Iterator[None]:
    """Make every source of this process divide its examples as release 0.1.0 did."""
    global _original
    outer, _original = _original, totals
    try:
        yield
    finally:
        _original = outer


def file_key(first_tokens: np.ndarray) -> int:
    """A number that decides where a file's held-out examples begin."""
    digest = hashlib.sha256(first_tokens.astype("<i8").tobytes()).digest()
    return int.from_bytes(digest[:7], "little")


def key_past_header(tokens: np.ndarray, length: int, fraction: float) -> int:
    """A `file_key` that also differs between files that begin alike, such as with a licence.

    Each of the first examples in turn draws whether it is the first held-out one, from the end of
    the example before it. So no draw depends on text that may be appended later.
    """
    a, b = _ratio(fraction)
    place = b - 1 - file_key(tokens[:length]) % b  # The first held-out example is place // a.
    for n in range(1, min(len(tokens) // length, _DRAWS) + 1):
        if place < n * a:
            break
        ending = tokens[n * length - min(length, _DRAW_TOKENS) : n * length]
        place = n * a + file_key(np.append(ending.astype(np.int64), n)) % (b - n * a)
    return b - 1 - place


@functools.cache
def _ratio(fraction: float) -> tuple[int, int]:
    """The fraction as a numerator and a denominator, called a and b in this module."""
    ratio = Fraction(fraction).limit_denominator(max(10**6, math.ceil(1 / fraction)))
    return ratio.numerator, ratio.denominator


def check_split(split: str | None, fraction: float, owner: str) -> None:
    if split not in (None, *SIDES):
        raise ConfigError(f"{owner}: split must be 'train', 'validation' or None, not {split!r}.")
    if not isinstance(fraction, int | float) or not 0 < fraction <= 0.5:
        raise ConfigError(
            f"{owner}: validation_fraction must be above 0 and at most 0.5, not {fraction!r}."
        )


class Division:
    """Holds out evenly spaced examples of each file. Examples are numbered through all files.

    With a fraction of a/b, a file holds out (n * a + offset) // b of its first n examples. The
    offsets differ, so that small files hold out their share too.
    """

    def __init__(self, counts: ArrayLike, keys: ArrayLike, fraction: float) -> None:
        self._a, self._b = _ratio(fraction)
        self._counts = np.asarray(counts, np.int64)
        self._offsets = np.asarray(keys, np.int64) % self._b
        self._starts = _running_total(self._counts)
        held = self._held(self._counts)
        counts_by_side = {"train": self._counts - held, "validation": held}
        self._before = {side: _running_total(each) for side, each in counts_by_side.items()}
        self.extra = dict.fromkeys(SIDES, 0)
        """Examples made of the files' leftovers, by side. Numbered last, training first."""

    def holds_out_next(self) -> np.ndarray:
        """For each file, whether one more example would be held out."""
        return self._held(self._counts + 1) > self._held(self._counts)

    def is_lopsided(self) -> bool:
        """Whether the held-out sample is biased: many short files hold out the same place."""
        short = (self._counts > 0) & (self._counts * self._a < 2 * self._b)
        if not short.any():
            return False
        offsets, files = np.unique(self._offsets[short], return_counts=True)
        alike, expected = short & (self._offsets == offsets[files.argmax()]), short.sum() / self._b
        is_chance = alike.sum() < expected + 5 * math.sqrt(expected) + 10
        return bool(not is_chance and self._counts[alike].sum() > self._counts.sum() / 4)

    def size(self, side: str) -> int:
        return int(self._before[side][-1]) + self.extra[side]

    def select(self, side: str, indices: np.ndarray) -> np.ndarray:
        """The numbers of these examples of one side."""
        a, b, before = self._a, self._b, self._before[side]
        files = np.searchsorted(before[:-1], indices, "right") - 1
        nth, offsets = indices - before[files], self._offsets[files]
        if side == "train":
            within, first_extra = nth + (nth * a + offsets) // (b - a), self._starts[-1]
        else:
            within = ((nth + 1) * b - offsets - 1) // a
            first_extra = self._starts[-1] + self.extra["train"]
        beyond = indices - before[-1]
        return np.where(beyond < 0, self._starts[files] + within, first_extra + beyond)

    def _held(self, counts: np.ndarray) -> np.ndarray:
        """How many of its first `counts` examples each file holds out."""
        return (counts * self._a + self._offsets) // self._b


class ShardDivision(Division):
    """A `Division` that does not read every file's key at the start, since that takes a request.

    A key places only the held-out examples among a file's first b, and there are always a of those.
    So the key of a file that has b examples is read when one of them is.
    """

    def __init__(
        self, counts: np.ndarray, read_keys: Callable[[list[int]], list[int]], fraction: float
    ) -> None:
        firsts = np.minimum(counts, period := _ratio(fraction)[1])
        short = np.flatnonzero((counts > 0) & (counts < period))
        keys = np.arange(len(counts))
        keys[short] = read_keys(short.tolist())
        self._whole_files = Division(counts, keys, fraction)
        self._read_keys, self._unread = read_keys, set(np.flatnonzero(counts >= period).tolist())
        # Each file counts as two: its first examples, and the rest.
        halves = np.stack([firsts, counts - firsts], 1), np.stack([keys, 0 * keys], 1)
        super().__init__(halves[0].ravel(), halves[1].ravel(), fraction)

    def is_lopsided(self) -> bool:
        return self._whole_files.is_lopsided()

    def select(self, side: str, indices: np.ndarray) -> np.ndarray:
        halves = np.searchsorted(self._before[side][:-1], indices, "right") - 1
        files = [
            file
            for file in np.unique(halves[halves % 2 == 0] // 2).tolist()
            if file in self._unread
        ]
        for file, key in zip(files, self._read_keys(files), strict=True):
            self._offsets[2 * file] = key % self._b
            self._unread.discard(file)
        return super().select(side, indices)


class Split:
    """One side of a source of `total` examples, or all of it if `side` is None."""

    def __init__(
        self,
        total: int,
        side: str | None,
        fraction: float,
        owner: str,
        division: Division | None = None,
    ) -> None:
        """Without a `division`, the source is one file."""
        check_split(side, fraction, owner)
        self.total, self.fraction, self._side = total, fraction, side
        self._division = division or Division([total], [0], fraction)
        # A source that is too small to hold out anything lends validation its first example.
        self._lent = int(not self._division.size("validation"))
        if side and self._division.size("train") <= self._lent:
            raise ConfigError(
                f"{owner}: {'one example' if total == 1 else f'these {total} examples'} cannot be "
                "split into training and validation data. Add data, lower length, or leave split "
                "out."
            )
        if side == "validation" and self.is_by_file and self._division.is_lopsided():
            logger.warning(
                f"{owner}: many short files begin alike, so each holds out the same place, or "
                f"none. The {self.size} validation examples are no fair sample. Join the files "
                "into one, or validate on separate files."
            )

    @property
    def is_by_file(self) -> bool:
        """Whether `select` gives the numbers of the division, and not of the undivided source."""
        return self._side is not None and _original is None

    @property
    def size(self) -> int:
        if self._side is None:
            return self.total
        if self.is_by_file:
            lent = -self._lent if self._side == "train" else self._lent
            return self._division.size(self._side) + lent
        held, _ = self._original_spacing()
        return self.total - held if self._side == "train" else held

    def select(self, indices: np.ndarray) -> np.ndarray:
        """The numbers of this side's examples in the whole."""
        if self._side is None:
            return indices
        indices = np.asarray(indices, np.int64)
        if self.is_by_file:
            if self._side == "train":
                return self._division.select("train", indices + self._lent)
            return self._division.select("train" if self._lent else "validation", indices)
        held, period = self._original_spacing()
        if self._side == "train":
            return indices + np.minimum(indices // (period - 1), held)
        return (indices + 1) * period - 1

    def original_total(self, training_size: int) -> int:
        """The total that the original split divided, if its training side had this size."""
        near = round(training_size / (1 - self.fraction))
        totals = (self.total, *range(max(near - 2, 2), near + 3))
        fitting = (t for t in totals if t - _held_of(t, self.fraction) == training_size)
        return next(fitting, self.total)

    def _original_spacing(self) -> tuple[int, int]:
        """The count and period of the held-out examples. What was appended since is trained on."""
        total = min(self.total, (_original or {}).get((self.total, self.fraction), self.total))
        held = _held_of(total, self.fraction)
        return held, total // held


def _held_of(total: int, fraction: float) -> int:
    """How many of `total` examples the original split holds out."""
    return max(1, min(round(total * fraction), total // 2))


def _running_total(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts)])
