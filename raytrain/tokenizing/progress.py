"""Says how far the tokenizing is, in plain lines that also read well in a job's log."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from raytrain.errors import RaytrainError
from raytrain.records.formatting import duration
from raytrain.tokenizing.plan import Job, Part
from raytrain.tokenizing.receipts import Receipt

LINE_SECONDS = 5.0
_WATCHED_PARTS = 32
_LONG_PART_BYTES = 16 << 20


class _Done(NamedTuple):
    """The finished parts, their bytes, and all the tokens that are written."""

    parts: int
    size: int
    tokens: int


class Progress:
    """A context that writes a line every few seconds. `receipts` has the newest of each part."""

    def __init__(
        self, job: Job, parts: Sequence[Part], receipts: list[Receipt], say: Callable[[str], None]
    ) -> None:
        self._job, self._parts, self.receipts, self._say = job, parts, receipts, say
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="progress", daemon=True)

    def __enter__(self) -> Self:
        self._began, self._before = time.monotonic(), self._done()
        self._thread.start()
        return self

    def __exit__(self, error: object, *details: object) -> None:
        self._closed.set()
        self._thread.join()
        if error is None:
            self._say(self.line())

    def update(self, part: Part, receipt: Receipt) -> None:
        with self._lock:
            if receipt.rounds > self.receipts[part.number].rounds:
                self.receipts[part.number] = receipt

    def line(self) -> str:
        parts, size, tokens = self._done()
        total, seconds = sum(part.size for part in self._parts), time.monotonic() - self._began
        records = sum(receipt.counts.get("records", 0) for receipt in self.receipts)
        line = (
            f"{size / max(total, 1):4.0%}  {parts:,} of {len(self._parts):,} parts  "
            f"{records:,} records  {tokens:,} tokens"
        )
        if written := tokens - self._before.tokens:
            line += f"  {written / seconds:,.0f} a second"
        if self._before.size < size < total:
            line += f"  {duration(seconds * (total - size) / (size - self._before.size))} left"
        return line

    def _done(self) -> _Done:
        sizes = [part.size for part in self._parts if self.receipts[part.number].is_done]
        return _Done(len(sizes), sum(sizes), sum(receipt.tokens for receipt in self.receipts))

    def _watch(self) -> None:
        while not self._closed.wait(LINE_SECONDS):
            # A task answers only at its end, and one large compressed file may take it an hour.
            waiting = [part for part in self._parts if not self.receipts[part.number].is_done]
            with contextlib.suppress(RaytrainError):
                for part in [p for p in waiting if p.size > _LONG_PART_BYTES][:_WATCHED_PARTS]:
                    self.update(part, Receipt.load(self._job, part))
            self._say(self.line())
