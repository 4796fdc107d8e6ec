"""What the readers of all formats share: their options, and how they name a record."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from raytrain.data.corpus.opening import Span, count_lines
from raytrain.data.files import DataFile
from raytrain.errors import ConfigError, did_you_mean

FORMATS = ("text", "json", "csv", "tsv")
"""Those that can be named; "tsv" has no quoting. Parquet and Arrow are known by content."""
MAX_RECORD_SIZE = 64 << 20


@dataclass(frozen=True)
class ReadOptions:
    """How to read the files of a corpus. None means to tell from each file."""

    format: str | None = None
    encoding: str | None = None
    max_record_size: int = MAX_RECORD_SIZE
    """In characters, or in bytes of a Parquet or Arrow row."""

    def __post_init__(self) -> None:
        if self.format not in (None, *FORMATS):
            raise ConfigError(
                f"format '{self.format}' is unknown. {did_you_mean(str(self.format), FORMATS)} "
                "Parquet, Arrow and compression are recognised without it."
            )
        if not isinstance(self.max_record_size, int) or self.max_record_size < 1:
            raise ConfigError(f"max_record_size must be 1 or more, not {self.max_record_size!r}.")


class Place(NamedTuple):
    """Where a record is. It prints as "FILE, line 7"."""

    file: DataFile
    unit: str
    number: int
    skipped: Span | None = None
    """The bytes before the line that has the number 1. They are counted only for a message."""

    def __str__(self) -> str:
        before = count_lines(self.file, self.skipped) if self.skipped else 0
        return f"{self.file}, {self.unit} {before + self.number}"


Record = tuple[Place, dict[str, Any]]


def too_large(place: Place | str, options: ReadOptions) -> ConfigError:
    return ConfigError(
        f"{place}, is larger than max_record_size ({options.max_record_size:,}). Check that the "
        "file's records are kept apart, split this one, or raise the limit."
    )
