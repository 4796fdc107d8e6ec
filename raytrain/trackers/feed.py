"""Feeds one tracker from a thread of its own, and fills any gap from the run's history."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from loguru import logger

from raytrain.errors import ConfigError, LeaseLost
from raytrain.records.history import read_metrics
from raytrain.records.media import is_image_path
from raytrain.storage import fence
from raytrain.storage.location import Location

PERIOD = 1.0
RETRY_SECONDS = 30.0
MAX_BACKLOG = 1000
"""Records kept for a slow tracker. Beyond that, it reads them from the run's history later."""

Values = dict[str, float | str | bytes]
"""Numbers, text, and images as PNG."""


class Tracker(Protocol):
    """A connection to a tracker. It is given steps in order, and each value once."""

    def resume(self, step: int) -> int:
        """Forget the steps after `step` if possible, and return the first step that is needed."""

    def write(self, step: int, values: Values, timestamp: float) -> None: ...
    def flush(self) -> None: ...
    def close(self) -> None: ...


class _Gap(NamedTuple):
    """Stands in the queue for the records up to step `last`, which the history has."""

    last: int
    rewound_to: int | None


class Feed:
    """Passes the driver's metrics to one tracker, through a queue, so that no caller waits."""

    def __init__(
        self,
        title: str,
        connect: Callable[[], Tracker],
        run: Location,
        step: int,
        flush_history: Callable[[], None],
    ) -> None:
        """Training goes on from `step`. A ConfigError from `connect` turns the tracker off."""
        self._title, self._connect = title, connect
        self._run, self._flush_history = run, flush_history
        self._queue: deque[dict[str, Any] | _Gap] = deque()
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._taken = step
        """The last step taken off the queue."""
        self._step = 0
        self._names: set[str] = set()
        """The values that the tracker has of `_step`, the last step that it was given."""
        self._thread = threading.Thread(target=self._work, name="tracker", daemon=True)
        self._thread.start()

    def metrics(self, step: int, values: Mapping[str, Any]) -> None:
        with self._lock:
            last = self._queue[-1] if self._queue else None
            if isinstance(last, dict) and last["step"] == step:
                last.update(values)
            elif len(self._queue) < MAX_BACKLOG:
                self._queue.append({"perf/time": time.time(), **values, "step": step})
            else:
                self._replace_queue(step, None)

    def event(self, kind: str, fields: Mapping[str, Any]) -> None:
        if kind == "restored":
            with self._lock:
                self._replace_queue(fields["step"], fields["step"])

    def close(self, seconds: float) -> None:
        """Give the tracker this long to take what is left."""
        self._closing.set()
        self._thread.join(seconds)
        if self._thread.is_alive():
            logger.warning("{} is still behind. The run folder has every metric.", self._title)

    def _replace_queue(self, last: int, rewound_to: int | None) -> None:
        gaps = [_Gap(last, rewound_to), *(item for item in self._queue if isinstance(item, _Gap))]
        rewinds = [gap.rewound_to for gap in gaps if gap.rewound_to is not None]
        self._queue = deque([_Gap(last, min(rewinds, default=None))])

    def _work(self) -> None:
        warned = False
        while True:
            last_try = self._closing.is_set()
            try:
                return self._serve()
            except LeaseLost:
                return
            except ConfigError as error:
                logger.warning("{} is off. {}", self._title, error)
                return
            except Exception as error:
                if last_try or not warned:
                    outlook = "is incomplete" if last_try else "will catch up later"
                    logger.warning("{} failed, and {}: {}", self._title, outlook, error)
                warned = True
            if last_try:
                return
            self._closing.wait(RETRY_SECONDS)

    def _serve(self) -> None:
        tracker = self._connect()
        try:
            self._step, self._names = tracker.resume(self._taken), set()
            self._catch_up(tracker)
            while True:
                closing = self._closing.is_set()
                for _ in range(len(self._queue)):
                    self._take_next(tracker)
                tracker.flush()
                if closing:
                    return
                self._closing.wait(PERIOD)
        finally:
            tracker.close()

    def _take_next(self, tracker: Tracker) -> None:
        with self._lock:
            item = self._queue.popleft() if self._queue else None
        if isinstance(item, _Gap):
            if item.rewound_to is not None and item.rewound_to < self._step:
                self._taken = item.rewound_to  # Where to resume, should the tracker fail here.
                self._step, self._names = tracker.resume(item.rewound_to), set()
            self._taken = item.last
            self._catch_up(tracker)
        elif item:
            self._taken = max(self._taken, item["step"])
            self._send(tracker, item)

    def _catch_up(self, tracker: Tracker) -> None:
        if self._step > self._taken:
            return
        self._flush_history()
        for record in read_metrics(self._run, after=self._step - 1):
            if record["step"] > self._taken:
                break
            self._send(tracker, record)

    def _send(self, tracker: Tracker, record: Mapping[str, Any]) -> None:
        step = record["step"]
        if step < self._step:
            return
        if step > self._step:
            self._step, self._names = step, set()
        values: Values = {}
        for name in sorted(record.keys() - self._names - {"step", "perf/time"}):
            value = record[name]
            if is_image_path(value):
                try:
                    values[name] = (self._run / value).read_bytes()
                except FileNotFoundError:
                    continue
            else:
                values[name] = value if isinstance(value, str) else float(value)
        self._names.update(values)
        if values:
            logged_at = record.get("perf/time")
            fence.check(self._run.url)  # A tracker may write past `Location`, or to a server.
            tracker.write(step, values, logged_at if isinstance(logged_at, float) else time.time())
