"""Examples from arrays: in memory, in NumPy's files, or in the IDX files of MNIST and its kin."""

import math
import os
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from raytrain.data.base import CHEAP_BYTES, BatchSource, spread
from raytrain.data.cache import Writer, cached_arrays
from raytrain.data.corpus.opening import open_bytes
from raytrain.data.files import Path, find_files, local_file
from raytrain.data.split import Split
from raytrain.errors import ConfigError

_SAMPLED_ROWS = 256


class ArraySource(BatchSource):
    """Example `i` is row `i` of each array.

    Give named arrays as keywords, a dict or a `.npz` file; or one bare array. Any array may be the
    path of a `.npy` file, which is mapped rather than loaded.
    """

    def __init__(
        self,
        arrays: Any = None,
        *,
        split: str | None = None,
        validation_fraction: float = 0.01,
        **named: Any,
    ) -> None:
        arrays = _load(arrays)
        self._bare = arrays is not None and not isinstance(arrays, Mapping)
        if self._bare and named:
            raise ConfigError("ArraySource: with several arrays, give each a name: x=..., y=...")
        given = {"arrays": arrays} if self._bare else {**(arrays or {}), **named}
        if not given:
            raise ConfigError("ArraySource needs arrays, as in ArraySource(x=..., y=...).")
        self.arrays = {name: _rows(name, _load(value)) for name, value in given.items()}
        sizes = {name: len(array) for name, array in self.arrays.items()}
        if len(set(sizes.values())) > 1:
            raise ConfigError(f"ArraySource: the arrays must be equally long, but are {sizes}.")
        if not (total := max(sizes.values())):
            raise ConfigError("ArraySource: the arrays are empty. Give them at least one row.")
        self._split = Split(total, split, validation_fraction, "ArraySource")

    def read_batch(self, indices: np.ndarray) -> Any:
        indices = self._split.select(indices)
        batch = {name: array[indices] for name, array in self.arrays.items()}
        return batch["arrays"] if self._bare else batch

    def _fingerprint_arrays(self) -> list[np.ndarray]:
        share, samples = CHEAP_BYTES // len(self.arrays), []
        for name in sorted(self.arrays, key=str):
            array = self.arrays[name]
            # Each row of a large mapped file may cost a seek.
            rows = min(_SAMPLED_ROWS, share // max(array[:1].nbytes, 1))
            samples.append(array if array.nbytes <= share else array[spread(len(array), rows)])
        return samples


def _one_file(path: Path, owner: str) -> str:
    first, *others = find_files(path, owner)
    if others:
        raise ConfigError(f"{owner}: '{path}' names {len(others) + 1} files. Name one.")
    return first


def _load(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike):
        return value
    path = _one_file(value, "ArraySource")
    try:
        loaded = np.load(path, mmap_mode="r")
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return dict(loaded)
    except (ValueError, OSError, EOFError, zipfile.BadZipFile):
        raise ConfigError(
            f"ArraySource: {path} is not a readable, whole .npy or .npz file of numbers. Write "
            "it with np.save or np.savez."
        ) from None


def _rows(name: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        raise ConfigError(f"ArraySource: '{name}' is ragged. Pad its rows to one shape.") from None
    if array.ndim == 0 or array.dtype.kind in "OSUTMm" or array.dtype.names:
        raise ConfigError(
            f"ArraySource: '{name}' must be an array of numbers with one row for each example, "
            f"not {value!r:.60}."
        )
    return array


class IdxSource(BatchSource):
    """Examples `{"image": float32[height, width, channels] in [0, 1], "label": int32}`.

    `images` and `labels` are IDX files of unsigned bytes, gzipped or not.
    """

    def __init__(
        self,
        images: Path,
        labels: Path,
        *,
        split: str | None = None,
        validation_fraction: float = 0.01,
    ) -> None:
        (pixels, first), (self._labels, second) = _read_idx(images), _read_idx(labels)
        self._digests = [first, second]
        if pixels.ndim not in (3, 4) or self._labels.ndim != 1 or len(pixels) != len(self._labels):
            raise ConfigError(
                f"IdxSource: images has shape {pixels.shape} and labels {self._labels.shape}, but "
                "there must be one label for each image. Are the files swapped, or of two sets?"
            )
        self._images = pixels if pixels.ndim == 4 else pixels[..., None]
        self._split = Split(len(pixels), split, validation_fraction, "IdxSource")

    def read_batch(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        indices = self._split.select(indices)
        return {
            "image": np.divide(self._images[indices], 255, dtype=np.float32),
            "label": self._labels[indices].astype(np.int32),
        }

    def _fingerprint_arrays(self) -> list[np.ndarray]:
        return self._digests


def _read_idx(given: Path) -> tuple[np.ndarray, np.ndarray]:
    """The file's array, and a digest of it."""
    path = local_file(_one_file(given, "IdxSource"))

    def unpack(writer: Writer) -> dict[str, Any]:
        with open_bytes(path) as file:
            magic = file.read(4)
            if len(magic) < 4 or magic[:3] != b"\0\0\x08" or not magic[3]:
                raise ConfigError(f"IdxSource: {path} is not an IDX file of unsigned bytes.")
            shape = [int.from_bytes(file.read(4), "big") for _ in range(magic[3])]
            size = 0
            while block := file.read(1 << 20):
                writer.append("values", np.frombuffer(block, np.uint8))
                size += len(block)
        if not size or size != math.prod(shape):
            raise ConfigError(
                f"IdxSource: {path} is empty or cut short: it has {size} values for the shape "
                f"{tuple(shape)}. Replace it."
            )
        return {"shape": shape}

    arrays, facts = cached_arrays([path], "idx", unpack)
    return arrays["values"].reshape(facts["shape"]), arrays["digest"]
