"""A keeper's work on snapshots: lends its worker memory, and fetches a neighbour's parts."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, assert_never

from raytrain.clock import in_background
from raytrain.protocol import commands, messages
from raytrain.protocol.snapshots import Address, Label, Part, SnapshotId
from raytrain.snapshot.buffers import is_intact
from raytrain.snapshot.network import RemotePart
from raytrain.snapshot.store import SnapshotStore

SALVAGE_SECONDS = 1.0
"""How long a worker gets to begin a salvage. It then gets more time, by the snapshot's size."""
SALVAGE_BYTES_PER_SECOND = 100e6
MESSAGE_SECONDS = 0.001
"""Processor time that a snapshot's messages take, in the worker and the keeper."""

Reply = Callable[[commands.WorkerCommand], None]


class Rescuer(Protocol):
    """The host's process that writes snapshots to storage."""

    def prepare(self, attempt: int, hosts: int) -> None:
        """Should the keeper die, this many hosts will rescue this attempt."""

    def rescue(self) -> str | None:
        """Do it now, and wait. Returns what went wrong."""


@dataclass
class SnapshotService:
    """Manages a host's snapshot buffers, for one worker at a time.

    Its own thread does all that is slow, in the order given.
    """

    store: SnapshotStore
    address: Address
    connect: Callable[[Address, SnapshotId, int], RemotePart]
    rescuer: Rescuer | None = None
    in_background: Callable[[Callable[[], None]], None] = in_background
    new_queue: Callable[[], Any] = queue.SimpleQueue
    new_event: Callable[[], Any] = threading.Event

    def __post_init__(self) -> None:
        self.post: Callable[[messages.KeeperMessage, int | None], None] = lambda *_: None
        """Sends the driver a message of an attempt. The keeper sets it."""
        self._rank, self._has_prepared = 0, False
        self._filling: tuple[int, int] | None = None
        """The number and the size of the buffer that the worker has reserved."""
        self._order: commands.CopySnapshot | None = None
        """The copy that waits for its snapshot to be taken."""
        self._fetching: RemotePart | None = None
        self._salvaged = self.new_event()
        self._jobs = self.new_queue()
        self.in_background(self._work)

    def open(self, plan: commands.AttemptPlan, rank: int, room: int) -> None:
        self._rank, self._salvaged = rank, self.new_event()
        self.store.open(plan.attempt, plan.world_size, room, plan.snapshot, plan.copied)
        if self.rescuer:
            self.rescuer.prepare(plan.attempt, plan.world_size)

    def hear(self, message: messages.BufferMessage, reply: Reply) -> None:
        self._jobs.put(lambda: self._serve(message, reply))

    def copy(self, order: commands.CopySnapshot) -> None:
        """Begin a round of copying, in place of any that is under way."""

        def begin() -> None:
            self._stop_copying()
            self._order = order
            self._copy_if_taken()

        self._jobs.put(begin)

    def salvage(self, order: commands.Salvage, tell_worker: Reply) -> None:
        tell_worker(order)
        self._salvaged.wait(SALVAGE_SECONDS)
        if filling := self._filling:
            self._salvaged.wait(SALVAGE_SECONDS + filling[1] / SALVAGE_BYTES_PER_SECOND)

    def close(self) -> tuple[Part, ...]:
        """The worker is gone. Returns the parts that are held, once its last one is among them."""
        done = self.new_event()

        def finish() -> None:
            self.store.close()
            self._stop_copying()
            if self._filling:
                self.store.release(self._filling[0])
            self._filling = None
            done.set()

        self._jobs.put(finish)
        done.wait()
        return self.store.parts

    def rescue(self, order: commands.Rescue) -> None:
        def write() -> None:
            assert self.rescuer
            self.rescuer.prepare(order.attempt, order.hosts)
            self.post(messages.Rescued(self.rescuer.rescue()), order.attempt)

        self.in_background(write)

    def _work(self) -> None:
        while True:
            job = self._jobs.get()
            try:
                job()
            except Exception as error:
                self.post(messages.HostLost("crash", f"The keeper failed: {error!r}"), None)

    def _serve(self, message: messages.BufferMessage, reply: Reply) -> None:
        match message:
            case messages.ReserveBuffer(request, size):
                self._filling = self.store.reserve(size), size
                reply(commands.BufferAnswer(request, self._filling[0]))
                if not self._has_prepared:
                    self._has_prepared = True
                    self._prepare_buffers(size)
            case messages.BufferFilled():
                self._seal(message)
            case messages.LendBuffer(number):
                self.store.lend(number)
            case messages.SalvageDone():
                self._salvaged.set()
            case _:
                assert_never(message)

    def _prepare_buffers(self, size: int) -> None:
        """Fault the pages in beside training, which would otherwise wait for each new buffer."""
        empty = [buffer for buffer in self.store.buffers[: self.store.usual] if not buffer.size]
        for buffer in empty:
            buffer.fit(size)

        def touch() -> None:
            for buffer in empty:
                buffer.view()

        self.in_background(touch)

    def _seal(self, filled: messages.BufferFilled) -> None:
        if (attempt := self.store.attempt) is None:
            return
        part = Part(SnapshotId(attempt, filled.step, filled.is_salvaged), self._rank, filled.parts)
        self.store.seal(filled.number, Label(part, tuple(filled.spans)))
        self._filling, background = None, filled.background + MESSAGE_SECONDS
        if filled.parts and not filled.is_salvaged:
            stored = messages.SnapshotStored(filled.step, filled.blocked, background, filled.share)
            self.post(stored, attempt)
            self._copy_if_taken()

    # The neighbour's part

    def _copy_if_taken(self) -> None:
        if (order := self._order) and (snapshot := self.store.start_copying(order.earliest)):
            self._order = None
            self._fetching = remote = self.connect(order.address, snapshot, order.rank)
            self.in_background(lambda: self._fetch(remote, order, snapshot))

    def _stop_copying(self) -> None:
        self._order = None
        if self._fetching:
            self._fetching.interrupt()

    def _fetch(
        self, remote: RemotePart, order: commands.CopySnapshot, snapshot: SnapshotId
    ) -> None:
        try:
            with contextlib.closing(remote):
                seconds = self._receive(remote, snapshot, order.rank)
            report = messages.SnapshotCopied(order.round, snapshot if seconds else None, seconds)
        except OSError as error:
            host, port = order.address
            report = messages.SnapshotCopied(order.round, None, 0, f"{host}:{port}: {error}")
        self.post(report, snapshot.attempt)

    def _receive(self, remote: RemotePart, snapshot: SnapshotId, rank: int) -> float:
        """Copy a neighbour's part into a buffer.

        Returns the processor seconds that it took; 0 if the neighbour has lost or overwritten it.
        """
        label = remote.open()
        if not label or label.part[:2] != (snapshot, rank) or remote is not self._fetching:
            return 0
        number = self.store.reserve(max(label.size, 1))
        try:
            # The time of the whole process includes that of serving the other neighbour.
            data, began = self.store.buffers[number].view(), time.process_time()
            remote.read_into([(0, data[: label.size])])
            is_sound = is_intact(data, label.spans)
        except OSError:
            self.store.release(number)
            raise
        if not is_sound:
            self.store.release(number)
            return 0
        self.store.seal(number, label._replace(part=label.part._replace(is_copy=True)))
        return max(time.process_time() - began, 1e-9)
