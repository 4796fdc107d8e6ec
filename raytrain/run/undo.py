"""Takes back what a launch wrote, when it is refused before its first step.

It works from a list of the launch's own files, since anybody may add others in the meantime.
"""

import contextlib
import os
import re
import uuid
from pathlib import Path

from raytrain.storage import fence
from raytrain.storage.location import PARTIAL, Location

EXECUTABLE = re.compile("[0-9a-f]{32}")
_WORKERS_FILES = {
    "executables": EXECUTABLE,
    "tensorboard": re.compile(r"events\.out\.tfevents\.\d+\.from-step-\d+"),
}
"""What the workers may write before the first step, by subfolder."""
_OWN_FOLDERS = ("records/events", "records/metrics", "records", "lease", *_WORKERS_FILES)


def _delete(file: Location) -> None:
    """Delete a file whose name a successor would use too, such as `config.json`.

    On a disk it is moved into a folder made before the fence, and a successor removes such folders.
    So a launch that freezes here, and wakes after it was replaced, deletes nothing.
    """
    if not file.is_local:
        return file.delete()
    trash = file.parent / f"{PARTIAL}{uuid.uuid4().hex}"
    try:
        os.mkdir(trash.url)
        fence.check(file.url)
        os.rename(file.url, (trash / file.name).url)
    except OSError:  # It was never written, the disk is full, or a successor has come.
        file.delete()
    trash.delete()


class Undo:
    """Records a run folder's earlier state. Make it before the lease, which creates folders."""

    def __init__(self, run: Location) -> None:
        self._run = run
        self._contents: dict[Location, bytes | None] = {}
        self._had: set[str] | None = None
        self._new_folders: set[Path] = set()
        for name in _OWN_FOLDERS:
            self.note_missing(run / name)

    def will_write(self, file: Location, *, is_new: bool = False) -> None:
        """Remember a file's content before it is written. `is_new` says that it has none."""
        if self._had is None:
            self._had = set(self._run.list())
        if file in self._contents:
            return
        self.note_missing(file.parent)
        try:
            self._contents[file] = None if is_new else file.read_bytes()
        except FileNotFoundError:
            self._contents[file] = None

    def restore_files(self) -> None:
        """Put back every remembered file. The lease must still be held."""
        for file, content in self._contents.items():
            _delete(file) if content is None else file.write_bytes(content)
        for name, pattern in _WORKERS_FILES.items():
            if self._had is not None and name not in self._had:
                for written in filter(pattern.fullmatch, (self._run / name).list()):
                    (self._run / name / written).delete()

    def remove_empty_folders(self) -> None:
        for folder in sorted(self._new_folders, reverse=True):
            with contextlib.suppress(OSError):
                folder.rmdir()

    def note_missing(self, folder: Location) -> None:
        """Have a folder removed again, if it does not exist now and is left empty."""
        if folder.is_local:
            path = Path(folder.url)
            self._new_folders.update(f for f in (path, *path.parents) if not os.path.lexists(f))
