"""Puts a train state together from stored arrays, loaders' arrays and initial values."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from raytrain.checkpoint.adapters import Merge, read_merged
from raytrain.checkpoint.matching import ModelPaths, Name
from raytrain.checkpoint.reader import Request, StepReader
from raytrain.distributed import shards
from raytrain.distributed.shards import Region

Items = dict[str, Any]
Blocks = dict[Region, np.ndarray]


@dataclasses.dataclass
class Assembly:
    """The state that is wanted, and the means to fill it. Each host fills only its own shards.

    Call `prepare`, then `read` and `take`, then `finish`. `prepare` starts over.
    """

    abstract: Mapping[str, Any]
    initialize: Callable[[], Mapping[str, Any]]
    derive: Callable[[Any], Mapping[str, Any]] | None
    """A pure function from the model item to fresh values of the others. An average, or an
    optimizer that remembers where it began, must start from the weights that were loaded."""
    model_paths: ModelPaths

    def __post_init__(self) -> None:
        self.wanted = {item: shards.by_path(tree) for item, tree in self.abstract.items()}
        self._likes = _by_name(self.abstract)
        self._leaves: dict[Name, jax.Array] = {}

    def prepare(self, supplied: Set[Name], resized: Set[Name]) -> None:
        """Run the initialiser if anything needs it, and keep only that: the devices never hold
        the state twice."""
        self._leaves = {}
        derivable = self.wanted.keys() - {"model"} if self.derive else {"ema"}
        if needed := resized | {n for n in self._likes.keys() - supplied if n[0] not in derivable}:
            initial = _by_name(self.initialize())
            self._leaves = {name: initial[name] for name in needed}

    def read(self, reader: StepReader, sources: Mapping[Name, Name | Merge]) -> None:
        """Fill leaves from a step, on all ranks together."""
        requests = []
        arrived: dict[Name, jax.Array] = {}

        def receive(name: Name, entry: dict[str, Any], array: Any, blocks: Blocks) -> None:
            shape, stored = tuple(entry["shape"]), self._stored(name)
            is_placed = array is not None and shape == stored.shape
            if is_placed and entry["dtype"] == array.dtype.name == stored.dtype.name:
                arrived[name] = shards.wrap_keys(array, self._likes[name])
            else:
                arrived[name] = self._place(name, shape, blocks)

        for name, source in sources.items():
            if isinstance(source, Merge):
                arrived[name] = self._merged(reader, source, self._likes[name])
                continue
            item, path = source
            entry, stored = reader.arrays[item][path], self._stored(name)
            requests.append(Request(item, path, functools.partial(receive, name, entry), stored))
            if "checksum" in entry and tuple(entry["shape"]) != stored.shape:
                requests.append(Request(item, path))  # Only the whole adds up to the checksum.
        reader.read(requests)
        self._leaves |= arrived

    def take(self, name: Name, array: Any) -> None:
        """Fill a leaf from anything that has a shape and can be sliced."""
        shape = tuple(array.shape)
        regions = shards.local_regions(self._stored(name))
        blocks = {at: np.array(array[shards.slices(shards.clip(at, shape))]) for at in regions}
        self._leaves[name] = self._place(name, shape, blocks)

    def finish(self) -> Items:
        if lacking := [name for name in self._likes if name not in self._leaves]:
            self._leaves.update(zip(lacking, self._derive(lacking), strict=True))
        return {item: self._tree(item) for item in self.wanted}

    def _merged(self, reader: StepReader, merge: Merge, like: Any) -> jax.Array:
        assert self.model_paths.merge_kernel
        return read_merged(reader, merge, like, self.model_paths.merge_kernel)

    def _tree(self, item: str) -> Any:
        structure: Any = jax.tree.structure(self.abstract[item])
        return structure.unflatten([self._leaves[item, path] for path in self.wanted[item]])

    def _derive(self, names: list[Name]) -> list[jax.Array]:
        targets = [self._likes[name] for name in names]

        def averages(model: Any) -> Items:
            return {"ema": dict.fromkeys(self.abstract["ema"], model)}

        def pick(model: Any) -> list[jax.Array]:
            fresh = _by_name((self.derive or averages)(model))
            # Copies, or the step would be given one buffer to donate twice.
            return [jnp.array(fresh[name], self._likes[name].dtype, copy=True) for name in names]

        with jax.set_mesh(targets[0].sharding.mesh):
            return jax.jit(pick, out_shardings=[t.sharding for t in targets])(self._tree("model"))

    def _stored(self, name: Name) -> Any:
        return shards.as_stored(self._likes[name])

    def _place(self, name: Name, shape: tuple[int, ...], blocks: Blocks) -> jax.Array:
        """A leaf from its local blocks. Beyond the source's `shape` it keeps its initial values."""
        if shape != self._stored(name).shape:
            initial = {at: np.array(x) for at, x in shards.local_blocks(self._leaves[name]).items()}
            for at, block in initial.items():
                shards.copy_overlap(blocks[at], shards.clip(at, shape), block, at)
            blocks = initial
        return shards.to_devices(self._likes[name], blocks)


def _by_name(items: Mapping[str, Any]) -> dict[Name, Any]:
    return {(item, path): x for item in items for path, x in shards.by_path(items[item]).items()}
