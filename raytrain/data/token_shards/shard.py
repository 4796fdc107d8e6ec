"""What every kind of token shard offers."""

from typing import NamedTuple

import numpy as np

from raytrain.data.files import DataFile


class Marks(NamedTuple):
    """A flag for each token of a range, or None if the shard does not say."""

    starts_document: np.ndarray | None
    is_predicted: np.ndarray | None


class Shard:
    """`count` tokens of type `dtype`, which begin `offset` bytes into `file`."""

    file: DataFile
    dtype: np.dtype
    offset: int
    count: int
    has_boundaries: bool
    has_mask: bool

    def read(self, start: int, end: int) -> np.ndarray:
        first, last = (self.offset + n * self.dtype.itemsize for n in (start, end))
        return np.frombuffer(self.file.read(first, last), self.dtype)

    def marks(self, start: int, end: int, *, boundaries: bool) -> Marks:
        """The flags of tokens `start` to `end`. Document starts are sure only with `boundaries`."""
        raise NotImplementedError
