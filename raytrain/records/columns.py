"""Reads a run's history as arrays, which is many times faster than record by record."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.json

from raytrain.records.encoding import NON_FINITE, parse_lines
from raytrain.records.history import metric_segments
from raytrain.storage.location import Location


class Column(NamedTuple):
    """One metric's values, in order of their steps."""

    steps: np.ndarray
    values: np.ndarray


def read_columns(run: Location) -> tuple[dict[str, Column], dict[str, tuple[int, str]]]:
    """What `read_metrics` gives: each number's column, and each text's latest step and value."""
    parts: dict[str, list[Column]] = defaultdict(list)
    texts: dict[str, tuple[int, str]] = {}
    for file, limit in metric_segments(run):
        with contextlib.suppress(FileNotFoundError):  # A refused launch took it back.
            for name, steps, values in _parse(file.read_bytes()):
                steps, values = steps[steps <= limit], values[steps <= limit]
                if len(steps) and values.dtype != object:
                    parts[name].append(Column(steps, values.astype(np.float64)))
                elif len(steps) and steps[-1] >= texts.get(name, (-1,))[0]:
                    texts[name] = int(steps[-1]), values[-1]
    return {name: _joined(each) for name, each in parts.items()}, texts


def _joined(parts: list[Column]) -> Column:
    """A step that was logged twice has its later value."""
    steps, values = (np.concatenate(each)[::-1] for each in zip(*parts, strict=True))
    steps, latest = np.unique(steps, return_index=True)
    return Column(steps, values[latest])


def _parse(data: bytes) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each name in a segment, with the steps that have it and its values there."""
    if b'"NaN"' in data or b'Infinity"' in data:
        for word in NON_FINITE:
            data = data.replace(f'": "{word}"'.encode(), f'": {word}'.encode())
    table = _as_table(data)
    if table is None:
        yield from _parse_by_line(data)
        return
    steps = table["step"].to_numpy()
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name != "step":
            is_logged = column.is_valid().to_numpy() if column.null_count else slice(None)
            yield name, steps[is_logged], column.drop_null().to_numpy()


def _as_table(data: bytes) -> Any:
    """None if a line is torn, a name has values of two kinds, or Arrow took a text for a date."""
    options = pa.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    try:
        table = pa.json.read_json(pa.BufferReader(data), options)
        has_steps = table["step"].type == pa.int64() and not table["step"].null_count
    except (pa.ArrowException, KeyError, UnicodeError):
        return None
    is_plain = set(table.schema.types) <= {pa.int64(), pa.float64(), pa.bool_(), pa.string()}
    return table if has_steps and is_plain else None


def _parse_by_line(data: bytes) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    found: dict[tuple[str, Any], list[tuple[int, Any]]] = defaultdict(list)
    for record in parse_lines(data):
        if isinstance(step := record.pop("step", None), int):
            for name, value in record.items():
                if isinstance(value, str | int | float):
                    found[name, object if isinstance(value, str) else float].append((step, value))
    for (name, kind), pairs in found.items():
        steps, values = zip(*pairs, strict=True)
        yield name, np.array(steps), np.array(values, kind)
