"""The folder that an export writes, on a disk or in a bucket: whole, or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from raytrain.errors import ConfigError, RaytrainError, StorageError
from raytrain.storage.location import Location, local_cache


def check_output(output: str | os.PathLike[str]) -> Location:
    """Refuse a folder that holds anything."""
    folder = Location(output)
    is_file = folder.is_local and os.path.exists(folder.url) and not os.path.isdir(folder.url)
    if is_file or folder.list():
        raise ConfigError(f"-o: {folder} already exists. Give a new or an empty folder.")
    return folder


class Output:
    """Writes the files of an export to a local draft. For a bucket, it uploads each in turn."""

    def __init__(self, folder: Location, draft: Path) -> None:
        self._folder, self._draft = folder, draft
        self.names: list[str] = []

    def write(self, name: str, pieces: Iterable[bytes | memoryview]) -> None:
        """Add a file."""
        self.names.append(name)
        (path := self._draft / name).parent.mkdir(exist_ok=True)
        with path.open("wb") as file:
            file.writelines(pieces)
        if not self._folder.is_local:
            (self._folder / name).upload_file(path)
            path.unlink()


@contextlib.contextmanager
def open_output(folder: Location) -> Iterator[Output]:
    """An `Output` for `folder`. On a disk, the files appear at the end. An error leaves none."""
    beside = Path(folder.parent.url) if folder.is_local else local_cache()
    try:
        beside.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=beside))
    except OSError as error:
        raise ConfigError(f"-o: cannot write {folder}: {error.strerror}.") from None
    output = Output(folder, draft := scratch / "export")
    try:
        draft.mkdir()  # Unlike `scratch`, it gets the usual permissions.
        yield output
        if folder.is_local and os.path.exists(folder.url):
            # Keep the folder itself: it may be a mount, or a shell may be in it.
            for file in draft.iterdir():
                shutil.move(file, folder.url)
        elif folder.is_local:
            draft.rename(folder.url)
    except BaseException as error:
        with contextlib.suppress(RaytrainError):
            for name in () if folder.is_local else output.names:
                (folder / name).delete()
        if isinstance(error, OSError):
            raise StorageError(f"Cannot write {folder}, by way of {beside}: {error}") from error
        raise
    finally:
        shutil.rmtree(scratch)
