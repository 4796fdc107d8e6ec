"""Passes what happens in a run on to its records, the console and the trackers."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Protocol

from raytrain.config.root import Config
from raytrain.records.recorder import Recorder
from raytrain.session.log_book import LogBook
from raytrain.storage.location import Location
from raytrain.trackers.feed import Feed, Tracker
from raytrain.trackers.tensorboard import EventFiles
from raytrain.trackers.wandb import WandbRun
from raytrain.views.console import Console
from raytrain.views.log_messages import showing_log, with_level

_TRACKERS: dict[str, tuple[str, Callable[[Config], Tracker]]] = {
    "tensorboard": ("TensorBoard", EventFiles),
    "wandb": ("W&B", WandbRun),
}


class Listener(Protocol):
    """Is told of a run's metrics and events. It must not wait for anything."""

    def metrics(self, step: int, values: Mapping[str, Any]) -> None: ...
    def event(self, kind: str, fields: Mapping[str, Any]) -> None: ...


class Reporter:
    """Any thread may report. Nothing here waits for storage or a tracker, but `close_trackers`."""

    recorder: Recorder
    """The session sets it once it holds the lease, before the first event."""

    def __init__(self, config: Config, logs: LogBook) -> None:
        self._config, self._logs = config, logs
        self._keep_own: Callable[[str], object] = partial(logs.add, None)
        self.console = Console(keep=self._keep_own)
        self._listeners: list[Listener] = []
        self._feeds: dict[str, Feed] = {}
        self.storage_waits: dict[int | None, str] = {}
        """Why each rank is waiting for storage; under None, why the driver is."""
        self._waits_lock = threading.Lock()
        self._warnings: deque[tuple[int | None, str]] = deque(maxlen=20)

    def event(self, event: str, /, **fields: Any) -> None:
        if event != "progress":
            self.recorder.event(event, **fields)
        self.console.show(event, fields)
        for listener in self._listeners:
            listener.event(event, fields)

    def metrics(self, step: int, values: Mapping[str, Any]) -> None:
        self.recorder.metrics(step, values)
        for listener in self._listeners:
            listener.metrics(step, values)

    def print(self, text: str) -> None:
        """Show a line of the driver's."""
        self._logs.add(None, text)
        self.console.print(text)

    def printed(self, rank: int, text: str, at: float) -> None:
        """Show what a rank has printed."""
        self._logs.add(rank, text, at)
        self.console.print(f"[rank {rank}] {text}" if rank else text)

    def log(self, level: str, rank: int | None, text: str, at: float | None = None) -> None:
        """Show a rank's log message, or the driver's. A warning of many ranks is shown once."""
        line = with_level(level, text)
        self._keep_own(line) if rank is None else self._logs.add(rank, line, at)
        if level != "INFO" and rank is not None:
            if any(said == text and by != rank for by, said in self._warnings):
                return
            self._warnings.append((rank, text))
        source = "driver" if rank is None else f"rank {rank}"
        self.console.print(f"[{source}] {line}")

    @contextlib.contextmanager
    def keeping_own_log(self, keep: Callable[[str], None]) -> Iterator[None]:
        """Give this process's log messages to `keep`, and not to the driver's log."""
        before, self._keep_own = self._keep_own, keep
        try:
            yield
        finally:
            self._keep_own = before

    def storage_wait(self, rank: int | None, reason: str | None) -> None:
        """Note why a rank waits for storage, or None when it stops. The oldest wait is reported."""
        with self._waits_lock:
            waits = self.storage_waits
            before = next(iter(waits.values()), None)
            if reason:
                waits[rank] = reason if rank is None else f"Rank {rank}: {reason}"
            else:
                waits.pop(rank, None)
            if (oldest := next(iter(waits.values()), None)) != before:
                self.event("storage_wait", reason=oldest)

    @contextlib.contextmanager
    def showing_log(self) -> Iterator[None]:
        """Show the driver's own log on the console, in place of loguru's default handler."""
        with (
            showing_log(lambda level, text: self.log(level, None, text)),
            contextlib.closing(self.console),
        ):
            yield

    @contextlib.contextmanager
    def telling(self, listener: Listener) -> Iterator[None]:
        self._listeners = [*self._listeners, listener]
        try:
            yield
        finally:
            self._listeners = [each for each in self._listeners if each is not listener]

    def use_tracker(self, name: str, step: int) -> None:
        """Feed a tracker from `step` until the launch ends, unless it is being fed already."""
        if name not in self._feeds:
            (title, connect), run = _TRACKERS[name], Location(self._config.job.run_dir)
            feed = Feed(title, partial(connect, self._config), run, step, self.recorder.flush)
            self._feeds[name], self._listeners = feed, [*self._listeners, feed]

    def close_trackers(self, seconds: float) -> None:
        """Wait up to `seconds` for each to take its last records."""
        while self._feeds:
            self._feeds.popitem()[1].close(seconds)
