"""A keeper's copies of snapshots. They live in its own memory, so they can never be spilled."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class SnapshotId(NamedTuple):
    attempt: int
    step: int


class Superseded(Exception):
    """The write comes from an attempt that has ended."""


@dataclass
class _Part:
    data: np.ndarray
    header: bytes


class SnapshotStore:
    """Never drops a step until the driver says that a later one is whole everywhere."""

    def __init__(self) -> None:
        self._parts: dict[tuple[SnapshotId, int], _Part] = {}
        self._unused: list[np.ndarray] = []
        self._attempt: int | None = None
        self._changed = threading.Condition()

    def open(self, attempt: int, keep: SnapshotId | None) -> None:
        """Take writes from this attempt alone, and drop all but one snapshot."""
        with self._changed:
            self._attempt = attempt
            self._parts = {key: part for key, part in self._parts.items() if key[0] == keep}
            self._unused.clear()
            self._changed.notify_all()

    def close(self) -> None:
        """Take no more writes, and keep what there is."""
        with self._changed:
            self._attempt = None
            self._changed.notify_all()

    def commit(self, snapshot: SnapshotId) -> None:
        """`snapshot` is whole everywhere, so the earlier ones can go."""
        with self._changed:
            older = [key for key in self._parts if key[0] < snapshot]
            self._unused = [self._parts.pop(key).data for key in older]
            self._changed.notify_all()

    def write(
        self,
        snapshot: SnapshotId,
        part: int,
        size: int,
        offset: int,
        data: np.ndarray,
        header: bytes,
    ) -> None:
        """Store one chunk of a part. Waits while two other snapshots are held."""
        with self._changed:
            self._changed.wait_for(
                lambda: (
                    snapshot.attempt != self._attempt
                    or len({held for held, _ in self._parts} - {snapshot}) < 2
                )
            )
            if snapshot.attempt != self._attempt:
                raise Superseded
            if (snapshot, part) not in self._parts:
                self._parts[snapshot, part] = _Part(self._buffer(size), header)
            target = self._parts[snapshot, part].data
        target[offset : offset + len(data)] = data

    def _buffer(self, size: int) -> np.ndarray:
        for index, buffer in enumerate(self._unused):
            if len(buffer) == size:
                return self._unused.pop(index)
        self._unused.clear()
        return np.empty(size, np.uint8)

    def header(self, snapshot: SnapshotId, part: int) -> bytes:
        return self._parts[snapshot, part].header

    def read(self, snapshot: SnapshotId, part: int, spans: Sequence[tuple[int, int]]) -> np.ndarray:
        """The bytes at each (offset, size), joined."""
        data = self._parts[snapshot, part].data
        return np.concatenate([data[offset : offset + size] for offset, size in spans])

    @property
    def size(self) -> int:
        """Bytes held."""
        with self._changed:
            return sum(len(p.data) for p in self._parts.values()) + sum(map(len, self._unused))
