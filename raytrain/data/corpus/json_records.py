"""Records from JSON Lines, and from a JSON array of any size."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from raytrain.data.corpus.opening import Span, open_stored, open_text
from raytrain.data.corpus.record import Place, ReadOptions, Record, too_large
from raytrain.data.files import DataFile
from raytrain.errors import ConfigError

_FORM = (
    "JSON data is one whole object on each line, or one array of objects. If the file is "
    "something else, set format to text or csv."
)
_BLOCK = 1 << 20
_DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"\s*")
# A value that the end of a block has cut fails this near to that end, unless it is a string.
_LONGEST_WORD = 16


def read_lines(file: DataFile, options: ReadOptions, span: Span | None = None) -> Iterator[Record]:
    """The records of a JSON Lines file. With a `span` of bytes, only lines that begin in it."""
    if span:
        span = (_line_start(file, span[0], options), _line_start(file, span[1], options))
    skipped, limit = span and (0, span[0]), options.max_record_size
    with open_text(file, options.encoding, span) as text:
        for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
            place = Place(file, "line", number, skipped)
            if len(line) > limit and line[-1] != "\n":
                raise too_large(place, options)
            # Joining files with `cat` leaves their byte order marks in the middle.
            if line := line.lstrip("\ufeff").strip():
                try:
                    record = _DECODER.decode(line)
                except (ValueError, RecursionError) as error:
                    raise _invalid(place, error, getattr(error, "colno", None)) from None
                yield place, _as_record(record, place)


def _line_start(file: DataFile, offset: int, options: ReadOptions) -> int:
    """The first place at or after `offset` where a line begins."""
    if offset in (0, file.size):
        return offset
    with open_stored(file, (offset - 1, file.size)) as stored:
        while block := stored.read1():
            if found := re.search(rb"\r\n?|\n", block):
                is_cut = found[0] == b"\r" and found.end() == len(block)
                end = offset - 1 + stored.tell() - len(block) + found.end()
                return end + (is_cut and stored.read(1) == b"\n")
            if stored.tell() > 4 * options.max_record_size:  # A character has up to four bytes.
                raise too_large(Place(file, "line", 1, (0, offset - 1)), options)
    return file.size


def read_array(file: DataFile, options: ReadOptions) -> Iterator[Record]:
    """The records of a file that is one JSON array, without holding all of it in memory."""
    with open_text(file, options.encoding) as text:
        window = _Window(file, text, options)
        window.take("[")
        if is_over := window.peek() == "]":
            window.take("]")
        while not is_over:
            place, record = window.value()
            yield place, _as_record(record, place)
            is_over = window.take(",]") == "]"
        window.take("")


class _Window:
    """Moves through a JSON text, and holds about one value of it."""

    def __init__(self, file: DataFile, text: IO[str], options: ReadOptions) -> None:
        self._file, self._text, self._options = file, text, options
        self._held, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            self._move(_SPACE.match(self._held, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._held) or not self._read_more():
                return self._held[self._at : self._at + 1]

    def take(self, allowed: str) -> str:
        """Consume and return one of these characters. Given none, expect the end of the text."""
        if (found := self.peek()) not in ([*allowed] or [""]):
            problem = f"'{found}' is unexpected" if found else "the file is cut short"
            raise ConfigError(f"{self._place()}, is not valid JSON ({problem}). {_FORM}")
        self._move(self._at + len(found))
        return found

    def value(self) -> tuple[Place, Any]:
        """Consume the next JSON value, and return it with its place."""
        self.peek()
        place, limit = self._place(), self._options.max_record_size
        while True:
            try:
                value, end = _DECODER.raw_decode(self._held, self._at)
            except json.JSONDecodeError as error:
                is_open = error.msg.startswith("Unterminated")
                if is_open or error.pos > len(self._held) - _LONGEST_WORD:
                    if len(self._held) - self._at > limit:
                        raise too_large(place, self._options) from None
                    if self._read_more():
                        continue
                self._move(error.pos)
                raise _invalid(self._place(), error, None) from None
            except (ValueError, RecursionError) as error:
                raise _invalid(place, error, None) from None
            if end - self._at > limit:
                raise too_large(place, self._options)
            self._move(end)
            return place, value

    def _place(self) -> Place:
        return Place(self._file, "line", self._line)

    def _move(self, to: int) -> None:
        self._line += self._held.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        held = len(self._held) - self._at
        room = self._options.max_record_size + 1 - held
        if more := self._text.read(max(_BLOCK, min(held, room))):
            self._held, self._at = self._held[self._at :] + more, 0
        return bool(more)


def _invalid(place: Place, error: Exception, column: int | None) -> ConfigError:
    if not isinstance(error, json.JSONDecodeError):  # Too many digits, or too deep.
        return ConfigError(f"{place}, cannot be read ({error}).")
    reason = error.msg.removesuffix(" starting at") + f", column {column}" * bool(column)
    return ConfigError(f"{place}, is not valid JSON ({reason}). {_FORM}")


def _as_record(value: Any, place: Place) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ConfigError(f"{place}, holds a {type(value).__name__}. {_FORM}")
    return value
