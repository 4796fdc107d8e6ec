"""Finds the user's files, on a disk or at fsspec URLs."""

import collections
import glob
import os
import stat
import sysconfig
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from loguru import logger

from raytrain.errors import ConfigError, StorageError
from raytrain.storage.location import Location

Path = str | os.PathLike[str]
Paths = Path | Iterable[Path]

_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
# The names under which file systems say that a file has changed.
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "last_modified", "created")
_FEW_FILES = 8


class NoFiles(ConfigError):
    """A path names no file."""


@dataclass(frozen=True)
class DataFile:
    """A file as it was when it was found."""

    location: Location
    size: int
    version: str
    """Changes when the file does."""

    def __str__(self) -> str:
        return str(self.location)

    def read(self, start: int, end: int) -> bytes:
        """The bytes from `start` to `end`. It is an error if the file no longer has them all."""
        try:
            data = self.location.read_bytes(start, end) if start < end else b""
        except FileNotFoundError:
            raise StorageError(
                f"{self} is not there any more, or not on this host. Every host needs it."
            ) from None
        if len(data) == self.size:  # A plain web server ignores the range.
            data = data[start:end]
        if len(data) != end - start:
            raise StorageError(f"{self} changed while it was being read.")
        return data


def local_file(path: str) -> DataFile:
    """The `DataFile` of a path on this machine, which must be a regular file."""
    try:
        status = os.stat(path)
    except OSError as error:
        if os.path.islink(path):
            raise ConfigError(f"The link {path} leads nowhere. Mend or remove it.") from None
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if not stat.S_ISREG(status.st_mode):  # Opening it may never return.
        raise ConfigError(f"{path} is a pipe or a device. Save it as a file.")
    # The change time catches a rewrite that keeps the size and restores the modification time.
    return DataFile(Location(path), status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}")


class Finder:
    """Looks up files, folders and patterns. A bucket is asked by listing, not file by file."""

    def __init__(self, owner: str, storage_options: Mapping[str, Any] | None = None) -> None:
        self._owner, self._options = owner, storage_options
        self._known: dict[str, DataFile] = {}
        self._listed: dict[str, bool] = {}
        """For each remote folder that was listed, whether the listing showed anything."""
        self._asked: collections.Counter[str] = collections.Counter()

    def find(
        self,
        paths: Paths,
        choose: Callable[[list[Location]], list[Location]] = list,
        order: Callable[[str], Any] = str,
    ) -> list[DataFile]:
        """The files that the paths name, in a fixed order, each once.

        `choose` picks among the files below a folder. `order` sorts the matches of a pattern.
        """
        found: list[Location] = []
        for given in as_list(paths, self._owner):
            location, before = Location(given, self._options), len(found)
            for match, below in self._matches(location, order):
                found += [match] if below is None else choose(below)
            if len(found) == before:
                is_relative = location.is_local and not os.path.isabs(os.path.expanduser(given))
                where = f"'{given}' (relative to {os.getcwd()})" if is_relative else f"'{location}'"
                raise NoFiles(
                    f"{self._owner}: found no file at {where}. Check the path; every host needs it."
                )
        return [self._known.get(at.url) or local_file(at.url) for at in dict.fromkeys(found)]

    def file(self, location: Location) -> DataFile | None:
        """The file at exactly this place, if there is one."""
        if location.is_local:
            is_file = os.path.lexists(location.url) and not os.path.isdir(location.url)
            return local_file(location.url) if is_file else None
        if location.url not in self._known and not self._is_listed(location.parent):
            self._remember(location, "info")
        return self._known.get(location.url)

    def _matches(
        self, location: Location, order: Callable[[str], Any]
    ) -> list[tuple[Location, list[Location] | None]]:
        """Each file or folder that a path names, with the files below a folder."""
        if self.file(location):
            return [(location, None)]
        if below := self._below(location):
            return [(location, below)]
        if not glob.has_magic(location.url):
            return []
        if location.is_local:
            # The working folder's own name is no pattern.
            here = os.path.join(os.getcwd(), "")
            inside = location.url.removeprefix(here)
            pattern = location.url if inside == location.url else glob.escape(here) + inside
            paths = glob.glob(pattern, recursive=True)
            matches = {Location(path): os.path.isdir(path) for path in paths}
        else:
            shown = _without_hidden(location, self._remember(location, "glob"))
            matches = {match: match.url not in self._known for match in shown}
        ordered = sorted(matches, key=lambda match: order(match.url))
        return [(match, self._below(match) if matches[match] else None) for match in ordered]

    def _below(self, folder: Location) -> list[Location]:
        if folder.is_local:
            return list(map(Location, walk(folder.url))) if os.path.isdir(folder.url) else []
        found = self._remember(folder, "find")
        start = folder.url.partition("::")[0].rstrip("/") + "/"
        below = [each for each in found if each.url.startswith(start)]
        self._listed |= {each.parent.url: True for each in below}
        return sorted(_without_hidden(folder, below), key=lambda each: each.url)

    def _is_listed(self, folder: Location) -> bool:
        """Whether all the files in it are known. It is listed once several have been asked for."""
        self._asked[folder.url] += 1
        if folder.url not in self._listed and self._asked[folder.url] > _FEW_FILES:
            is_web = folder.scheme in ("http", "https")  # A page's links are not all of its files.
            try:
                self._listed[folder.url] = not is_web and bool(self._remember(folder, "ls"))
            except StorageError:  # The right to read files does not include the right to list.
                self._listed[folder.url] = False
        return self._listed.get(folder.url, False)

    def _remember(self, location: Location, method: str) -> list[Location]:
        """Run an fsspec listing `method`, cache the files that it shows, and return its entries."""
        rows = location.details(method)
        for each, row in rows:
            if row["type"] == "file":
                if row.get("size") is None:  # As in the listing of a web server.
                    row = next((info for _, info in each.details("info")), row)
                if row.get("size") is None:
                    raise ConfigError(f"The server does not give the size of {each}. Download it.")
                version = next((str(row[key]) for key in _VERSION_KEYS if row.get(key)), "")
                self._known[each.url] = DataFile(each, row["size"], version)
        return [each for each, _ in rows]


