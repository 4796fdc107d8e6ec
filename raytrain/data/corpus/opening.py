"""Opens a file as bytes or as text, wherever it is and however it was saved."""

import contextlib
import io
import json
import lzma
import zlib
from collections.abc import Iterator
from typing import IO, Any

from raytrain.data.corpus.compression import decompressor
from raytrain.data.files import DataFile
from raytrain.errors import ConfigError

Span = tuple[int, int]

HEAD_BYTES = 4096
_FIRST_REQUEST, _LARGEST_REQUEST = 64 << 10, 16 << 20


class _Ranges(io.RawIOBase):
    """A span of a file, read by ranges. They grow while the reader goes straight on."""

    def __init__(self, file: DataFile, span: Span) -> None:
        self._file, (self._start, self._end) = file, span
        self._position, self._ahead, self._request = self._start, memoryview(b""), _FIRST_REQUEST

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = (self._start, self._position, self._end)[whence] + offset
        if position != self._position:
            self._position, self._ahead, self._request = position, memoryview(b""), _FIRST_REQUEST
        return position - self._start

    def readinto(self, buffer: Any) -> int:
        if not self._ahead and self._position < self._end:
            end = min(self._position + max(self._request, len(buffer)), self._end)
            self._ahead = memoryview(self._file.read(self._position, end))
            # Large ranges spare a bucket requests. On a disk, small ones stay in the CPU's cache.
            largest = 1 << 20 if self._file.location.is_local else _LARGEST_REQUEST
            self._request = min(4 * self._request, largest)
        size = min(len(buffer), len(self._ahead))
        buffer[:size], self._ahead = self._ahead[:size], self._ahead[size:]
        self._position += size
        return size


def open_stored(file: DataFile, span: Span | None = None) -> io.BufferedReader:
    """The file as it is stored. Each request is retried, so a long read outlives a fault."""
    return io.BufferedReader(_Ranges(file, span or (0, file.size)), _FIRST_REQUEST)


@contextlib.contextmanager
def open_bytes(file: DataFile, span: Span | None = None) -> Iterator[io.BufferedReader]:
    """A file's content, decompressed if it is gzip, bzip2, xz or zstd; or a span of a plain one."""
    with open_stored(file, span) as stored:
        if span or not (decompress := decompressor(stored.peek(10))):
            yield stored
            return
        try:
            with io.BufferedReader(decompress(stored), _FIRST_REQUEST) as content:
                yield content
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if getattr(error, "errno", None):  # From a disk, not from a decompressor.
                raise
            if "too much memory" in str(error):
                raise ConfigError(
                    f"{file} is zstd with a window above 128 MiB. Compress it again without one: "
                    "zstd -dc --long=31 FILE | zstd -o NEW"
                ) from None
            raise ConfigError(f"{file} is damaged or cut short ({error}). Replace it.") from None


@contextlib.contextmanager
def open_text(file: DataFile, encoding: str | None, span: Span | None = None) -> Iterator[IO[str]]:
    """A file's text, with no byte order mark and with every line ending as "\\n".

    Without an `encoding`, the file is UTF-8, UTF-16 or UTF-32. A span is UTF-8.
    """
    with open_bytes(file, span) as content:
        head = content.peek(HEAD_BYTES)[:HEAD_BYTES]
        codec = "utf-8" if span else encoding or json.detect_encoding(head)
        try:
            text = io.TextIOWrapper(content, codec)
        except LookupError:
            raise ConfigError(f"encoding '{encoding}' is unknown. Try 'cp1252'.") from None
        start = head.decode(codec, "ignore")
        if "\0" in start and not encoding and not span:
            raise ConfigError(
                f"{file} is not text: it has zero bytes. Leave it out with a pattern like "
                "'*.txt', or pass its encoding."
            )
        try:
            text.read(start.startswith("\ufeff"))  # Some codecs leave the mark in.
            yield text
        except UnicodeError:
            raise ConfigError(
                f"{file}, line {_first_bad_line(file, codec)}, is not valid {codec}. Save the file "
                "as UTF-8, pass its encoding (such as encoding='cp1252'), or leave it out."
            ) from None


def _first_bad_line(file: DataFile, codec: str) -> int:
    # Where it can be had, a mark that real text cannot hold. Scraped text is full of U+FFFD.
    errors, marks = "replace", ["\ufffd"]
    if codec.lower().startswith(("utf-8", "utf8")):
        errors, marks = "surrogateescape", list(map(chr, range(0xDC80, 0xDD00)))
    line = 1
    with open_bytes(file) as content, io.TextIOWrapper(content, codec, errors) as text:
        while block := text.read(1 << 20):
            if places := [place for mark in marks if (place := block.find(mark)) >= 0]:
                return line + block.count("\n", 0, min(places))
            line += block.count("\n")
    return 1


def count_lines(file: DataFile, span: Span) -> int:
    with open_stored(file, span) as stored, io.TextIOWrapper(stored, "latin-1") as text:
        return sum(block.count("\n") for block in iter(lambda: text.read(1 << 20), ""))
