"""Which of the files in a folder hold its records."""

import re

from loguru import logger

from raytrain.errors import ConfigError
from raytrain.storage.location import Location

_ENDING = r"(\.(gz|gzip|bz2|xz|lzma|zst|zstd))?$"
TABLE_NAME = re.compile(rf"(?i)\.(parquet|pq|arrow|feather){_ENDING}")
JSON_NAME = re.compile(rf"(?i)\.(json|jsonl|ndjson){_ENDING}")
CSV_NAME = re.compile(rf"(?i)\.(csv|tsv){_ENDING}")
_ABOUT_THE_DATA = re.compile(r"(?i)(readme|licen[cs]e)(\.\w+)?|_success|_(common_)?metadata")
# What `datasets` keeps beside its tables: its notes, and the results of `map` and `shuffle`.
_OF_DATASETS = re.compile(r"(dataset_(infos?|dict)|state)\.json|cache-[0-9a-f]{16}\w*\.arrow")
_SPLIT = re.compile(r"(?i)(?<![a-z])(train|test|validation|valid|val|dev)(?![a-z])")


def record_files(files: list[Location]) -> list[Location]:
    """Of a folder of records, the files that hold them: not its README or its writer's notes."""
    if has_tables(files):
        for state in [file for file in files if file.name == "state.json"]:
            files = _as_saved(state, files)
        files = [file for file in files if not _OF_DATASETS.fullmatch(file.name)]
    elif not any(JSON_NAME.search(file.name) or CSV_NAME.search(file.name) for file in files):
        return files
    files = [file for file in files if not _ABOUT_THE_DATA.fullmatch(file.name)]
    _warn_of_splits(files)
    return files


def has_tables(files: list[Location]) -> bool:
    """Whether any of the files is named as a Parquet or Arrow file."""
    return any(TABLE_NAME.search(file.name) for file in files)


def _as_saved(state: Location, files: list[Location]) -> list[Location]:
    """The files without the Arrow tables that `save_to_disk`'s `state` does not list.

    Those are left from an earlier save.
    """
    try:
        listed = {state.parent / each["filename"] for each in state.read_json()["_data_files"]}
    except (ValueError, KeyError, TypeError):  # Not the file that `save_to_disk` writes.
        return files
    if missing := sorted(map(str, listed - set(files))):
        raise ConfigError(f"{missing[0]} is missing, though {state.name} lists it. Copy it again.")
    tables = {f for f in files if f.name.endswith(".arrow") and f.parent == state.parent}
    return [file for file in files if file in listed or file not in tables]


def _warn_of_splits(files: list[Location]) -> None:
    """Warn if the files hold both a training split and another.

    A data set on the Hub, or a saved `DatasetDict`, has all its splits in one folder.
    """
    by_split = {
        found[0].lower(): file
        for file in reversed(files)
        if (found := _SPLIT.search(file.name) or _SPLIT.fullmatch(file.parent.name))
    }
    if by_split.pop("train", None) and by_split:
        logger.warning(
            f"{next(iter(by_split.values()))} looks like held-out data, and is read with the rest "
            "of its folder. To leave it out, name a subfolder, or a pattern like 'train-*'."
        )
