"""The one reader of records: tells a file's format, reads it, and divides a large one."""

import json
import math
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from raytrain.data.corpus.compression import decompressor
from raytrain.data.corpus.csv_records import read_csv
from raytrain.data.corpus.folders import CSV_NAME, JSON_NAME, TABLE_NAME
from raytrain.data.corpus.json_records import read_array, read_lines
from raytrain.data.corpus.opening import HEAD_BYTES, Span, open_bytes
from raytrain.data.corpus.record import ReadOptions, Record
from raytrain.data.files import DataFile
from raytrain.errors import ConfigError

_TABLES = {b"PAR1": "parquet", b"ARROW1\0\0": "arrow", b"\xff\xff\xff\xff": "arrow"}
_UNREAD = {
    b"PK\3\4": "a zip archive. Unpack it, or name its files as 'zip://*.jsonl::FILE'",
    b"\x04\x22\x4d\x18": "compressed with LZ4. Use gzip, bzip2, xz or zstd",
    b"version https://git-lfs.github.com/": "a Git LFS pointer. Fetch the file: git lfs pull",
}


class Piece(NamedTuple):
    """A file, or a span of one: of its bytes in JSON Lines, of its row groups in Parquet."""

    file: DataFile
    span: Span | None = None


def format_of(file: DataFile, options: ReadOptions) -> str:
    """One of "parquet", "arrow", "lines", "array", "csv", "tsv" and "text"."""
    with open_bytes(file) as content:
        head = content.read(HEAD_BYTES)
    table = next((name for magic, name in _TABLES.items() if head.startswith(magic)), None)
    if table and (b"\0" in head or TABLE_NAME.search(file.location.name)):
        return table
    if what := next((what for magic, what in _UNREAD.items() if head.startswith(magic)), None):
        raise ConfigError(f"{file} is {what}.")
    if TABLE_NAME.search(name := file.location.name) and head[:1] != b"{":
        raise ConfigError(f"{file} does not begin as a Parquet or Arrow file does. Replace it.")
    if not file.size and re.search(r"\.(gz|bz2|xz|zst)$", name):
        raise ConfigError(f"{file} has no bytes, so it is cut short. Replace it.")
    start = head.decode(json.detect_encoding(head), "ignore").lstrip("\ufeff \t\r\n")
    json_kind = "array" if start.startswith("[") else "lines"
    if options.format:
        return json_kind if options.format == "json" else options.format
    if JSON_NAME.search(name) or re.match(r'(\[\s*)?\{\s*"[^"\n]*"\s*:', start):
        return json_kind
    return "csv" if CSV_NAME.search(name) else "text"


def read_records(
    piece: Piece, format: str, options: ReadOptions, columns: Collection[str] | None = None
) -> Iterator[Record]:
    """Each record with its place. A table is read in these `columns` only."""
    file, span = piece
    if format in ("parquet", "arrow"):
        from raytrain.data.corpus import tables  # PyArrow takes a while to import.

        if format == "arrow":
            return tables.read_arrow(file, options, columns)
        return tables.read_parquet(file, options, columns, span)
    if format in ("csv", "tsv"):
        return read_csv(file, options)
    return read_array(file, options) if format == "array" else read_lines(file, options, span)


def divide(file: DataFile, options: ReadOptions, size: int) -> list[tuple[Piece, int]]:
    """Pieces of about `size` bytes, each with its size. Most formats are read only as a whole."""
    whole = [(Piece(file), file.size)]
    if file.size < 2 * size or decompressor(head := file.read(0, 16)):
        return whole
    format = format_of(file, options)
    if format == "lines" and (options.encoding or json.detect_encoding(head)).startswith("utf-8"):
        count = math.ceil(file.size / size)
        edges = [file.size * n // count for n in range(count + 1)]
        spans = [(edges[n], edges[n + 1]) for n in range(count)]
        return [(Piece(file, span), span[1] - span[0]) for span in spans]
    if format != "parquet":
        return whole
    from raytrain.data.corpus import tables

    sizes = tables.row_group_sizes(file)
    pieces, first, total, stored = [], 0, 0, file.size / max(sum(sizes), 1)
    for end, each in enumerate(sizes, 1):
        if (total := total + round(each * stored)) >= size or end == len(sizes):
            pieces.append((Piece(file, (first, end)), total))
            first, total = end, 0
    return pieces or whole
