"""Writes a run's records, from a thread of its own. The holder of the lease is the only writer."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from loguru import logger

from raytrain.errors import LeaseLost, StorageError, StorageTimeout, StorageUnavailable
from raytrain.records.encoding import FORMAT, LogWriter, plain, to_json
from raytrain.records.history import summary_file
from raytrain.records.summary import Summary, load_summary
from raytrain.redaction import without_keys
from raytrain.storage import outages
from raytrain.storage.location import Location

LOCAL_PERIOD = 1.0
BUCKET_PERIOD = 5.0
FLUSH_TIMEOUT = 120.0
TIMINGS_PERIOD = 60.0
"""Seconds between stored timings. They only serve to rebuild a damaged summary."""

_TURNING_POINTS = ("waiting", "attempt", "incident", "end")
"""Events before which the latest timings are stored, whether or not they are due."""


class Recorder:
    """Writes a launch's events and metrics, which any thread may give it.

    Only `flush` and `close` wait for storage. `lease` is the number of the launch's lease.
    """

    def __init__(self, run: Location, lease: int = 0) -> None:
        self._run, self._lease = run, lease
        # Read now, so that a newer format is refused on the caller's thread.
        self._first_summary = load_summary(run)
        self._files: _Files | None = None
        self._queue: deque[Callable[[_Files], None]] = deque()
        self._flushes: deque[Future[None]] = deque()
        self._wake = threading.Event()
        self._used = self._stopping = self._failing = False
        self._thread = threading.Thread(target=self._work, name="recorder", daemon=True)
        self._thread.start()

    def event(self, kind: str, /, **fields: Any) -> None:
        """Record that something happened, now unless `time` is given."""
        event = {"event": kind, "time": time.time(), **plain(fields)}
        event = {k: without_keys(v) if isinstance(v, str) else v for k, v in event.items()}
        event["event"] = kind
        if kind == "launch":
            event["format"] = FORMAT
        self._put(partial(_Files.event, event=event))
        if kind == "launch":
            self._wake.set()

    def metrics(self, step: int, values: Mapping[str, Any]) -> None:
        """Add numbers and text to a step's record."""
        record = {"step": step, **values}
        record["step"] = int(step)
        self._put(partial(_Files.metrics, record=record))

    def rewind(self, step: int) -> None:
        """Void the history after `step`."""
        self._put(lambda files: files.metrics_log.rewind(int(step)))

    def flush(self) -> None:
        """Wait until all that was recorded is in storage. Raises StorageError."""
        if not self._thread.is_alive():
            return
        done: Future[None] = Future()
        self._flushes.append(done)
        self._wake.set()
        deadline = outages.clock() + FLUSH_TIMEOUT
        while not wait([done], deadline - outages.clock()).done:
            if outages.clock() >= deadline:
                raise StorageError(
                    f"Writing the records in {self._run} took over {FLUSH_TIMEOUT:.0f} s."
                )
        done.result()

    def summary(self) -> Summary:
        """A copy of the summary that was last written, or that is being written now."""
        latest = self._files and self._files.latest_summary
        return Summary.model_validate(latest or self._first_summary.model_dump())

    def close(self) -> bool:
        """Write what is left, and say whether that worked.

        A failure is only logged, so that it cannot hide how a run ended.
        """
        try:
            self.flush()
        except StorageError as error:
            logger.error("The run's last records are lost: {}", error)
            return False
        finally:
            self._stop(timeout=1.0)
        return True

    def abandon(self) -> None:
        """Write nothing more: the folder has another writer now."""
        self._stop(timeout=1.0)

    def discard(self) -> None:
        """Write nothing more, and delete this launch's events and metrics. Raises StorageError."""
        self._stop(timeout=FLUSH_TIMEOUT)
        if self._files is not None:
            self._files.events_log.remove_written()
            self._files.metrics_log.remove_written()

    def _put(self, change: Callable[["_Files"], None]) -> None:
        self._used = True
        self._queue.append(change)

    def _stop(self, timeout: float) -> None:
        self._stopping = True
        self._wake.set()
        self._thread.join(timeout)

    def _work(self) -> None:
        while True:
            self._wake.wait(LOCAL_PERIOD if self._run.is_local else BUCKET_PERIOD)
            self._wake.clear()
            waiting = self._take_flushes()
            stopping = self._stopping
            error = StorageError("The run's records are closed.") if stopping else self._write()
            if isinstance(error, StorageTimeout | StorageUnavailable):
                waiting += self._take_flushes()  # They have waited for the same outage.
            for done in waiting:
                done.set_exception(error) if error else done.set_result(None)
            if stopping:
                return

    def _take_flushes(self) -> list[Future[None]]:
        return [self._flushes.popleft() for _ in range(len(self._flushes))]

    def _write(self) -> StorageError | None:
        if not self._used:
            return None
        try:
            files = self._files = self._files or _Files(self._run, self._lease)
            for _ in range(len(self._queue)):
                try:
                    self._queue.popleft()(files)
                except Exception as error:
                    logger.warning("A malformed record was left out: {!r}", error)
            files.write()
        except Exception as error:
            if not self._failing and not isinstance(error, LeaseLost):
                logger.warning(
                    "The run's records are kept in memory until storage works: {}", error
                )
            self._failing = True
            kind = type(error) if isinstance(error, StorageError) else StorageError
            return kind(f"Could not write the records in {self._run}: {error}")
        self._failing = False
        return None


class _Files:
    """The logs and the summary. Only the recorder's thread touches them."""

    def __init__(self, run: Location, lease: int) -> None:
        self._run = run
        self._summary = load_summary(run)
        self.events_log = LogWriter(run / "records" / "events", lease)
        self.metrics_log = LogWriter(run / "records" / "metrics", lease)
        self._launched = False
        self._timings: Mapping[str, Any] | None = None
        self._timings_due = 0.0
        self.latest_summary: dict[str, Any] | None = None
        """A copy that other threads may read."""

    def event(self, event: Mapping[str, Any]) -> None:
        kind = event["event"]
        self._launched |= kind == "launch"
        self._summary.apply(event)
        if kind == "timings" and event["time"] < self._timings_due:
            self._timings = event
        elif kind == "timings":
            self.events_log.append(event)
            self._timings, self._timings_due = None, event["time"] + TIMINGS_PERIOD
        elif kind != "progress":
            if kind in _TURNING_POINTS:
                if self._timings:
                    self.events_log.append(self._timings)
                self._timings, self._timings_due = None, 0.0
            self.events_log.append(event)

    def metrics(self, record: Mapping[str, Any]) -> None:
        self.metrics_log.append(record)
        self._summary.log(record)

    def write(self) -> None:
        if self._launched:
            self._summary.touch(time.time())
        self.latest_summary = self._summary.model_dump()
        self.metrics_log.write()
        self.events_log.write()
        summary_file(self._run).write_bytes(to_json(self.latest_summary).encode())
