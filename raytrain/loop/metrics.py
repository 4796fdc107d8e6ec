"""The metrics that a loop commits, and the reports of its steps to the driver."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from raytrain.engine.engine import Engine
from raytrain.engine.log import loggable
from raytrain.protocol.messages import StepsDone
from raytrain.trainer.monitor import JOURNAL_SECONDS, RUN_AHEAD


class StepMetrics(Mapping[str, Any]):
    """What one `commit` was given. The first read waits for the device.

    A value that is part of the state reads as absent once the next step has donated it.
    """

    def __init__(self, values: Mapping[str, Any], leaves: list[Any], engine: Engine) -> None:
        self._given, self._engine = values, engine
        # One array shows when the step is done. Most steps donate the state, so a metric is better.
        arrays = (x for each in (values.values(), leaves) for x in each if hasattr(x, "is_ready"))
        self._sentinel: Any = next(arrays, None)
        self._values: dict[str, Any] | None = None

    @property
    def would_wait(self) -> bool:
        sentinel = self._sentinel
        return sentinel is not None and not sentinel.is_deleted() and not sentinel.is_ready()

    def wait(self) -> None:
        if self.would_wait:
            with self._engine.phases.waiting():
                jax.block_until_ready(self._sentinel)
        self._sentinel = None

    def main_value(self) -> float:
        """`loss`, or else the first metric on the devices. A redone step is compared by it."""
        values = (self._given.get("loss"), *filter(_is_on_device, self._given.values()))
        for value in values:
            with contextlib.suppress(TypeError, ValueError, RuntimeError):
                return float(_local(value))
        return math.nan

    def numbers(self) -> dict[str, float]:
        return {name: value for name, value in self.items() if isinstance(value, int | float)}

    def _read(self) -> dict[str, Any]:
        if self._values is None:
            self.wait()
            kept = {
                n: v for n, v in self._given.items() if not (_is_on_device(v) and v.is_deleted())
            }
            self._values = {name: loggable(name, _local(value)) for name, value in kept.items()}
        return self._values

    def __getitem__(self, name: str) -> Any:
        return self._read()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._read())

    def __len__(self) -> int:
        return len(self._read())


def _is_on_device(value: Any) -> bool:
    return isinstance(value, jax.Array)


def _local(value: Any) -> Any:
    return (
        np.asarray(value.addressable_data(0)) if _is_on_device(value) and not value.ndim else value
    )


class Journal:
    """Tells the driver of each step once the devices have done it, and limits the run-ahead."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._unread: deque[tuple[int, StepMetrics]] = deque()
        self._done: list[tuple[int, float, int]] = []
        self._due = 0.0

    def add(self, step: int, metrics: StepMetrics) -> None:
        self._unread.append((step, metrics))

    def keep_up(self, ahead: int = RUN_AHEAD) -> None:
        """Wait until no more than `ahead` steps are queued. With 0, the driver hears of all."""
        unread = self._unread
        while unread and (len(unread) > ahead or not unread[0][1].would_wait):
            step, metrics = unread.popleft()
            metrics.wait()
            if self._engine.rank == 0:
                self._done.append((step, metrics.main_value(), 0))
        if self._done and (not ahead or time.monotonic() >= self._due):
            self._engine.send(StepsDone(self._done))
            self._done, self._due = [], time.monotonic() + JOURNAL_SECONDS
