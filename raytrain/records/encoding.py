"""The storage format of a run's records: strict JSON, in numbered segments of JSON Lines.

A bucket cannot append, so the open segment is written again whole until it is full.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from raytrain.errors import ConfigError
from raytrain.storage.location import Location

FORMAT = 1
SEGMENT_BYTES = 1 << 20
SEGMENTS_PER_LEASE = 100_000
"""Each lease numbers its segments in a range of its own. So a late write by a replaced launch
neither overwrites its successor's segments nor sorts after them."""

NON_FINITE = ("NaN", "Infinity", "-Infinity")
"""The strings that stand for these numbers."""

USER_PREFIX = "user/"
"""Goes before a name that a user chose, where raytrain uses the same one."""

_SEGMENT_NAME = re.compile(r"(\d+)(?:-rewind-(\d+))?\.jsonl")


def to_json(value: Any, indent: int | None = None) -> str:
    """JSON that every parser accepts: NaN and the infinities become strings."""
    try:
        return json.dumps(value, allow_nan=False, indent=indent)
    except (TypeError, ValueError):
        return json.dumps(plain(value), indent=indent)


def plain(value: Any) -> Any:
    """`value` made of JSON's types alone."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return plain(value.tolist()) if hasattr(value, "tolist") else str(value)


def check_format(run: Location, record: Mapping[str, Any]) -> None:
    """Refuse records that a later release wrote."""
    if record.get("format", FORMAT) != FORMAT:
        raise ConfigError(
            f"The records in {run} have format {record['format']}, and this raytrain reads "
            f"format {FORMAT}. Upgrade raytrain."
        )


def read_object(file: Location) -> dict[str, Any] | None:
    """The JSON object in `file`, or None if it is missing or damaged."""
    try:
        value = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return value if isinstance(value, dict) else None


def read_lines(file: Location) -> Iterator[dict[str, Any]]:
    """The whole records in a segment. A torn one is left out."""
    try:
        data = file.read_bytes()
    except FileNotFoundError:  # A refused launch took it back.
        return
    yield from parse_lines(data)


def parse_lines(data: bytes) -> Iterator[dict[str, Any]]:
    """The JSON objects in JSON Lines. Any other line is left out."""
    for line in data.splitlines():
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if isinstance(record, dict):
            yield record


class Segment(NamedTuple):
    """One file of a log. With `rewind`, it voids the steps after that one in earlier files."""

    number: int
    rewind: int | None = None

    @property
    def name(self) -> str:
        suffix = "" if self.rewind is None else f"-rewind-{self.rewind}"
        return f"{self.number:06d}{suffix}.jsonl"


def list_segments(folder: Location) -> list[Segment]:
    """A log's segments, oldest first."""
    matches = filter(None, map(_SEGMENT_NAME.fullmatch, folder.list()))
    found = (Segment(int(m[1]), None if m[2] is None else int(m[2])) for m in matches)
    return sorted(found, key=lambda segment: segment.number)


def last_writer(run: Location) -> int:
    """The number of the latest lease under which events were recorded; 0 if there is none."""
    segments = list_segments(run / "records" / "events")
    return segments[-1].number // SEGMENTS_PER_LEASE if segments else 0


class LogWriter:
    """Appends to a log, in segments of its own. What storage has not taken stays in memory."""

    def __init__(self, folder: Location, lease: int = 0) -> None:
        self._folder = folder
        earlier = list_segments(folder)
        last = earlier[-1].number if earlier else 0
        self._segment = Segment(max(last, lease * SEGMENTS_PER_LEASE) + 1)
        self._data = bytearray()
        self._unwritten: dict[Segment, bytearray] = {}
        self._written: set[Segment] = set()

    def append(self, record: Mapping[str, Any]) -> None:
        if len(self._data) >= SEGMENT_BYTES:
            self._begin(None)
        self._data += f"{to_json(record)}\n".encode()
        self._unwritten[self._segment] = self._data

    def rewind(self, step: int) -> None:
        self._begin(step)
        self._unwritten[self._segment] = self._data

    def write(self) -> None:
        for segment, data in list(self._unwritten.items()):
            self._written.add(segment)
            (self._folder / segment.name).write_bytes(bytes(data))
            del self._unwritten[segment]

    def remove_written(self) -> None:
        for segment in self._written:
            (self._folder / segment.name).delete()

    def _begin(self, rewind: int | None) -> None:
        in_use = bool(self._data) or self._segment.rewind is not None
        self._segment = Segment(self._segment.number + in_use, rewind)
        self._data = bytearray()
