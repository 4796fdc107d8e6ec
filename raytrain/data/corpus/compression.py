"""Recognises compressed files by their first bytes, and unpacks them."""

import bz2
import functools
import gzip
import io
import lzma
from collections.abc import Callable
from typing import IO, Any

_BLOCK = 64 << 10


class _Streams(io.RawIOBase):
    """Unpacks one stream after another, as pbzip2 and `cat` join them.

    `bz2.open` and `lzma.open` take a damaged later stream for the file's end, and say nothing.
    """

    def __init__(self, make: Callable[[], Any], file: IO[bytes]) -> None:
        self._make, self._file, self._stream = make, file, make()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = b""
        while not content:
            if self._stream.eof:
                packed = self._stream.unused_data.lstrip(b"\0")  # xz allows zeros between streams.
                while not packed:
                    if not (block := self._file.read(_BLOCK)):
                        return 0
                    packed = block.lstrip(b"\0")
                self._stream = self._make()
            elif not self._stream.needs_input:
                packed = b""
            elif not (packed := self._file.read(_BLOCK)):
                raise EOFError("it ends inside a stream")
            content = self._stream.decompress(packed, len(buffer))
        buffer[: len(content)] = content
        return len(content)


def _open_zstd(file: IO[bytes]) -> IO[bytes]:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


_open_bzip2 = functools.partial(_Streams, bz2.BZ2Decompressor)
_open_xz = functools.partial(_Streams, lzma.LZMADecompressor)
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": _open_xz,
    b"\x5d\0\0\x80\0": _open_xz,  # Its forerunner, lzma.
    **{b"BZh%d1AY&SY" % level: _open_bzip2 for level in range(1, 10)},
    b"BZh9\x17rE8P\x90": _open_bzip2,  # Of an empty file.
    b"\x28\xb5\x2f\xfd": _open_zstd,
    **{b"%c\x2a\x4d\x18" % kind: _open_zstd for kind in range(0x50, 0x60)},  # As pzstd begins.
}


def decompressor(head: bytes) -> Callable[..., Any] | None:
    """What opens a file that begins with these ten or more bytes, if it is compressed."""
    return next((d for magic, d in _DECOMPRESSORS.items() if head.startswith(magic)), None)
