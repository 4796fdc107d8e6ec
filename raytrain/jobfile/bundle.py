"""Carries a config and the user's code to the workers, which may share no disk with the driver."""

import dataclasses
import io
import linecache
import os
import sys
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType, ModuleType
from typing import Any

import cloudpickle
from loguru import logger

from raytrain.config.core.importer import TextLoader, pin_lines
from raytrain.config.core.lazy import Lazy
from raytrain.config.registrations import WithRegistrations
from raytrain.config.root import Config
from raytrain.config.section import Section
from raytrain.errors import ConfigError
from raytrain.jobfile.collect import Collector, ModuleSource, is_user_path, read_source
from raytrain.redaction import REDACTED

_NAMING = ("__module__", "__name__", "__qualname__", "__wrapped__")


@dataclasses.dataclass(frozen=True)
class CodeBundle:
    """The user's sources as they were at launch."""

    modules: Mapping[str, ModuleSource] = dataclasses.field(repr=False)
    scripts: Mapping[str, bytes] = dataclasses.field(repr=False)
    """By path, the running script or a notebook's cells. What they define is pickled whole, so
    their text serves only for tracebacks and the archive."""

    @classmethod
    def collect(cls, config: Config) -> "CodeBundle":
        """Read the job file, the modules beside it, and the user's other imported modules."""
        if config.folder:
            config.folder.activate()
        scripts, script_folders = _running_script()
        collector = Collector()
        collector.add_imported()
        jobs = config.folder.jobs if config.folder else []
        texts = [text or b"" for path, text in collector.modules.values() if path in jobs]
        collector.add_named(_dotted_roots(config), [*texts, *scripts.values()])
        if collector.incomplete:
            logger.warning(
                "{} is too large to send to the workers whole. Install it there, or import what "
                "the job needs at the top of the job file.",
                ", ".join(sorted(collector.incomplete)),
            )
        for folder in config.folder.paths if config.folder else script_folders:
            collector.add_folder(folder)
        return cls(dict(sorted(collector.modules.items())), scripts)

    @classmethod
    def installed(cls) -> "CodeBundle | None":
        """The bundle that this process imports from, if it is a worker."""
        return next((f.bundle for f in sys.meta_path if isinstance(f, _BundleFinder)), None)

    def install(self) -> None:
        """Make `import` serve these sources ahead of the disk, in place of an earlier bundle."""
        sys.meta_path[:] = [f for f in sys.meta_path if not isinstance(f, _BundleFinder)]
        sys.meta_path.insert(0, _BundleFinder(self))
        for path, content in self.scripts.items():
            pin_lines(path, content)

    def archive(self, secret: str = "") -> bytes:
        """The sources as a zip file, without `secret`. The same sources give the same bytes."""
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, content in sorted(self._files().items()):
                entry = zipfile.ZipInfo(name)
                entry.external_attr = 0o644 << 16
                content = content.replace(secret.encode(), REDACTED.encode()) if secret else content
                archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
        return buffer.getvalue()

    def _files(self) -> dict[str, bytes]:
        """The sources by relative path, laid out so that they import once unpacked."""
        files = {os.path.basename(p): text for p, text in self.scripts.items() if os.path.isabs(p)}
        for name, (path, content) in self.modules.items():
            if content is not None:
                file, parts = os.path.basename(path), name.split(".")
                files["/".join([*(parts if file == "__init__.py" else parts[:-1]), file])] = content
        return files


class _BundleFinder(MetaPathFinder):
    """The import hook that serves modules from a `CodeBundle`."""

    def __init__(self, bundle: CodeBundle) -> None:
        self.bundle, self.modules = bundle, bundle.modules

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.modules:
            return None
        origin, content = self.modules[name]
        if content is not None:
            return TextLoader(origin, content).spec(name)
        # Other parts of a namespace package may be installed here.
        installed = PathFinder.find_spec(name, path)
        others = installed.submodule_search_locations if installed else None
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [origin, *(others or ())]
        return spec


def _running_script() -> tuple[dict[str, bytes], list[str]]:
    """The text of `__main__` if the user wrote it, and the folder that it imports from."""
    path = getattr(sys.modules.get("__main__"), "__file__", None)
    if path is None or path.startswith("<"):
        cells = {
            name: "".join(entry[2]).encode(errors="replace")
            for name, entry in list(linecache.cache.items())
            if len(entry) == 4 and entry[1] is None and ("ipykernel_" in name or "ipython-" in name)
        }
        return cells, [os.getcwd()]
    content = read_source(path) if path.endswith(".py") and is_user_path(path) else None
    if content is None:
        return {}, []
    return {os.path.abspath(path): content}, [os.path.dirname(os.path.realpath(path))]


def _entries(value: Any) -> Mapping[Any, Any]:
    """The children of a section, a lazy call or a container, by key."""
    if isinstance(value, Section):
        return value.given()
    if isinstance(value, Lazy):
        return {"_target_": value.target, **value.kwargs}
    if isinstance(value, tuple):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else {}


def _dotted_roots(value: Any) -> Iterator[str]:
    """The top-level modules of the targets that are given by name."""
    if isinstance(value, Lazy) and isinstance(value.target, str):
        yield value.target.replace(":", ".").partition(".")[0]
    for item in _entries(value).values():
        yield from _dotted_roots(item)


class _Pickler(cloudpickle.Pickler):
    """A pickler that keeps two things that would be lost on the way to the workers.

    Tracebacks need the file names of a script's functions. The config that a worker stores needs
    the names of jitted functions, such as `jax.nn.silu`.
    """

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:
            return _load_code, (cloudpickle.dumps(value), value.co_filename)
        if type(value).__name__ == "PjitFunction":
            create, arguments, state = value.__reduce_ex__(self.proto)[:3]
            naming = {key: item for key, item in vars(value).items() if key in _NAMING}
            return create, arguments, (state, naming), None, None, _restore_jitted
        return super().reducer_override(value)


def _restore_jitted(function: Any, saved: tuple[Any, dict[str, Any]]) -> None:
    state, naming = saved
    function.__setstate__(state)
    vars(function).update(naming)


def _load_code(pickled: bytes, filename: str) -> CodeType:
    """Unpickle a code object, and put its file name back, in nested functions too."""

    def place(code: CodeType) -> CodeType:
        constants = tuple(place(c) if isinstance(c, CodeType) else c for c in code.co_consts)
        return code.replace(co_filename=filename, co_consts=constants)

    return place(cloudpickle.loads(pickled))


def dumps(value: Any) -> bytes:
    """`value` for `pickle.loads`, in a process that has installed the job's `CodeBundle`."""
    _Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


def dump_config(config: Config) -> bytes:
    """`dumps` of a config with its registered models. An error names the field at fault."""
    if config.folder:
        config.folder.activate()
    try:
        return dumps(WithRegistrations(config))
    except Exception as error:
        raise ConfigError(
            f"{'.'.join(_unpicklable(config)) or 'The config'} cannot be sent to the workers: "
            f"{error}. It holds or refers to something that exists only in this process, such as "
            "an open file or a lock. Create that inside a function or class given to rt.lazy."
        ) from None


def _unpicklable(value: Any) -> list[str]:
    """The keys that lead to the innermost value that cannot be pickled."""
    for key, item in _entries(value).items():
        try:
            cloudpickle.dumps(item)
        except Exception:
            return [] if key == "_target_" else [str(key), *_unpicklable(item)]
    return []
