"""Imports the modules beside a job file, and keeps those of different jobs apart."""

import importlib.util
import linecache
import os
import re
import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar


class TextLoader(SourceLoader):
    """Loads a module from source held in memory. It neither reads nor writes bytecode."""

    def __init__(self, path: str, source: bytes) -> None:
        self.path = path
        self.source = source

    def get_filename(self, fullname: str | None = None) -> str:
        return self.path

    def get_data(self, path: str) -> bytes:
        # pkgutil.get_data asks for files beside the module.
        return self.source if path == self.path else Path(path).read_bytes()

    def get_resource_reader(self, name: str) -> Any:
        return SourceFileLoader(name, self.path).get_resource_reader(name)

    def get_code(self, fullname: str) -> Any:
        pin_lines(self.path, self.source)
        return super().get_code(fullname)

    def spec(self, name: str) -> ModuleSpec:
        spec = importlib.util.spec_from_file_location(name, self.path, loader=self)
        assert spec is not None
        return spec


def pin_lines(path: str, source: bytes) -> None:
    """Make tracebacks and `inspect` show `source`, whatever the file at `path` holds by then."""
    try:
        lines = re.findall(r".*\n|.+", importlib.util.decode_source(source))
    except (SyntaxError, UnicodeError):
        return  # Compiling it says what is wrong.
    linecache.cache[path] = (len(source), None, lines, path)  # Without a time, it never expires.


class JobFolder(MetaPathFinder):
    """An import hook for the modules in a job's folder. Each load of a job has its own.

    Putting the folder on `sys.path` would let a job called `queue.py` replace the standard module,
    and hand a second job the `model.py` of the first. So one folder is active at a time, and
    activating it swaps its modules into `sys.modules`.
    """

    active: ClassVar["JobFolder | None"] = None

    def __init__(self) -> None:
        self.jobs: list[str] = []
        """The job file, then any others that it loads."""
        self.names: set[str] = set()
        """The top-level modules that were imported from here."""
        self._parked: dict[str, ModuleType] = {}

    @property
    def paths(self) -> list[str]:
        """The folders of the job files."""
        return list(dict.fromkeys(map(os.path.dirname, self.jobs)))

    def activate(self) -> None:
        """Make `import` find this folder's modules, and no longer those of another job."""
        if JobFolder.active is self and self in sys.meta_path:
            return
        if JobFolder.active is not None:
            JobFolder.active.deactivate()
        sys.modules.update(self._parked)
        sys.meta_path.insert(0, self)
        JobFolder.active = self

    def deactivate(self) -> None:
        """Take this folder's modules out of reach, until it is activated again."""
        mine = [name for name in list(sys.modules) if name.partition(".")[0] in self.names]
        self._parked.update({name: sys.modules.pop(name) for name in mine})
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        JobFolder.active = None

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if top in sys.stdlib_module_names or top == "raytrain" or (path and top not in self.names):
            return None
        spec = PathFinder.find_spec(name, path or self.paths)
        if spec is None:
            return None
        # Job files and folders without `__init__.py` defer to an installed module of their name.
        if spec.origin and spec.origin.endswith(".py"):
            loader = TextLoader(spec.origin, Path(spec.origin).read_bytes())
            defers = spec.origin in self.jobs or b"def make_config" in loader.source
            spec = loader.spec(name)
        else:
            defers = spec.origin is None
            if defers:  # Python would look for a namespace package's folders on sys.path again.
                spec.submodule_search_locations = list(spec.submodule_search_locations or ())
        if path is None:
            # A job called wandb.py, or an output folder called wandb, must not hide the library.
            if defers and (other := self._elsewhere(name)) and not _same_place(other, spec):
                return None
            if name not in sys.modules:
                self.names.add(name)
        return spec

    def _elsewhere(self, name: str) -> ModuleSpec | None:
        """The module that `import name` would find without this folder."""
        finders = [finder for finder in sys.meta_path if finder is not self]
        return next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # Another process gets the modules from a CodeBundle.

    def __deepcopy__(self, memo: Any) -> "JobFolder":
        return self


def _same_place(a: ModuleSpec, b: ModuleSpec) -> bool:
    return bool(a.origin and b.origin and os.path.realpath(a.origin) == os.path.realpath(b.origin))
