"""Sorts a worker's output: what the user wrote goes to the driver, and libraries' to a file."""

import faulthandler
import io
import logging
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from loguru import logger

from raytrain.protocol.messages import Printed

_LIBRARIES = (
    *("absl", "jax", "orbax", "ray", "grain", "asyncio"),
    *("botocore", "aiobotocore", "s3fs", "gcsfs"),
)


def divert_output(file: Path) -> None:
    """Send all that is written to the process's own streams, a crash's stacks too, to `file`."""
    descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    faulthandler.enable(descriptor)


class LineBuffer:
    """Collects the text that is written to a stream into whole lines."""

    def __init__(self) -> None:
        self._partial, self._lock = "", threading.RLock()

    def add(self, text: str) -> str | None:
        """The lines that `text` completes, without the last newline."""
        with self._lock:
            lines, newline, partial = (self._partial + text).rpartition("\n")
            # Of a line that redraws itself, only the last state matters.
            self._partial = partial[partial.rfind("\r") + 1 :]
        states = (line.rstrip("\r").rpartition("\r")[2] for line in lines.split("\n"))
        return "\n".join(states) if newline else None


class _Lines(io.TextIOBase):
    """Stands in for `sys.stdout`, and sends whole lines to the driver."""

    encoding = "utf-8"

    def __init__(self, send: Callable[[Printed], None], original: Any) -> None:
        self._send, self._original, self._lines = send, original, LineBuffer()
        self.buffer = getattr(original, "buffer", None)

    def write(self, text: str) -> int:
        if (lines := self._lines.add(text)) is not None:
            self._send(Printed(lines))
        return len(text)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._original.fileno()


def forward_output(send: Callable[[Printed], None], rank: int) -> None:
    """Forward `print`, warnings and logs. Of raytrain's own notes, only rank 0's are shown."""
    file = sys.stderr

    def sink(message: Any) -> None:
        record = message.record
        own_note = record["level"].no < logging.WARNING and record["name"].startswith("raytrain")
        if record["level"].no < logging.INFO or (own_note and rank):
            file.write(f"{record['time']:%H:%M:%S} [rank {rank}] {message}")
        else:
            send(Printed(message.rstrip("\n"), record["level"].name))

    class Standard(logging.StreamHandler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.name.startswith(_LIBRARIES):
                super().emit(record)
            else:
                send(Printed(self.format(record), record.levelname))

    logger.remove()
    logger.add(sink, format="{message}", diagnose=False)
    logging.root.handlers[:] = [Standard(file)]
    sys.stdout, sys.stderr = _Lines(send, sys.stdout), _Lines(send, sys.stderr)
