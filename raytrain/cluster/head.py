"""Calls Ray's head with a time limit. Ray would wait a minute, and then end the whole process."""

import queue
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from raytrain.clock import in_background
from raytrain.errors import HeadLost

CALL_TIMEOUT_SECONDS = 25
"""Seconds without an answer after which the head counts as dead."""

_T = TypeVar("_T")


class Head:
    """Runs calls to Ray's head one at a time, on a thread that is abandoned if one hangs."""

    def __init__(self, address: str) -> None:
        self.is_lost = False
        self._address = address
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._calls = queue.SimpleQueue()
        in_background(self._work)

    def call(self, function: Callable[[], _T]) -> _T | None:
        """Raises `HeadLost` once. From then on it does nothing, and returns None."""
        if self.is_lost:
            return None
        future: Future[_T] = Future()
        self._calls.put((function, future))
        # A second at a time, so that time for which this process was suspended does not count.
        for _ in range(CALL_TIMEOUT_SECONDS):
            if wait([future], 1).done:
                return future.result()
        self.is_lost = True
        raise HeadLost(
            f"Ray's head at {self._address} has not answered for {CALL_TIMEOUT_SECONDS} s, so the "
            "cluster is gone. Start it again, and launch the same command to resume."
        )

    def close(self) -> None:
        self._calls.put(None)

    def _work(self) -> None:
        while call := self._calls.get():
            function, future = call
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
