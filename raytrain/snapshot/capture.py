"""Copies this host's share of the state off the devices, into its keeper's memory."""

import functools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np

from raytrain.axes import axis_names
from raytrain.distributed import shards
from raytrain.errors import SnapshotCorrupt
from raytrain.protocol.messages import BufferFilled
from raytrain.protocol.snapshots import Span
from raytrain.snapshot.buffers import checksum, copy_with_checksum, is_intact
from raytrain.snapshot.header import encode_header, header_start
from raytrain.snapshot.layout import Layout, Leaf, Piece

STAGING_BYTES = 2**28
"""An accelerator's arrays reach the host in batches of about this size."""

Meta = Mapping[str, Any]


class SnapshotSink(Protocol):
    """Where one rank stores its snapshots: its keeper's buffers."""

    def reserve(self, size: int) -> tuple[int, memoryview]:
        """A buffer to fill, and its number."""

    def seal(self, filled: BufferFilled) -> None:
        """Hand it back, without waiting."""

    def lend(self, number: int | None) -> None:
        """Have this buffer left alone, and no longer the one before."""

    def report_corruption(self, cause: str) -> None:
        """End the attempt, so that the step is restored from elsewhere and saved again."""


def _describe(leaf: jax.ShapeDtypeStruct) -> Leaf:
    names, spec = leaf.sharding.mesh.axis_names, tuple(leaf.sharding.spec)
    spec += (None,) * (len(leaf.shape) - len(spec))
    axes = tuple(tuple(names.index(name) for name in axis_names(entry)) for entry in spec)
    return Leaf(leaf.shape, np.dtype(leaf.dtype), axes)


def plan_layout(leaves: Sequence[jax.ShapeDtypeStruct], processes: Sequence[int]) -> Layout:
    """`processes` holds each rank's JAX process index."""
    rank_of = {process: rank for rank, process in enumerate(processes)}
    devices = leaves[0].sharding.mesh.devices
    ranks = np.array([rank_of[device.process_index] for device in devices.flat])
    return Layout(
        ranks.reshape(devices.shape), [_describe(shards.as_stored(leaf)) for leaf in leaves]
    )


class _Share:
    """One rank's part of a layout."""

    def __init__(self, like: Sequence[jax.ShapeDtypeStruct], layout: Layout, rank: int) -> None:
        self.layout, self.rank = layout, rank
        self.pieces: dict[Piece, Any] = {}
        """Each with a device that holds it."""
        for number, leaf in enumerate(like):
            for region, device in shards.local_regions(shards.as_stored(leaf)).items():
                for piece in layout.overlapping(number, region):
                    if piece.part == rank:
                        self.pieces.setdefault(piece, device)
        self._keys = {number for number, leaf in enumerate(like) if shards.is_key(leaf)}
        self._on_cpu = like[0].sharding.mesh.devices.flat[0].platform == "cpu"

    def copy(self, leaves: Sequence[jax.Array], memory: memoryview) -> list[Span]:
        spans = []
        for piece, array in zip(self.pieces, self._on_host(leaves), strict=True):
            source, target = array.ravel().view(np.uint8).data, memory[piece.offset :]
            spans.append(
                Span(piece.offset, piece.size, copy_with_checksum(source, target[: piece.size]))
            )
        return spans

    def _on_host(self, leaves: Sequence[jax.Array]) -> Iterator[np.ndarray]:
        owned = [self._shard(leaves[p.leaf], p.leaf, device) for p, device in self.pieces.items()]
        if self._on_cpu:  # NumPy sees the device's own buffer.
            yield from map(np.asarray, owned)
            return
        first = size = 0
        for last, piece in enumerate(self.pieces, 1):
            if (size := size + piece.size) >= STAGING_BYTES or last == len(owned):
                yield from jax.device_get(list(map(shards.alias, owned[first:last])))
                first, size = last, 0

    def _shard(self, array: jax.Array, number: int, device: Any) -> jax.Array:
        if number in self._keys:
            array = shards.key_data(array)
        if len(array.sharding.addressable_devices) == 1:
            return array.addressable_data(0)
        return next(shard.data for shard in array.addressable_shards if shard.device == device)


@dataclass(frozen=True)
class HeldArray:
    """A global array, of which this rank has some blocks in a snapshot's memory."""

    like: jax.ShapeDtypeStruct
    blocks: Mapping[shards.Region, np.ndarray]


@dataclass(frozen=True)
class Loan:
    """A snapshot's memory, lent to a save."""

    arrays: Mapping[int, HeldArray]
    """By the `id` of the array that each is a copy of."""
    verify: Callable[[], None]
    release: Callable[[], None]


