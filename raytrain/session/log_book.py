"""Keeps a launch's output, within bounds, and writes it to the run folder."""

import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime

from raytrain.records.formatting import printable
from raytrain.redaction import without_keys
from raytrain.run import logs
from raytrain.storage.location import Location, in_parallel

LOG_BYTES = 2**20
"""The most of the driver's log, and of rank 0's. The other ranks share `SHARED_BYTES`."""
SHARED_BYTES, LEAST_BYTES = 8 * 2**20, 2**15
LINE_CHARACTERS = 2000
FILES_AT_ONCE = 18
"""The logs that one update writes: the driver's, rank 0's, and those that have waited longest."""
KEPT_LAUNCHES = 20


class _Log:
    """One process's lines. The oldest give way, but ordinary lines never push out a fault's."""

    def __init__(self, limit: int) -> None:
        self._limits = {False: limit * 3 // 4 - 100, True: limit // 4}
        self._lines: dict[bool, deque[bytes]] = {False: deque(), True: deque()}
        self._sizes = {False: 0, True: 0}
        self._first = self._last = self._dropped = 0

    def add(self, text: str, at: float, is_fault: bool) -> bytes:
        self._last = max(self._last + 1, round(at * 1e6))
        self._first = self._first or self._last
        if len(text) > LINE_CHARACTERS:
            text = f"{text[:LINE_CHARACTERS]} ... ({len(text):,} characters)"
        lines, line = self._lines[is_fault], logs.stamped(self._last, text)
        lines.append(line)
        self._sizes[is_fault] += len(line)
        while self._sizes[is_fault] > self._limits[is_fault]:
            self._sizes[is_fault] -= len(lines.popleft())
            self._dropped += 1
        return line

    def content(self) -> bytes:
        note = logs.stamped(self._first - 1, "(Earlier lines were dropped, to bound this log.)")
        return b"".join(
            [note] * bool(self._dropped) + sorted([*self._lines[False], *self._lines[True]])
        )


class LogBook:
    """The logs of one launch. Any thread may `add`, which never waits for storage."""

    def __init__(self, run: Location, hosts: int, write: Callable[[Location, bytes], None]) -> None:
        self.name = f"{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}"
        self._run, self._write = run, write
        self._share = min(max(SHARED_BYTES // hosts, LEAST_BYTES), LOG_BYTES)
        self._logs: dict[int | None, _Log] = {}
        self._changed: dict[int | None, None] = {}
        """Whose logs are unwritten, in the order in which they became so."""
        self._lock = threading.RLock()

    def add(
        self, rank: int | None, text: str, at: float | None = None, *, is_fault: bool = False
    ) -> bytes:
        """Keep what a rank, or for None the driver, wrote. Returns it as it will be stored."""
        lines = printable(without_keys(text)).removesuffix("\n").split("\n")
        with self._lock:
            if (log := self._logs.get(rank)) is None:
                log = self._logs[rank] = _Log(self._share if rank else LOG_BYTES)
            self._changed[rank] = None
            return b"".join(log.add(line, at or time.time(), is_fault) for line in lines)

    def update(self, *, is_last: bool = False) -> None:
        """Write the logs that have changed. With many ranks, they take turns until the end."""
        with self._lock:
            due = sorted(self._changed, key=bool)[: None if is_last else FILES_AT_ONCE]
        in_parallel(self._store, due)

    def _store(self, rank: int | None) -> None:
        with self._lock:
            content = self._logs[rank].content()
            self._changed.pop(rank, None)
        try:
            self._write(self._run / "logs" / self.name / logs.file_name(rank), content)
        except Exception:
            self._changed[rank] = None
            raise

    def tidy(self) -> None:
        """Store the last words that this machine holds, and delete the logs of old launches."""
        on_disk, stored = logs.folder_on_disk(self._run), self._run / "logs"
        for launch in on_disk.list() if on_disk != stored else ():
            if launch != self.name and (file := on_disk / launch / logs.LAST_WORDS).exists():
                (stored / launch / file.name).write_bytes(file.read_bytes())
                file.parent.delete()
        # Folders without microseconds in their names are of release 0.1.0, which kept them all.
        ours = [name for name in stored.list() if logs.LAUNCH.fullmatch(name) and "." in name]
        for folder in (stored / launch for launch in ours[:-KEPT_LAUNCHES]):
            names = folder.list()
            written = list(filter(logs.FILE.fullmatch, names))
            for place in [folder] if written == names else [folder / name for name in written]:
                place.delete()
