"""Reads the parts of a source, on lanes: threads that each do their tasks in order.

A stream's shard stays with one lane. With `processes`, each lane hands its tasks to a child.
"""

import functools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

import numpy as np

from raytrain.data.loading import collate
from raytrain.data.loading.shard_reader import Epoch, Position, ShardReader
from raytrain.data.mixture import parts_of

Progress = Callable[[str | None], None]
"""Hears from any thread that long work is getting on, sometimes with a line for the user."""


class Tasks:
    """What a lane can be asked for, done in the process that holds `source`."""

    def __init__(
        self, source: Any, progress: Progress, reading: Callable[[str], None] | None = None
    ) -> None:
        """`reading` is told the name of each example before it is read."""
        self._source, self._progress, self._reading = source, progress, reading
        self._shards: dict[tuple[int, int], ShardReader] = {}

    def do(self, task: str, *arguments: Any) -> Any:
        return getattr(self, task)(*arguments)

    def rows(self, part: int | None, indices: np.ndarray, label: str) -> Any:
        """Examples by index, of one part or of the whole source."""
        source = self._source if part is None else parts_of(self._source)[part].source
        return collate.read(source, indices, label, self._reading)

    def shard(
        self, part: int, shard: int, span: tuple[int, int], seed: int, label: str, saved: Position
    ) -> tuple[Any, int, Position]:
        """`ShardReader.read`. `saved` is where the shard starts, if it is not open yet."""
        if (part, shard) not in self._shards:
            stream = parts_of(self._source)[part].source
            opener = functools.partial(Epoch, stream, shard, seed=seed, label=label)
            self._shards[part, shard] = ShardReader(opener, saved, self._progress, self._reading)
        return self._shards[part, shard].read(*span)

    def close(self) -> None:
        for reader in self._shards.values():
            reader.close()


class TaskRunner(Protocol):
    """`Tasks`, or a child process that holds them."""

    def do(self, task: str, *arguments: Any) -> Any: ...
    def close(self) -> None: ...


class Lanes:
    """`count` threads, each with its own queue of tasks and its own runner from `make`.

    They are daemons, so a read that hangs does not block the exit.
    """

    def __init__(self, make: Callable[[], TaskRunner], count: int) -> None:
        self.count, self._is_closed = count, False
        self._queues: list[queue.SimpleQueue] = [queue.SimpleQueue() for _ in range(count)]
        for todo in self._queues:
            name = "raytrain-lane"
            threading.Thread(target=self._work, args=(make, todo), name=name, daemon=True).start()

    def submit(self, lane: int, *task: Any) -> Future:
        """Queue a task, as the name of a method of `Tasks` and its arguments."""
        outcome: Future = Future()
        self._queues[lane % self.count].put((task, outcome))
        return outcome

    def close(self) -> None:
        self._is_closed = True
        for todo in self._queues:
            todo.put(None)

    def _work(self, make: Callable[[], TaskRunner], todo: queue.SimpleQueue) -> None:
        runner = None
        while (item := todo.get()) is not None:
            task, outcome = item
            if self._is_closed:
                outcome.cancel()
                continue
            try:
                runner = runner or make()
                outcome.set_result(runner.do(*task))
            except BaseException as error:
                outcome.set_exception(error)
        if runner:
            runner.close()