def _without_hidden(top: Location, found: list[Location]) -> list[Location]:
    """The files that are not hidden below `top`. As on a disk, a path may name a hidden one."""
    return [each for each in found if each.url.count("/.") <= top.url.count("/.")]


def find_files(paths: Paths, owner: str) -> list[str]:
    """The local files that files, folders and patterns name: absolute, in a fixed order."""
    given = as_list(paths, owner)
    if not all(Location(path).is_local for path in given):
        raise ConfigError(f"{owner} reads local files, not URLs. Copy or mount them on every host.")
    return [file.location.url for file in Finder(owner).find(given)]


def python_source_files() -> list[str]:
    """The standard library's own `.py` files, sorted: some 10 MB of text on every machine."""
    return [
        path
        for path in walk(sysconfig.get_path("stdlib"), skip=_NOT_LIBRARY)
        if path.endswith(".py") and "_sysconfig" not in os.path.basename(path)
    ]


def as_list(paths: Paths, owner: str) -> list[str]:
    """One path or several, as a list of strings. `owner` names the caller in an error."""
    given = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    if not given or not all(isinstance(path, str | os.PathLike) and path for path in given):
        raise ConfigError(f"{owner}: expected a path or a list of paths, not {paths!r:.80}.")
    return [os.fspath(path) for path in given]  # type: ignore[arg-type]


def walk(folder: str, skip: Iterable[str] = ()) -> list[str]:
    """The files below a folder, but for hidden ones and bytecode. Links to folders are followed.

    A folder that can be reached in several ways is read once, by the way with the fewest links.
    """
    found, unwanted = [], {*skip, "__pycache__"}
    tops, seen = collections.deque([folder]), set()
    while tops:
        for parent, folders, names in os.walk(tops.popleft(), onerror=_warn_unreadable):
            if (real := os.path.realpath(parent)) in seen:
                folders.clear()
                continue
            seen.add(real)
            folders[:] = sorted(n for n in folders if n[0] != "." and n not in unwanted)
            tops += filter(os.path.islink, (os.path.join(parent, name) for name in folders))
            found += [os.path.join(parent, name) for name in names if name[0] != "."]
    return sorted(found)


def _warn_unreadable(error: OSError) -> None:
    logger.warning(f"The folder {error.filename} is left out of the data: {error.strerror}.")
