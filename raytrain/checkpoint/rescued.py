"""Reads a rescued snapshot like a checkpoint, so that it fits a changed job as one does."""

from collections import defaultdict
from collections.abc import Callable

from raytrain.checkpoint.reader import Request, StepReader
from raytrain.distributed import shards
from raytrain.distributed.agreement import Agreement
from raytrain.distributed.deadline import Deadline
from raytrain.errors import SnapshotCorrupt
from raytrain.run.checkpoints import Damaged
from raytrain.snapshot.header import Header
from raytrain.snapshot.rescue.files import CHOICE, Choice
from raytrain.snapshot.restore import read_blocks
from raytrain.storage.location import Location


class RescueReader(StepReader):
    """A `StepReader` over a rescue's folder. Every array is verified by the rank that reads it."""

    def __init__(self, step: Location, ranks: Agreement, timeout: float) -> None:
        self.step, self._ranks, self._timeout = step, ranks, timeout
        self._together(self._open)
        header = self._header
        self.meta = header.meta | header.settings
        self.arrays = defaultdict(dict)
        for (item, path), leaf in zip(header.names, header.layout.leaves, strict=True):
            self.arrays[item][path] = {"shape": leaf.shape, "dtype": leaf.dtype.name}

    def _open(self) -> None:
        if not (choice := Choice.read(self.step)):
            raise Damaged(f"{CHOICE} is missing or cannot be parsed")
        self._source = choice.source(self.step)
        self._header = Header.decode(self._source.header())

    def read(self, requests: list[Request]) -> None:
        self._together(lambda: self._deliver(requests))

    def _deliver(self, requests: list[Request]) -> None:
        layout, numbers = self._header.layout, {n: i for i, n in enumerate(self._header.names)}
        wanted = []
        for item, path, _, like in requests:
            shape = layout.leaves[number := numbers[item, path]].shape
            wanted.append((number, [shards.clip(at, shape) for at in shards.local_regions(like)]))
        found = read_blocks(self._source, layout, wanted)
        for (_, _, receive, like), (_, regions), blocks in zip(
            requests, wanted, found, strict=True
        ):
            assert receive
            pairs = zip(shards.local_regions(like), regions, strict=True)
            receive(None, {local: blocks[clipped] for local, clipped in pairs})

    def _together(self, work: Callable[[], None]) -> None:
        """All ranks return, or all raise the same error."""

        def verified() -> None:
            try:
                work()
            except SnapshotCorrupt as error:
                raise Damaged(str(error)) from None

        deadline = Deadline(self._timeout, f"Reading {self.step}")
        self._ranks.combine(verified, lambda _: None, deadline)
