"""Finds the user's own Python sources: those that the workers cannot be expected to have."""

import collections
import functools
import importlib.util
import itertools
import os
import re
import sys
import sysconfig
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NamedTuple

from raytrain.config.core.importer import TextLoader

MAX_FILES = 2000
MAX_BYTES = 16_000_000
"""Limits on the modules that are collected without having been imported. Imported ones are free."""
MAX_ENTRIES = 10_000
"""Folder entries to look at in one package, which may hold a data set too."""

_NEVER = {"raytrain", "__main__", "__mp_main__", "sitecustomize", "usercustomize"}
_IMPORT = re.compile(rb"\bfrom +(\w+)[\w.]* +import\b|\bimport +([\w., ]+)")
_QUOTED = re.compile(rb"""["'](\w+)[.:][\w.:{}]*["']|import_module\(\s*["'](\w+)""")


class ModuleSource(NamedTuple):
    """A module's file and its content. A namespace package has a folder and no content."""

    path: str
    content: bytes | None


@functools.cache
def _library_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths[name] for name in ("stdlib", "platstdlib", "purelib", "platlib", "scripts")]
    folders.append(os.path.dirname(os.path.dirname(__file__)))
    forms = (os.path.abspath, os.path.realpath)
    return tuple({form(folder) + os.sep for folder in folders for form in forms})


def is_user_path(path: str) -> bool:
    """Whether `path` lies outside Python, its installed packages and raytrain."""
    path = os.path.abspath(path) + os.sep
    installed = "/site-packages/" in path or "/dist-packages/" in path
    return not installed and not path.startswith(_library_folders())


def read_source(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return None


class Collector:
    """Gathers sources by module name, the most certainly needed first."""

    def __init__(self) -> None:
        self.modules: dict[str, ModuleSource] = {}
        self.incomplete: set[str] = set()
        """Top-level names of which a limit left something out."""
        self._tried: set[str] = set()
        self._files = self._bytes = 0

    def add_imported(self) -> None:
        """Every module of the user's that this process has imported, as it was imported."""
        for name, module in list(sys.modules.items()):
            # Reading an attribute in the usual way would wake a lazily imported module.
            is_module = issubclass(type(module), ModuleType)
            scope = object.__getattribute__(module, "__dict__") if is_module else {}
            path = scope.get("__file__")
            if not isinstance(path, str) or scope.get("__name__") != name or _excluded(name):
                continue
            if isinstance(loader := scope.get("__loader__"), TextLoader):
                self._put(name, path, loader.source)
            elif path.endswith(".py") and is_user_path(path):
                self._put(name, path, read_source(path))

    def add_named(self, names: Iterable[str], job_texts: Iterable[bytes]) -> None:
        """The modules and packages with these names, those that the job's own texts mention, and
        then all that any source so far mentions."""
        wanted = [*names, *(name for text in job_texts for name in _mentions(text))]
        scanned: set[str] = set()
        while True:
            for name in wanted:
                self._add_top_level(name)
            fresh = {name: self.modules[name] for name in self.modules.keys() - scanned}
            if not fresh:
                return
            scanned.update(fresh)
            wanted = []
            for name, source in sorted(fresh.items()):
                wanted += [name.partition(".")[0], *_mentions(source.content or b"")]

    def add_folder(self, folder: str) -> None:
        """The folder's other modules and packages, which may be imported by a computed name."""
        entries = _entries(folder, MAX_ENTRIES)
        for entry in entries:
            if entry.name.endswith(".py"):
                self._add_top_level(entry.name.removesuffix(".py"))
        for entry in entries:
            if os.path.isfile(os.path.join(entry.path, "__init__.py")):
                self._add_top_level(entry.name)

    def _add_top_level(self, name: str) -> None:
        if name in self._tried or not name.isidentifier() or _excluded(name):
            return
        self._tried.add(name)
        # Asking the import system gives workers the module that this process would get.
        try:
            spec: ModuleSpec | None = importlib.util.find_spec(name)
        except (ImportError, ValueError, OSError):
            return
        if spec is None:
            return
        beside = isinstance(spec.loader, TextLoader)
        if spec.submodule_search_locations is not None:
            for folder in spec.submodule_search_locations:
                if beside or is_user_path(folder):
                    self._add_package(name, folder)
        elif spec.origin and spec.origin.endswith(".py") and (beside or is_user_path(spec.origin)):
            self._add_file(name, spec.origin)

    def _add_package(self, top: str, root: str) -> None:
        pending = collections.deque([(top, root)])
        visited = set()
        left = MAX_ENTRIES
        while pending and left > 0 and self._files < MAX_FILES:
            package, folder = pending.popleft()
            if (real := os.path.realpath(folder)) in visited or _is_environment(folder):
                continue
            visited.add(real)
            # One folder full of data must not use up what the others need.
            entries = _entries(folder, MAX_ENTRIES // 4)
            left -= len(entries) + 1
            if os.path.isfile(init := os.path.join(folder, "__init__.py")):
                self._add_file(package, init)
            for entry in entries:
                stem = entry.name.removesuffix(".py")
                if not stem.isidentifier() or stem in ("__init__", "__pycache__", "node_modules"):
                    continue
                if os.path.isdir(entry.path):
                    pending.append((f"{package}.{stem}", entry.path))
                elif stem != entry.name and not os.path.isfile(f"{entry.path[:-3]}/__init__.py"):
                    self._add_file(f"{package}.{stem}", entry.path)
        if pending and top in self.modules:
            self.incomplete.add(top)

    def _add_file(self, name: str, path: str) -> None:
        is_taken = name in self.modules and self.modules[name].content is not None
        if is_taken or not os.path.isfile(path):
            return
        size = os.path.getsize(path)
        if self._files >= MAX_FILES or self._bytes + size > MAX_BYTES:
            self.incomplete.add(name.partition(".")[0])
            return
        self._files += 1
        self._bytes += size
        self._put(name, path, read_source(path))

    def _put(self, name: str, path: str, content: bytes | None) -> None:
        """Record a source, and its parents as namespace packages until their own are found."""
        if content is None:
            return
        self.modules[name] = ModuleSource(path, content)
        folder = path.removesuffix(f"{os.sep}__init__.py")
        while name := name.rpartition(".")[0]:
            folder = os.path.dirname(folder)
            self.modules.setdefault(name, ModuleSource(folder, None))


def _excluded(name: str) -> bool:
    top = name.partition(".")[0]
    return top in _NEVER or top in sys.stdlib_module_names


def _is_environment(folder: str) -> bool:
    return any(os.path.exists(os.path.join(folder, mark)) for mark in ("pyvenv.cfg", "conda-meta"))


def _entries(folder: str, limit: int) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as scan:
            return sorted(itertools.islice(scan, limit), key=lambda entry: entry.name)
    except OSError:
        return []


def _mentions(source: bytes) -> list[str]:
    """Top-level names that the source may import. A few too many do no harm."""
    names = []
    for found in (*_IMPORT.findall(source), *_QUOTED.findall(source)):
        names += re.findall(rb"(?:^|,) *(\w+)", found[0] or found[1])
    return [name.decode() for name in names]
