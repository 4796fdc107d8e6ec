"""Cuts the joined tokens of several files into examples of one length."""

import numpy as np

from raytrain.data.split import Division, Split, check_split, key_past_header


class Windows:
    """The examples of one side of a stream of tokens, in which the files end at `ends`.

    With no split, the stream is simply cut. With one, each file is cut from its own start, so that
    the growth of another shifts nothing in it. What is left over at a file's end belongs to the
    side of the example that it would grow into. Each side joins its leftovers, and cuts those too.
    """

    def __init__(
        self,
        tokens: np.ndarray,
        ends: np.ndarray,
        length: int,
        side: str | None,
        fraction: float,
        owner: str,
    ) -> None:
        check_split(side, fraction, owner)
        self._tokens, self._length = tokens, length
        total = len(tokens) // length
        self._rows = tokens[: total * length].reshape(total, length)
        division = self._divide(ends, fraction) if side else None
        self.split = Split(total, side, fraction, owner, division)

    def read(self, indices: np.ndarray) -> np.ndarray:
        """The tokens of these examples, as `int32[len(indices), length]`."""
        numbers = self.split.select(indices)
        if not self.split.is_by_file:
            return self._rows[numbers].astype(np.int32)
        firsts, steps = numbers * self._length, np.arange(self._length)
        places = self._locate(firsts)[:, None] + steps
        joined = firsts >= self._leftovers_start
        places[joined] = self._locate(firsts[joined, None] + steps)
        return self._tokens[places].astype(np.int32)

    def _divide(self, ends: np.ndarray, fraction: float) -> Division:
        """Lay out the pieces in the division's order: whole examples, then leftovers by side."""
        length, starts = self._length, np.concatenate([[0], ends[:-1]])
        counts, left = np.divmod(ends - starts, length)
        contents = (self._tokens[start:end] for start, end in zip(starts, ends, strict=True))
        keys = [key_past_header(tokens, length, fraction) for tokens in contents]
        division = Division(counts, keys, fraction)
        origins, sizes = [starts], [counts * length]
        held = division.holds_out_next()
        for side, files in (("train", ~held), ("validation", held)):
            division.extra[side] = int(left[files].sum()) // length
            used = np.minimum(np.cumsum(left[files]), division.extra[side] * length)
            origins.append((ends - left)[files])
            sizes.append(np.diff(used, prepend=0))
        self._leftovers_start = int(counts.sum()) * length
        self._piece_origins = np.concatenate(origins)
        self._piece_starts = np.concatenate([[0], np.cumsum(np.concatenate(sizes))[:-1]])
        return division

    def _locate(self, places: np.ndarray) -> np.ndarray:
        """From places in the row of pieces to places in the stream."""
        pieces = np.searchsorted(self._piece_starts, places, "right") - 1
        return self._piece_origins[pieces] + places - self._piece_starts[pieces]
