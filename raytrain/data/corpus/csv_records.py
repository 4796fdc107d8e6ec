"""Records from CSV and TSV files. Python's reader is used, since it notices an unclosed quote."""

import csv
import re
from collections.abc import Iterator
from typing import Any

from raytrain.data.corpus.opening import open_text
from raytrain.data.corpus.record import Place, ReadOptions, Record, too_large
from raytrain.data.files import DataFile
from raytrain.errors import ConfigError

_SEPARATORS = ",;\t|"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\n')


def read_csv(file: DataFile, options: ReadOptions) -> Iterator[Record]:
    """A record for each row after the header. The separator is the most frequent in the header."""
    limit = options.max_record_size
    csv.field_size_limit(max(csv.field_size_limit(), limit))
    with open_text(file, options.encoding) as text:
        number, first = 1, text.readline(limit + 1)
        hint = _EXCEL_HINT.fullmatch(first)
        while _EXCEL_HINT.fullmatch(first) or (first and not first.strip(_SEPARATORS + " \n")):
            number, first = number + 1, text.readline(limit + 1)
        usual = "\t" if ".tsv" in file.location.name.lower() else ","
        separator = hint[1] if hint else max(usual + _SEPARATORS, key=first.count)
        dialect: Any = {"delimiter": separator, "skipinitialspace": f"{separator} " in first}
        if options.format == "tsv":
            dialect = {"delimiter": (separator := "\t"), "quoting": csv.QUOTE_NONE}
        place, size = Place(file, "line", number), 0

        def lines(line: str) -> Iterator[str]:
            nonlocal size
            while line:
                if (size := size + len(line)) > limit:
                    raise too_large(place, options)
                yield line
                line = text.readline(limit + 1)

        rows, names = csv.reader(lines(first), strict=True, **dialect), None
        try:
            for row in rows:
                if names is None:
                    names = _names(row, place)
                elif any(cell.strip() for cell in row):
                    if len(row) < len(names) or any(row[len(names) :]):
                        raise ConfigError(
                            f"{place}, has {len(row)} cells, and the first row names {len(names)} "
                            f"({', '.join(names):.80}). Is the file cut short, is there a title "
                            f"above its header, or does a text with {separator!r} lack its quotes?"
                        )
                    if separator == "\t" and not options.format:
                        _refuse_merged_rows(row, place)
                    yield place, dict(zip(names, row, strict=False))
                place, size = Place(file, "line", number + rows.line_num), 0
        except csv.Error as error:
            raise ConfigError(
                f"{place}, is not valid CSV ({error}). The file is cut short, or a quote inside a "
                "text is not doubled. For tab-separated text with no quoting, set format to tsv."
            ) from None


def _refuse_merged_rows(row: list[str], place: Place) -> None:
    """Refuse a TSV row that looks like several rows.

    Many TSV files have no quoting. There, a text that opens a quotation swallows later rows.
    """
    lines = "\t".join(row).split("\n")
    if len(row) > 1 < len(lines) and all(line.count("\t") == len(row) - 1 for line in lines):
        raise ConfigError(
            f"{place}, opens a quote that runs over what look like whole rows. Set format to tsv "
            "if the file has no quoting, or to csv if this is one row."
        )


def _names(row: list[str], place: Place) -> list[str]:
    names = [name.strip() for name in row]
    while names and not names[-1]:
        names.pop()
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise ConfigError(f"{place}, names the column '{twice}' twice.")
    return names
