"""Loads a job from a Python or YAML file."""

import contextlib
import hashlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType

from raytrain.config.core.importer import JobFolder, TextLoader
from raytrain.config.parse.overrides import apply_overrides
from raytrain.config.root import Config
from raytrain.errors import ConfigError, did_you_mean
from raytrain.tracebacks import user_traceback

_SUFFIXES = (".py", ".yaml", ".yml", ".json")
_loading: ContextVar[tuple[Path, ...]] = ContextVar("loading", default=())


def load_config(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Config:
    """Load a job, apply the overrides and validate the result.

    A job is a Python file with `make_config()`, or a YAML file. Either may use the modules that
    lie beside it.
    """
    config = load_unchecked(path, overrides)
    if not _loading.get():  # A job that builds on this one may still complete it.
        config.validate()
    return config


def load_unchecked(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Config:
    """`load_config` without `Config.validate`."""
    file = _find(Path(os.path.expanduser(path)))
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    with _folder_of(file) as folder:
        if file.suffix.lower() == ".py":
            config = _run_job(file, folder)._with_overrides(overrides)
            paths = config.overridden
        else:
            config, paths = apply_overrides(Config, _read_yaml(file), overrides)
            config = config._with_one_length(paths)
    return config.noting(folder, paths)


def _find(file: Path) -> Path:
    if os.path.exists(file) and not os.path.isfile(file):
        kind = "folder" if os.path.isdir(file) else "pipe or a device"
        raise ConfigError(f"{file} is a {kind}. A job is a .py or .yaml file.")
    if not os.path.isfile(file):
        near = []
        with contextlib.suppress(OSError, ValueError):
            near = [name for name in os.listdir(file.parent) if name.endswith(_SUFFIXES)]
        hint = did_you_mean(file.name, near) if 0 < len(near) < 30 else ""
        raise ConfigError(f"The job file {file} does not exist. {hint}".strip())
    if file.suffix.lower() not in _SUFFIXES:
        raise ConfigError(f"{file} is not a job file: its name must end in .py, .yaml or .yml.")
    # As for a script, the modules beside a link are those beside the file that it points to.
    real = file.resolve()
    return real if real.suffix == file.suffix else file.absolute()


def _read(file: Path, limit: int = -1) -> bytes:
    try:
        with file.open("rb") as stream:
            return stream.read(limit)
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}.") from None


@contextlib.contextmanager
def _folder_of(file: Path) -> Iterator[JobFolder]:
    """Activate the `JobFolder` of a file while it loads. Nested loads share the outer one."""
    outer = _loading.get()
    if file in outer:
        raise ConfigError(f"{file} loads itself.")
    importlib.invalidate_caches()
    folder = JobFolder.active if outer and JobFolder.active else JobFolder()
    folder.jobs.append(str(file))
    folder.activate()
    token = _loading.set((*outer, file))
    try:
        yield folder
    finally:
        _loading.reset(token)


def _read_yaml(file: Path) -> dict:
    from raytrain.config.parse import yaml_text

    try:
        data = yaml_text.parse_yaml(yaml_text.decode(_read(file, yaml_text.MAX_BYTES + 1)))
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None
    if not isinstance(data, dict) or "_target_" in data:
        problem = "is empty" if data is None else "is not a mapping of sections"
        raise ConfigError(f"{file} {problem}. A job has `job:`, `model:`, `dataloader_train:`, ...")
    return data


def _run_job(file: Path, folder: JobFolder) -> Config:
    """Import a Python job, and return what its `make_config()` does."""
    with _user_code(file):
        module = _import_job(file, folder)
    make = getattr(module, "make_config", None)
    if not callable(make):
        raise ConfigError(
            f"{file} has no make_config(). Add `def make_config():` that returns an rt.Config."
        )
    try:
        inspect.signature(make).bind()
    except TypeError as error:
        raise ConfigError(f"{file}: make_config() is called without arguments: {error}.") from None
    with _user_code(file):
        config = make()
    if not isinstance(config, Config):
        got = "nothing" if config is None else f"a {type(config).__name__}"
        raise ConfigError(f"{file}: make_config() must return an rt.Config, but returned {got}.")
    return config


def _import_job(file: Path, folder: JobFolder) -> ModuleType:
    source = _read(file)
    if b"\0" in source:
        raise ConfigError("Python cannot read this encoding. Save the file as UTF-8.")
    # The file keeps its own name where that is free, so that a module beside it can import it.
    name = file.stem
    spec = folder.find_spec(name) if name.isidentifier() and name not in sys.modules else None
    if spec is None or spec.origin != str(file):
        place = hashlib.sha256(os.fsencode(file)).hexdigest()[:8]
        name = f"_raytrain_job_{re.sub(r'[^A-Za-z0-9]', '_', name)}_{place}"
    loader = TextLoader(str(file), source)
    module = sys.modules[name] = importlib.util.module_from_spec(loader.spec(name))
    folder.names.add(name)
    loader.exec_module(module)
    return module


@contextlib.contextmanager
def _user_code(file: Path) -> Iterator[None]:
    """Report an invalid config by its line, and any other exception with the user's frames."""
    try:
        yield
    except ConfigError as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(file)]
        raise ConfigError(f"{file}{f', line {lines[-1]}' if lines else ''}: {error}") from None
    except (Exception, SystemExit) as error:
        raise ConfigError(f"Loading {file} failed:\n{user_traceback(error)}") from None
