"""Reads one step and verifies what it reads, together with the other ranks.

`Damaged` is raised only on evidence: a missing file, a wrong size, hash or checksum. Any failure to
read is a `StorageError`, which says nothing against the step.
"""

import hashlib
import math
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from raytrain.checkpoint import foreign
from raytrain.distributed import shards
from raytrain.distributed.agreement import Agreement
from raytrain.distributed.checksum import MODULUS, checksums
from raytrain.distributed.deadline import Deadline
from raytrain.distributed.shards import Region
from raytrain.errors import StorageError
from raytrain.records.formatting import some
from raytrain.run import checkpoints
from raytrain.run.checkpoints import Damaged
from raytrain.storage.kvstore import transfer
from raytrain.storage.location import Location, in_parallel

BATCH_BYTES = 512 * 2**20
"""A host reads about this much at a time, or one array if that is larger."""


class Request(NamedTuple):
    """One stored array to read. All ranks make the same list of requests."""

    item: str
    path: str
    receive: Callable[[Any, dict[Region, np.ndarray]], None] | None = None
    """Given the array and this host's blocks of it, before they are known to be right."""
    like: Any = None
    """The shape and sharding that it gets on the devices. None: one rank reads it into NumPy.
    With another shape than the stored one, it cannot be checked."""


def agreed_steps(
    find: Callable[[], list[Location]], ranks: Agreement, timeout: float
) -> list[Location]:
    """The steps that rank 0 finds. Ranks that looked for themselves might see different ones."""
    found = ranks.ask_leader(
        lambda: [(step.url, step.options) for step in find()],
        Deadline(timeout, "Looking for checkpoints"),
    )
    return [Location(url, options) for url, options in found]


