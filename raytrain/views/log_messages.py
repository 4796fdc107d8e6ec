"""Where the messages of loguru go: to standard error, unless a launch is showing them."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from loguru import logger

from raytrain.records.formatting import printable

Show = Callable[[str, str], None]
"""Takes a message's level and its text."""


class _Default:
    """The handler for standard error. It gets a new id each time that it is put back."""

    handler = 0
    add: Callable[[], int] = staticmethod(lambda: logger.add(sys.stderr))


def with_level(level: str, text: str) -> str:
    return text if level == "INFO" else f"{level.lower()}: {text}"


def show_log_plainly() -> None:
    """For the command line: show each message without its time and its place in the source."""
    _remove(_Default.handler)
    _Default.add = partial(_add, lambda *said: print(printable(with_level(*said)), file=sys.stderr))
    _Default.handler = _Default.add()


@contextlib.contextmanager
def showing_log(show: Show) -> Iterator[None]:
    """Give the messages to `show` in place of standard error. The user's own handlers stay."""
    had_default, handler = _remove(_Default.handler), _add(show)
    try:
        yield
    finally:
        _remove(handler)
        if had_default:
            _Default.handler = _Default.add()


def _add(show: Show) -> int:
    def sink(message: Any) -> None:
        show(message.record["level"].name, message.rstrip("\n"))

    return logger.add(sink, level="INFO", format="{message}", diagnose=False)


def _remove(handler: int) -> bool:
    """Remove one of loguru's handlers, and say whether it was still there."""
    with contextlib.suppress(ValueError):
        logger.remove(handler)
        return True
    return False