class Snapshotter:
    """Takes one rank's snapshots. Its keeper holds them, and passes them on."""

    def __init__(
        self,
        like: Sequence[jax.ShapeDtypeStruct],
        layout: Layout,
        rank: int,
        sink: SnapshotSink,
        describe: Callable[[], tuple[Sequence[Any], Meta]] = lambda: ((), {}),
    ) -> None:
        """`describe()` gives the header's `names` and `settings`."""
        self._like, self._sink = like, sink
        self.share = int(layout.part_sizes.max())
        """The bytes of the largest rank's part."""
        self._share = _Share(like, layout, rank)
        self._header_start = functools.cache(lambda layout: header_start(layout, *describe()))
        self._thread = ThreadPoolExecutor(1, "snapshot")
        self._pending: Future[None] | None = None
        self._storing = threading.Lock()
        self._last: tuple[BufferFilled, memoryview] | None = None

    @property
    def can_overlap(self) -> bool:
        """A step's extra output copies every replica. With many, that outweighs the overlap."""
        layout = self._share.layout
        whole = sum(int(np.prod(leaf.shape)) * leaf.dtype.itemsize for leaf in layout.leaves)
        stored = map(shards.as_stored, self._like)
        each = sum(int(np.prod(x.sharding.shard_shape(x.shape))) * x.dtype.itemsize for x in stored)
        return bool(each * layout.ranks.size <= 2 * whole)

    def take(self, step: int, leaves: Sequence[jax.Array], meta: Meta, spent: float = 0) -> None:
        """Return once the arrays may be donated. Getting ready has taken `spent` seconds."""
        self.wait()
        self._store(self._share, step, leaves, meta, spent)

    def take_in_background(
        self, step: int, copies: Sequence[jax.Array], meta: Meta, spent: float
    ) -> None:
        """The same, for arrays that a step is yet to write to the host's memory."""

        def store() -> None:
            jax.block_until_ready(copies)
            self._store(self._share, step, copies, meta, spent, blocks_training=False)

        self.wait()
        self._pending = self._thread.submit(store)

    def wait(self) -> None:
        """Wait until the keeper has the last snapshot."""
        if self._pending:
            self._pending.result()

    def lend(self, step: int, leaves: Sequence[jax.Array]) -> Loan:
        """This step's arrays on the host, which are copied unless its snapshot has been taken."""
        self.wait()
        if not self._last or self._last[0].step != step:
            self._store(self._share, step, leaves, None, 0)
        assert self._last
        filled, memory = self._last
        self._sink.lend(filled.number)
        self._last = None  # Once the loan is over, the keeper may reuse the buffer.
        blocks: dict[int, dict[shards.Region, np.ndarray]] = defaultdict(dict)
        data, layout = np.frombuffer(memory, np.uint8), self._share.layout
        for piece in self._share.pieces:
            blocks[piece.leaf][piece.region] = layout.view(piece, data[piece.offset :])
        arrays = {
            id(leaf): HeldArray(shards.as_stored(like), blocks[n])
            for n, (leaf, like) in enumerate(zip(leaves, self._like, strict=True))
        }

        def verify() -> None:
            if not is_intact(memory, filled.spans):
                cause = "A snapshot changed in this host's memory while it was saved."
                self._sink.report_corruption(cause)
                raise SnapshotCorrupt(cause)

        return Loan(arrays, verify, lambda: self._sink.lend(None))

    def salvage(
        self, step: int, leaves: Sequence[jax.Array], meta: Meta, absent: Collection[int], room: int
    ) -> None:
        """Take a snapshot without the `absent` ranks, if the others hold all of the state.

        Its parts may be larger than usual by `room` bytes.
        """
        usual = self._share.layout
        layout = Layout(usual.ranks, usual.leaves, absent)
        fits = layout.part_sizes.max() - self.share <= room
        if layout.is_whole and fits and not any(leaf.is_deleted() for leaf in leaves):
            share = _Share(self._like, layout, self._share.rank)
            self._store(share, step, leaves, meta, 0)

    def _store(
        self,
        share: _Share,
        step: int,
        leaves: Sequence[jax.Array],
        meta: Meta | None,
        spent: float,
        *,
        blocks_training: bool = True,
    ) -> None:
        """Without `meta`, the copy serves a save, and no recovery."""
        layout, header = share.layout, b""
        has_header = meta is not None and share.rank == layout.present[0]
        start = self._header_start(layout) if has_header else ""
        with self._storing:
            began = time.monotonic()
            if meta is not None and has_header:
                header = encode_header(start, meta)
            end, largest = int(layout.part_sizes[share.rank]), int(layout.part_sizes.max())
            asked = time.monotonic()
            number, memory = self._sink.reserve(max(largest, end + len(header), 1))
            began += time.monotonic() - asked  # A buffer's first use says nothing of the next.
            spans = share.copy(leaves, memory)
            if header:
                memory[end : end + len(header)] = header
                spans.append(Span(end, len(header), checksum(header)))
            copying = time.monotonic() - began
            filled = BufferFilled(
                number=number,
                step=step,
                is_salvaged=share is not self._share,
                parts=0 if meta is None else len(layout.present),
                spans=spans,
                blocked=spent + copying * blocks_training,
                background=copying * (not blocks_training),
                share=largest,
            )
            if meta is None:
                self._sink.lend(number)  # Or nothing would keep it once it is sealed.
            self._sink.seal(filled)
            self._last = filled, memory