class StepReader:
    """One step: its `meta`, its `arrays` by item and path, and the means to read them.

    It may also be a tree that plain Orbax wrote. That has only the item `model`, and no checksums.
    `expected` holds the paths of the weights to look for in it.
    """

    def __init__(
        self, step: Location, ranks: Agreement, timeout: float, expected: Collection[str] = ()
    ) -> None:
        self.step = step
        self._ranks, self._timeout = ranks, timeout

        def inspect() -> dict[str, Any]:
            if checkpoints.is_tree(step):
                return foreign.manifest(step, expected)
            return _retry_if_damaged(lambda: checkpoints.inspect(step))

        # Only rank 0 judges what is missing: a host that sees another disk must condemn nothing.
        manifest = ranks.ask_leader(inspect, self._deadline())
        self.meta: dict[str, Any] = manifest["meta"]
        self.arrays: dict[str, dict[str, dict[str, Any]]] = manifest["arrays"]
        self._files: dict[str, list[Any]] = manifest["files"]
        self._is_foreign = "step" not in manifest
        self._checked_items: set[str] = set()

    def read(self, requests: list[Request]) -> None:
        """Serve the requests. All ranks return, or all raise the same error."""

        def attempt() -> None:
            deadline = self._deadline()
            items = {request.item for request in requests}
            self._ranks.combine(lambda: self._check_index(items), lambda _: None, deadline)
            self._ranks.combine(
                lambda: transfer("read", self.step, lambda: self._read(requests)),
                lambda sums: self._verify_checksums(requests, sums),
                deadline,
            )

        _retry_if_damaged(attempt)

    def read_chunks(
        self, item: str, path: str, receive: Callable[[Region, np.ndarray], None]
    ) -> None:
        """Pass one array to `receive`, a stored chunk at a time, and then verify it. For one rank.

        The chunks come again if the first reading looks damaged.
        """
        from raytrain.checkpoint.orbax_adapter import ItemReader  # Orbax is slow to import.

        entry = self.arrays[item][path]

        def sums() -> dict[str, int]:
            found: dict[str, int] = {}
            for region, bits in ItemReader(self.step / item, False).chunks(entry["name"]):
                block = bits.view(jnp.dtype(entry["dtype"]))
                found |= checksums({region: block})
                receive(region, block)
            return found

        def attempt() -> None:
            if item not in self._checked_items:
                self._check_index([item])
                self._checked_items.add(item)
            self._verify_checksums([Request(item, path)], [[transfer("read", self.step, sums)]])

        _retry_if_damaged(attempt)

    def read_file(self, name: str) -> bytes | None:
        """A verified file of the step, or None if it was saved without one of that name."""
        return _retry_if_damaged(lambda: self._verified(name)) if name in self._files else None

    def _deadline(self) -> Deadline:
        return Deadline(self._timeout, f"Reading {self.step}")

    def _verified(self, name: str) -> bytes:
        try:
            data = (self.step / name).read_bytes()
        except FileNotFoundError:
            raise StorageError(
                f"{self.step / name} was listed but cannot be found. Do all hosts share this "
                "storage, and is something deleting from it?"
            ) from None
        if hashlib.sha256(data).hexdigest() != self._files[name][1]:
            raise Damaged(f"{name} fails its checksum")
        return data

    def _check_index(self, items: Collection[str]) -> None:
        names = [
            name
            for name, (size, digest) in sorted(self._files.items())
            if size and digest and ("/" not in name or name.partition("/")[0] in items)
        ]
        in_parallel(self._verified, names[self._ranks.rank :: self._ranks.size])

    def _read(self, requests: list[Request]) -> list[dict[str, int]]:
        """For each request, the checksum of each block that this rank has read."""
        from raytrain.checkpoint.orbax_adapter import ItemReader  # Orbax is slow to import.

        readers = {
            item: ItemReader(self.step if self._is_foreign else self.step / item, self._is_foreign)
            for item in {request.item for request in requests}
        }
        sums: list[dict[str, int]] = [{} for _ in requests]
        for numbers in self._batches(requests):
            batch = [requests[number] for number in numbers]
            entries = [self.arrays[request.item][request.path] for request in batch]
            likes = None if batch[0].like is None else [request.like for request in batch]
            arrays = readers[batch[0].item].read([entry["name"] for entry in entries], likes)
            for number, entry, array in zip(numbers, entries, arrays, strict=True):
                held = shards.local_blocks(array) if likes else {shards.whole(array.shape): array}
                blocks = {at: bits.view(jnp.dtype(entry["dtype"])) for at, bits in held.items()}
                if self._can_check(requests[number]):
                    sums[number] = checksums(blocks)
                if receive := requests[number].receive:
                    receive(array, blocks)
        return sums

    def _batches(self, requests: list[Request]) -> Iterable[list[int]]:
        """This rank's requests by number, in groups that Orbax can read in one call."""
        batches: dict[tuple[str, bool, int], list[int]] = {}
        total = 0
        for number, (item, path, _, like) in enumerate(requests):
            if like is None and number % self._ranks.size != self._ranks.rank:
                continue
            entry = self.arrays[item][path]
            regions = [shards.whole(entry["shape"])] if like is None else shards.local_regions(like)
            elements = sum(math.prod(shards.extent(region)) for region in regions)
            total += elements * jnp.dtype(entry["dtype"]).itemsize
            batches.setdefault((item, like is None, total // BATCH_BYTES), []).append(number)
        return batches.values()

    def _can_check(self, request: Request) -> bool:
        entry, like = self.arrays[request.item][request.path], request.like
        return "checksum" in entry and (like is None or like.shape == tuple(entry["shape"]))

    def _verify_checksums(
        self, requests: list[Request], by_rank: list[list[dict[str, int]]]
    ) -> None:
        """Compare the checksums of what the ranks have read with each other and the manifest."""
        wrong = []
        for number, request in enumerate(requests):
            item, path = request.item, request.path
            seen: dict[str, int] = {}
            for rank, sums in enumerate(by_rank):
                for region, value in sums[number].items():
                    if seen.setdefault(region, value) != value:
                        raise StorageError(
                            f"Rank {rank} read other bytes of {item}/{path} in {self.step} than "
                            "its replica did. Suspect that host's memory, disk or network."
                        )
            total = sum(seen.values()) % MODULUS
            if self._can_check(request) and total != self.arrays[item][path]["checksum"]:
                wrong.append(f"{item}/{path}")
        if wrong:
            raise Damaged(f"wrong checksum of {some(dict.fromkeys(wrong))}")


def _retry_if_damaged(work: Callable[[], Any]) -> Any:
    """Run `work` again if it finds damage, since the network may have corrupted the first read."""
    try:
        return work()
    except Damaged:
        return work()
