"""A checkpoint's weights, read one at a time, or one layer of a stack at a time.

A stored chunk may hold a little of every layer. So a stack is read once, verified, and kept in a
temporary file, from which its layers are put together.
"""

import contextlib
import dataclasses
import math
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from raytrain.checkpoint.load import weight_sources
from raytrain.checkpoint.matching import Name
from raytrain.checkpoint.reader import StepReader
from raytrain.distributed import shards
from raytrain.distributed.shards import Region
from raytrain.errors import StorageError
from raytrain.optim.evaluation import evaluation_weights
from raytrain.storage.location import local_cache

Index = tuple[int, ...]
"""Of an array's first axes. The empty one stands for the whole array."""


@dataclasses.dataclass(frozen=True)
class LazyWeight:
    """An array that is read when it is indexed."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Index], np.ndarray]

    def __getitem__(self, index: Index) -> np.ndarray:
        return self.read(index)


@contextlib.contextmanager
def lazy_weights(reader: StepReader, ema: bool | str) -> Iterator[dict[str, LazyWeight]]:
    """The weights that `load_params` gives, by path. Reading one may raise `Damaged`."""
    sources, corrections = weight_sources(reader, ema)
    arrays = _Arrays(reader)

    def lazy(path: str) -> LazyWeight:
        shape, dtype = arrays.describe(sources[path])
        own = [each for each in corrections if each.weight == path]
        own = [each for each in own if arrays.describe(("optim", each.inputs[0]))[0] == shape]

        def read(index: Index) -> np.ndarray:
            arrays.keep_only(path.rpartition("/")[0])
            state = {}
            for second, scalar in (each.inputs for each in own):
                state[second] = arrays.read(("optim", second), index)
                state[scalar] = arrays.read(("optim", scalar), ())
            weight = {path: arrays.read(sources[path], index)}
            return np.asarray(evaluation_weights(weight, state, own)[path])

        return LazyWeight(shape, dtype, read)

    try:
        yield {path: lazy(path) for path in sources}
    finally:
        arrays.keep_only(None)


class _Arrays:
    """Reads stored arrays. It keeps the stacks of one module, such as a kernel and its adapter."""

    def __init__(self, reader: StepReader) -> None:
        self._reader = reader
        self._module: str | None = None
        self._stacks: dict[Name, tuple[IO[bytes], dict[Region, int]]] = {}

    def describe(self, name: Name) -> tuple[tuple[int, ...], np.dtype]:
        entry = self._reader.arrays[name[0]][name[1]]
        return tuple(entry["shape"]), jnp.dtype(entry["dtype"])

    def keep_only(self, module: str | None) -> None:
        while module != self._module and self._stacks:
            self._stacks.popitem()[1][0].close()
        self._module = module

    def read(self, name: Name, index: Index) -> np.ndarray:
        shape, dtype = self.describe(name)
        result = np.empty(shape[len(index) :], dtype)
        if not index:
            self._reader.read_chunks(*name, lambda at, x: result.__setitem__(shards.slices(at), x))
            return result
        file, offsets = self._stacks.get(name) or self._spool(name)
        for region, offset in offsets.items():
            first, rest = region[: len(index)], region[len(index) :]
            if all(start <= at < stop for at, (start, stop) in zip(index, first, strict=True)):
                inside = [at - start for at, (start, _) in zip(index, first, strict=True)]
                size = math.prod(shards.extent(rest)) * dtype.itemsize
                file.seek(offset + size * int(np.ravel_multi_index(inside, shards.extent(first))))
                block = np.frombuffer(file.read(size), dtype)
                result[shards.slices(rest)] = block.reshape(shards.extent(rest))
        return result

    def _spool(self, name: Name) -> tuple[IO[bytes], dict[Region, int]]:
        """A file with the array's chunks one after another, and the offset of each."""
        offsets: dict[Region, int] = {}

        def append(region: Region, block: Any) -> None:
            offsets[region] = file.tell()
            with _in_cache():
                file.write(block.tobytes())
                file.flush()

        with _in_cache():
            local_cache().mkdir(parents=True, exist_ok=True)
            file = tempfile.TemporaryFile(dir=local_cache())  # noqa: SIM115
        self._stacks[name] = file, offsets
        self._reader.read_chunks(*name, append)
        return file, offsets


@contextlib.contextmanager
def _in_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write a temporary file in {local_cache()}: {error.strerror}. It must hold one "
            "stack of layers. Set RAYTRAIN_CACHE to another folder."
        ) from None
