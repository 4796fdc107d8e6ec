"""Files and folders on a disk or in a bucket, behind one small interface."""

import contextlib
import errno
import hashlib
import json
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from raytrain import errors
from raytrain.redaction import without_secrets
from raytrain.storage import buckets, failures, fence, outages

T = TypeVar("T")

RETRY_DELAYS: Sequence[float] = (0.1, 0.3, 1.0, 3.0, 8.0)
"""Seconds between the quick tries of one operation, before jitter. A launch goes on trying."""

PARTIAL = ".partial-"
"""Starts the name of a file that is still being written."""
_UPLOAD_OPTIONS = {"s3": {"chunksize": 2**24, "max_concurrency": 2}, "gs": {"chunksize": 2**24}}


def local_cache() -> Path:
    """The folder in which raytrain keeps files for this machine alone."""
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("RAYTRAIN_CACHE") or f"{base}/raytrain").expanduser()


def cached_for(place: "Location", kind: str) -> Path:
    """A path in `local_cache()` for what this machine keeps of one kind about a place."""
    return local_cache() / kind / hashlib.sha256(place.url.encode()).hexdigest()[:32]


class Location:
    """A local path or an fsspec URL. Nothing is cached, and transient faults are retried.

    A missing file raises `FileNotFoundError`; every other failure, a missing bucket included,
    raises `StorageError`. For `s3://` and `gs://`, `options` may hold `credentials` (the name of a
    file), `endpoint` and `region`. Any other option goes to fsspec.

    During a launch, every change in the run's folders passes its `fence`.
    """

    def __init__(
        self, url: "str | os.PathLike[str] | Location", options: Mapping[str, Any] | None = None
    ) -> None:
        if isinstance(url, Location):
            options = options or url.options
            url = url.url
        text = os.fspath(url).removeprefix("file://")
        scheme, separator, rest = text.partition("://")
        self.scheme: str = buckets.ALIASES.get(scheme, scheme) if separator else ""
        self.url: str = (
            f"{self.scheme}://{rest.rstrip('/')}"
            if separator
            else os.path.abspath(os.path.expanduser(text))
        )
        self.options: dict[str, Any] = dict(options or {})

    def __truediv__(self, name: str | int) -> "Location":
        return Location(f"{self.url.removesuffix('/')}/{name}", self.options)

    def __str__(self) -> str:
        return without_secrets(self.url)

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.url)

    @property
    def is_local(self) -> bool:
        return not self.scheme

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        """The folder above. The top of a disk or bucket is its own parent."""
        if self.is_local:
            return Location(os.path.dirname(self.url), self.options)
        above = self.url.rpartition("/")[0]
        return Location(above, self.options) if "://" in above else self

    def exists(self) -> bool:
        try:
            self._try("look for", lambda: os.stat(self.url), lambda fs, path: fs.info(path))
        except FileNotFoundError:
            return False
        return True

    def size(self) -> int:
        return self._try("look at", lambda: os.path.getsize(self.url), lambda fs, p: fs.size(p))

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        """The file, or `file[start:end]`."""

        def on_disk() -> bytes:
            if stat.S_ISFIFO(os.stat(self.url).st_mode):  # Opening it would wait for a writer.
                raise OSError(errno.ESPIPE, "It is a pipe, not a file")
            with open(self.url, "rb") as file:
                first, last, _ = slice(start, end).indices(os.fstat(file.fileno()).st_size)
                file.seek(first)
                return file.read(max(last - first, 0))

        return self._try("read", on_disk, lambda fs, path: fs.cat_file(path, start=start, end=end))

    def write_bytes(self, data: bytes) -> None:
        """Replace the file atomically. Makes missing folders, but never a bucket.

        A process that freezes between the fence and the write cannot undo its successor's work.
        In a bucket, the write is conditional on the version seen before the fence. On a disk it
        renames a file made before the fence, and a successor removes such files.
        """

        def on_disk() -> None:
            with self._partial(data) as partial:
                os.replace(partial, self.url)

        def remotely(fs: Any, path: str) -> None:
            is_fenced = fence.around(self.url)
            condition = buckets.if_unchanged(self.scheme, fs, path) if is_fenced else {}
            try:
                self._put(fs, path, data, **condition)
            except Exception as error:
                was_deleted = isinstance(error, FileNotFoundError) and "IfMatch" in condition
                if was_deleted or failures.condition_failed(error):
                    message = f"{self} changed while it was written."
                    raise errors.StorageUnavailable(message) from None
                raise

        self._try("write", on_disk, remotely)

    def create(self, data: bytes) -> bool:
        """Write the file unless it exists. Of callers with different data, one gets True."""
        tries = 0

        def on_disk() -> bool:
            with self._partial(data) as partial:
                try:
                    os.link(partial, self.url)
                except FileExistsError:
                    return False
                except OSError:  # No hard links here, as on a mounted bucket.
                    try:
                        with open(self.url, "xb") as file:
                            file.write(data)
                    except FileExistsError:
                        return False
            return True

        def remotely(fs: Any, path: str) -> bool:
            nonlocal tries
            tries += 1
            with contextlib.suppress(FileNotFoundError):
                # Some servers ignore the condition. And a lost answer may hide our own success.
                return fs.cat_file(path) == data and tries > 1
            try:
                self._put(fs, path, data, mode="create")
            except Exception as error:
                if failures.condition_failed(error):  # The HTTP client has retries of its own.
                    return fs.cat_file(path) == data
                raise
            return True

        return self._try("write", on_disk, remotely)

    def read_json(self) -> Any:
        return json.loads(self.read_bytes())

    def write_json(self, value: Any) -> None:
        self.write_bytes(json.dumps(value, indent=1).encode() + b"\n")

    def files(self) -> dict[str, int]:
        """The size of every file below this folder, by relative path."""

        def fail(error: OSError) -> None:  # An unreadable folder must not look empty.
            if not isinstance(error, FileNotFoundError):
                raise error

        def on_disk() -> dict[str, int]:
            walk = os.walk(self.url, onerror=fail)
            entries = (Path(folder, name) for folder, _, names in walk for name in names)
            found = filter(Path.is_file, entries)
            return {path.relative_to(self.url).as_posix(): path.stat().st_size for path in found}

        def remotely(fs: Any, path: str) -> dict[str, int]:
            return {
                name[len(path) + 1 :]: info["size"]
                for name, info in fs.find(path, detail=True).items()
                if name.startswith(f"{path}/") and not name.endswith("/")
            }

        try:
            return self._try("list", on_disk, remotely)
        except FileNotFoundError:
            return {}

    def details(self, method: str) -> Sequence[tuple["Location", Mapping[str, Any]]]:
        """What fsspec's `info`, `ls`, `find` or `glob` says of this remote place, or pattern."""

        def remotely(fs: Any, path: str) -> Sequence[tuple[Location, Mapping[str, Any]]]:
            if method == "info":
                return [(self, fs.info(path))]
            found = getattr(fs, method)(path, detail=True)
            # Some file systems keep the scheme in their paths, and a chained URL goes on after it.
            own, chain, outer = self.url.partition("::")
            start, end = own.removesuffix(path.lstrip("/")), chain + outer
            rows = found.values() if isinstance(found, dict) else found
            named = ((row["name"].lstrip("/"), row) for row in rows)
            return [(Location(start + n + end, self.options), r) for n, r in named if n[-1:] != "/"]

        assert not self.is_local
        try:
            return self._try("list", tuple, remotely)
        except FileNotFoundError:
            return []

    def delete(self) -> None:
        """Remove the file, or the folder and all below it. It need not exist."""

        def on_disk() -> None:
            if os.path.isdir(self.url) and not os.path.islink(self.url):
                shutil.rmtree(self.url)
            else:
                os.unlink(self.url)

        def remotely(fs: Any, path: str) -> None:
            # File by file: fsspec's recursive removal expands wildcards, and deletes buckets.
            def remove(name: str) -> None:
                fence.check(self.url)
                with contextlib.suppress(FileNotFoundError):
                    fs.rm_file(name)

            files = [n for n in fs.find(path) if n == path or n.startswith(f"{path}/")]
            in_parallel(remove, files)
            if self.scheme == "gs" and files != [path]:
                buckets.remove_empty_folders(fs, path)
            elif self.scheme not in buckets.SCHEMES and fs.exists(path):
                fs.rm(path, recursive=True)

        with contextlib.suppress(FileNotFoundError):
            self._try("delete", on_disk, remotely)

    def move(self, name: str) -> "Location":
        """Rename a folder: atomically on a disk, by copying and then deleting elsewhere."""
        target = self.parent / name

        def remotely(fs: Any, path: str) -> None:
            new = f"{path.rpartition('/')[0]}/{name}"

            def copy(old: str) -> None:
                fence.check(self.url)
                fs.cp_file(old, new + old[len(path) :])

            in_parallel(copy, fs.find(path))

        def on_disk() -> None:
            os.rename(self.url, target.url)
            with contextlib.suppress(OSError):  # Where it can be, the new name is made durable.
                folder = os.open(self.parent.url, os.O_RDONLY)
                try:
                    os.fsync(folder)
                finally:
                    os.close(folder)

        self._try("move", on_disk, remotely)
        if not self.is_local:
            self.delete()
        return target

    def upload(self, local_dir: str | os.PathLike[str]) -> None:
        """Copy the files below a local folder into this one."""
        source = Location(local_dir)
        for name in source.files():
            (self / name).write_bytes((source / name).read_bytes())

    def upload_file(self, local: Path) -> None:
        """Copy a local file of any size to this one, holding only a few parts of it in memory."""

        def remotely(fs: Any, path: str) -> None:
            if self.scheme not in buckets.SCHEMES:
                fs.makedirs(path.rpartition("/")[0], exist_ok=True)
            fs.put_file(str(local), path, **_UPLOAD_OPTIONS.get(self.scheme, {}))

        self._try("write", lambda: shutil.copyfile(local, self.url), remotely)

    def list(self) -> list[str]:
        """The names in this folder, sorted; none if it does not exist."""

        def remotely(fs: Any, path: str) -> Sequence[str]:
            inside = (n.rstrip("/") for n in fs.ls(path, detail=False))
            return [name.rpartition("/")[2] for name in inside if name != path]

        try:
            names = self._try("list", lambda: os.listdir(self.url), remotely)
        except FileNotFoundError:
            return []
        return sorted({name for name in names if not name.startswith(PARTIAL)})

    @contextlib.contextmanager
    def _partial(self, data: bytes) -> Iterator[str]:
        """The path of a synced temporary file with `data`, once the fence has been passed."""
        folder = os.path.dirname(self.url)
        os.makedirs(folder, exist_ok=True)
        partial = os.path.join(folder, PARTIAL + uuid.uuid4().hex)
        try:
            with open(partial, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            fence.check(self.url)
            yield partial
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(partial)

    def _put(self, fs: Any, path: str, data: bytes, **how: Any) -> None:
        fence.check(self.url)
        if self.scheme not in buckets.SCHEMES:
            fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        if self.scheme == "gs" and data.endswith(b"\r"):
            # gcsfs ends a one-request upload with a bare LF, and a server may strip both as a CRLF.
            how["chunksize"] = len(data)
        fs.pipe_file(path, data, **how)

    def _try(self, verb: str, on_disk: Callable[[], T], remotely: Callable[[Any, str], T]) -> T:
        """Run one operation, with retries, and translate its errors."""

        def attempt() -> T:
            if verb in ("write", "delete", "move"):
                fence.check(self.url)
            fs = None
            try:
                if self.is_local:
                    return on_disk()
                fs, path = buckets.open_url(self)
                return remotely(fs, path)
            except errors.RaytrainError:
                raise
            except Exception as error:
                # Not chained: the libraries' own messages may quote credentials.
                raise failures.translate(self, error, fs, verb) from None

        return outages.retry(attempt, f"{verb} {self.url}", delays=RETRY_DELAYS)


def in_parallel(request: Callable[[Any], T], targets: Iterable[Any]) -> list[T]:
    """The result of `request` for each target. Even if one fails, none is left under way."""
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(request, targets))
