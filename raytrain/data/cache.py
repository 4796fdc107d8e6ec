"""Arrays derived from files, built once on each machine and then mapped from disk."""

import fcntl
import hashlib
import json
import os
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from raytrain.data.files import DataFile
from raytrain.errors import StorageError
from raytrain.storage.location import local_cache

_FORMAT = 3


class Writer:
    """Appends to named one-dimensional arrays on disk."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, IO[bytes]] = {}
        self.dtypes: dict[str, str] = {}
        self.lengths: Counter[str] = Counter()
        self.hash = hashlib.sha256()

    def append(self, name: str, values: np.ndarray) -> None:
        if name not in self._files:
            self._files[name] = (self._folder / name).open("wb")
            self.dtypes[name] = values.dtype.str
        self._files[name].write(data := values.tobytes())
        self.lengths[name] += len(values)
        self.hash.update(data)

    def close(self) -> None:
        for file in self._files.values():
            with file:
                file.flush()
                os.fsync(file.fileno())


def cached_arrays(
    files: Sequence[DataFile], options: Any, build: Callable[[Writer], dict[str, Any]]
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays that `build` writes and the facts that it returns, built only if need be.

    One more array, `digest`, is a hash of all the others.

    An entry stands for these files and options, and is replaced when a file changes. Processes
    lock it, so one builds while the others wait; a killed one leaves no entry.
    """
    entry = local_cache() / "data" / _digest([_FORMAT, [f.location.url for f in files], options])
    version = _digest([(file.size, file.version) for file in files])
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with entry.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                return _load(entry, version)
            except (FileNotFoundError, ValueError):
                _build(entry, version, build)
                return _load(entry, version)
    except OSError as error:
        raise StorageError(
            f"Cannot build the data cache in {entry.parent}: {error}. Set RAYTRAIN_CACHE to a "
            "writable folder with enough space."
        ) from error


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _build(entry: Path, version: str, build: Callable[[Writer], dict[str, Any]]) -> None:
    # Processes that have the old arrays mapped keep them: the files are unlinked, not rewritten.
    shutil.rmtree(entry, ignore_errors=True)
    entry.mkdir(exist_ok=True)
    writer = Writer(entry)
    try:
        try:
            facts = build(writer)
            writer.append("digest", np.frombuffer(writer.hash.digest(), np.uint8))
        finally:
            writer.close()
        arrays = {name: [t, (entry / name).stat().st_size] for name, t in writer.dtypes.items()}
        # Written last, this file commits the entry: no part of it is valid JSON.
        index = {"version": version, "arrays": arrays, "facts": facts}
        (entry / "index.json").write_text(json.dumps(index))
    except BaseException:
        shutil.rmtree(entry, ignore_errors=True)
        raise


def _load(entry: Path, version: str) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    index = json.loads((entry / "index.json").read_bytes())
    if index["version"] != version:
        raise ValueError("the files have changed")
    arrays = {}
    for name, (dtype, size) in index["arrays"].items():
        if (entry / name).stat().st_size != size:
            raise ValueError("the cache is damaged")
        # A plain view: indexing a memmap object runs Python code each time.
        arrays[name] = np.asarray(np.memmap(entry / name, dtype, "r") if size else np.empty(0))
    return arrays, index["facts"]
