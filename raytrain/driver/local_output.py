"""Makes this process's output rank 0's log, for a launch with `--local`."""

import contextlib
import faulthandler
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from raytrain.host.output import LineBuffer
from raytrain.run import logs
from raytrain.session.session import Session
from raytrain.views.console import Console

LAST_WORDS_BYTES = 2**16


class _Copying:
    """Stands in for `sys.stdout`. A debugger's prompt shows at once, unless a bar is drawn."""

    def __init__(self, stream: TextIO, console: Console, keep: Callable[[str], None]) -> None:
        self._stream, self._console, self._keep, self._buffer = stream, console, keep, LineBuffer()

    def write(self, text: str) -> int:
        if not (has_bar := self._console.has_bar):
            self._stream.write(text)
        if (lines := self._buffer.add(text)) is not None:
            self._keep(lines)
            if has_bar:
                self._console.print(lines)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def _last_words(file: Path) -> Iterator[Callable[[bytes], None]]:
    """Yields a function that puts lines into a file, which is left only if the process dies."""
    with contextlib.ExitStack() as stack:
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            stack.callback(_remove, file)
            opened = stack.enter_context(file.open("a+b", buffering=0))
        except OSError:  # A cache that cannot be written is no reason not to train.
            yield lambda lines: None
            return
        if not faulthandler.is_enabled():
            faulthandler.enable(opened)
            stack.callback(faulthandler.disable)
        lock = threading.RLock()

        def append(lines: bytes) -> None:
            with lock, contextlib.suppress(OSError, ValueError):
                if opened.tell() + len(lines) > LAST_WORDS_BYTES:
                    newer = (file.read_bytes() + lines)[-LAST_WORDS_BYTES // 2 :]
                    lines = newer.partition(b"\n")[2]
                    opened.truncate(0)
                opened.write(lines)

        yield append


def _remove(file: Path) -> None:
    with contextlib.suppress(OSError):
        file.unlink()
        os.rmdir(file.parent)
        os.rmdir(file.parent.parent)


@contextlib.contextmanager
def as_rank_0(session: Session) -> Iterator[None]:
    """Keep what is printed or logged, and the stacks of a crash."""
    book, reporter, console = session.logs, session.reporter, session.reporter.console
    file = logs.folder_on_disk(session.run) / book.name / logs.LAST_WORDS
    with contextlib.ExitStack() as stack:
        append = stack.enter_context(_last_words(Path(file.url)))

        def keep(text: str) -> None:
            append(book.add(0, text))

        console.catches_prints = False
        stack.enter_context(reporter.keeping_own_log(keep))
        for name in ("stdout", "stderr"):
            copying: Any = _Copying(stream := getattr(sys, name), console, keep)
            setattr(sys, name, copying)
            stack.callback(setattr, sys, name, stream)
            for handler in logging.root.handlers:  # As `logging.basicConfig` in the job made them.
                if isinstance(handler, logging.StreamHandler) and handler.stream is stream:
                    stack.callback(handler.setStream, handler.setStream(copying))
        yield
