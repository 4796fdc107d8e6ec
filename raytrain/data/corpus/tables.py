"""Records from Parquet and Arrow files."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raytrain.data.corpus.compression import decompressor
from raytrain.data.corpus.opening import Span, open_bytes, open_stored
from raytrain.data.corpus.record import Place, ReadOptions, Record, too_large
from raytrain.data.files import DataFile
from raytrain.errors import ConfigError

_BATCH_ROWS, _BATCH_BYTES = 256, 4 << 20
_OVERHEAD = 64 << 10
"""What a row group may hold beside its values, such as statistics."""
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"

Columns = Collection[str] | None


def read_parquet(
    file: DataFile, options: ReadOptions, columns: Columns, groups: Span | None = None
) -> Iterator[Record]:
    """The rows of the file, or of a span of its row groups."""
    with _random_access(file, "Parquet", mapped=False) as source:
        table = pq.ParquetFile(
            source, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        names, meta = _present(columns, table.schema_arrow), table.metadata
        first, end = groups or (0, meta.num_row_groups)
        row = sum(meta.row_group(number).num_rows for number in range(first))
        for number in range(first, end):
            group = meta.row_group(number)
            chunks = map(group.column, range(group.num_columns))
            size = sum(
                c.total_uncompressed_size for c in chunks if c.path_in_schema.split(".")[0] in names
            )
            mean = size // max(group.num_rows, 1)
            if mean > options.max_record_size + _OVERHEAD:  # Known before any page is unpacked.
                last = f" or one of the next {group.num_rows - 1}" * (group.num_rows > 1)
                raise too_large(f"{Place(file, 'row', row + 1)}{last}", options)
            rows = min(_BATCH_ROWS, _BATCH_BYTES // max(mean, 1) + 1)
            for batch in table.iter_batches(rows, [number], names, use_threads=False):
                yield from _rows(file, batch, row, options)
                row += len(batch)


def row_group_sizes(file: DataFile) -> list[int]:
    """The uncompressed bytes of each row group of a Parquet file."""
    with _random_access(file, "Parquet", mapped=False) as source:
        meta = pq.read_metadata(source)
    return [meta.row_group(number).total_byte_size for number in range(meta.num_row_groups)]


def read_arrow(file: DataFile, options: ReadOptions, columns: Columns) -> Iterator[Record]:
    """Arrow's file format (Feather), or its stream format, which `datasets` saves."""
    with _random_access(file, "Arrow", mapped=True) as source:
        if source.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(source)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            if source.read_at(8, max(source.size() - 8, 0)) != _END_OF_STREAM:
                raise pa.ArrowInvalid("it lacks the mark that ends a stream")
            source.seek(0)
            batches = reader = pa.ipc.open_stream(source)
        names, row = _present(columns, reader.schema), 0
        for batch in batches:
            (batch := batch.select(names)).validate(full=True)
            for start in range(0, len(batch), _BATCH_ROWS):
                yield from _rows(file, batch.slice(start, _BATCH_ROWS), row + start, options)
            row += len(batch)


@contextlib.contextmanager
def _random_access(file: DataFile, format: str, *, mapped: bool) -> Iterator[Any]:
    """The file as a seekable PyArrow source. A compressed one is first unpacked to disk."""
    with contextlib.ExitStack() as stack:
        source: Any = stack.enter_context(open_stored(file))
        if decompressor(source.peek(10)):
            unpacked = stack.enter_context(tempfile.NamedTemporaryFile())
            with open_bytes(file) as content:
                shutil.copyfileobj(content, unpacked)
            unpacked.flush()
            source = pa.memory_map(unpacked.name)
        elif mapped and file.location.is_local:  # One batch may be the whole file.
            source = pa.memory_map(file.location.url)
        else:
            source = pa.PythonFile(source, "r")
        try:
            yield stack.enter_context(source)
        except (pa.ArrowException, OSError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise ConfigError(
                f"{file} is a damaged {format} file, or is cut short ({reason}). Replace it."
            ) from None


def _present(columns: Columns, schema: pa.Schema) -> list[str]:
    """The columns to read. If the first is missing, all are read, so that a message lists them."""
    if columns is None or next(iter(columns)) not in schema.names:
        return schema.names
    return [name for name in schema.names if name in columns]


def _rows(
    file: DataFile, batch: pa.RecordBatch, before: int, options: ReadOptions
) -> Iterator[Record]:
    """The records of a batch, which has `before` rows ahead of it in the file."""
    if batch.nbytes > options.max_record_size:
        plain = [c.dictionary_decode() if pa.types.is_dictionary(c.type) else c for c in batch]
        for row in range(len(batch)):
            if sum(column.slice(row, 1).nbytes for column in plain) > options.max_record_size:
                raise too_large(Place(file, "row", before + row + 1), options)
    try:
        records = batch.to_pylist(maps_as_pydicts="lossy")
    except UnicodeDecodeError:
        raise ConfigError(
            f"{file}, rows {before + 1} to {before + len(batch)}, hold text that is not UTF-8."
        ) from None
    nested = [f for f in batch.schema if pa.types.is_nested(f.type) or _is_json(f.type)]
    for number, record in enumerate(records, before + 1):
        place = Place(file, "row", number)
        try:
            for field in nested:
                record[field.name] = _as_in_json(record[field.name], field.type)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{place}, has a JSON value that is not valid ({error}).") from None
        yield place, record


def _is_json(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _as_in_json(value: Any, kind: pa.DataType) -> Any:
    """Undoes the two ways in which a column holds objects with different keys.

    It gives each object all the keys, with null for those that it lacks; or it holds JSON text.
    """
    if value is None:
        return None
    if _is_json(kind):
        return json.loads(value, strict=False)
    if pa.types.is_struct(kind):
        present = (field for field in kind if value[field.name] is not None)
        return {field.name: _as_in_json(value[field.name], field.type) for field in present}
    if pa.types.is_map(kind):
        return {key: _as_in_json(each, kind.item_type) for key, each in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_in_json(each, kind.value_type) for each in value]
    return value
