"""Dotted names for functions and classes, in both directions.

Names are stored in configs, so they must outlive a move of the code. What raytrain, JAX, Flax and
Optax define goes by its public name, and their older internal paths can still be read.
"""

import contextlib
import importlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from types import MethodType, ModuleType
from typing import Any

import raytrain
from raytrain.config.core.released_names import MOVED_NAMES
from raytrain.errors import ConfigError, did_you_mean
from raytrain.tracebacks import user_traceback

WRAPPED = ".<wrapped>"
"""Ends the name of a wrapper that has taken the name of the library function inside it."""

_LIBRARIES = ("raytrain", "jax", "flax", "optax")
_AS_RELEASED = {now: old for old, now in MOVED_NAMES.items() if now.count(".") > 1}


def name_of(target: Any) -> str:
    """The name of a function or class, the same in every process.

    What a job file defines has no module in its name: that module is called something else when
    the file is run as a script, and renaming the file changes nothing about the training.
    """
    if isinstance(target, str):
        return _respelled(target)
    if not hasattr(target, "__name__"):
        target = type(target)
    name = getattr(target, "__qualname__", None) or target.__name__
    module = getattr(target, "__module__", None) or "__main__"
    is_job_file = module.startswith("_raytrain_job_") or "make_config" in _members(module)
    if module == "__main__" or is_job_file:
        return name
    if in_library(module):
        return _library_name(target, module, name)
    home = _public_home(target, module, name) if "._" in module else None
    return f"{home or module}.{name}"


def in_library(name: str) -> bool:
    """Whether a dotted name lies in raytrain, JAX, Flax or Optax."""
    return name.replace(":", ".").partition(".")[0] in _LIBRARIES


def _respelled(name: str) -> str:
    """The usual spelling of a name in raytrain, JAX, Flax or Optax. Other names stay as typed."""
    found = find(name) if in_library(name) else None
    if found is None or not hasattr(found, "__name__"):
        return name
    return usual if find(usual := name_of(found)) is found else name


def _library_name(target: Any, module: str, name: str) -> str:
    """The stored name of something in raytrain, JAX, Flax or Optax: public where it has one."""
    if home := _public_home(target, module, name):
        return f"{home}.{name}"
    # The target may be a member, a closure, a wrapper, or the copy that pickling gave a worker.
    outer, dot, _ = name.partition(".")
    defined = _members(module).get(outer)
    home = _public_home(defined, module, outer) or module
    wraps = not dot and defined is not None and _wrappers(target) > _wrappers(defined)
    return _translate(f"{home}.{name}", _AS_RELEASED) + WRAPPED * wraps


def _public_home(target: Any, module: str, name: str) -> str | None:
    """The outermost public package around `module` that offers `target` as `name`."""
    if target is None:
        return None
    public = [part for part in module.split(".") if not part.startswith("_")]
    if public[:1] == ["raytrain"]:
        return "raytrain" if name in dir(raytrain) and getattr(raytrain, name) is target else None
    homes = [".".join(public[:length]) for length in range(1, len(public) + 1)]
    if public[:1] == ["jax"]:  # These also offer functions that are defined outside them.
        homes += ["jax.nn", "jax.numpy", "jax.lax"]
    return next((home for home in homes if _members(home).get(name) is target), None)


def _members(module: str) -> Mapping[str, Any]:
    return getattr(sys.modules.get(module), "__dict__", {})


def _wrappers(function: Any) -> int:
    """How many decorators lie around a function."""
    layers: list[Any] = []
    inspect.unwrap(function, stop=layers.append)
    return len(layers)


def _translate(name: str, table: Mapping[str, str]) -> str:
    """Translate `name` with `table`, which may list the name itself or a class that holds it."""
    head = name
    while head and head not in table:
        head = head.rpartition(".")[0]
    return table[head] + name.removeprefix(head) if head else name


def find(name: str) -> Any:
    """The object called `name`, or None. Unlike `import_name`, it runs none of a user's code."""
    if in_library(name):
        with contextlib.suppress(ConfigError):
            return import_name(name)
        return None
    first, *rest = name.replace(":", ".").split(".")
    found: Any = sys.modules.get(first) if rest else None
    for part in rest:
        # `isinstance` and `getattr` would wake a lazily imported module.
        if not issubclass(type(found), type | ModuleType):
            return None
        owner, found = found, inspect.getattr_static(found, part, None)
        if type(found) is classmethod:  # Each subclass that inherits it makes another function.
            found = MethodType(found.__func__, owner)
    return found


def import_name(name: str) -> Any:
    """The object called `package.module.attribute` or `package.module:attribute`."""
    parts = _translate(name.replace(":", "."), MOVED_NAMES).split(".")
    if len(parts) < 2 or not all(parts):
        raise ConfigError(f"'{name}' is not a dotted name, such as 'my_module.my_function'.")
    try:
        return _follow(name, parts)
    except ConfigError:
        for path in _public_paths(parts):
            with contextlib.suppress(ConfigError):
                return _follow(name, path)
        raise


def _public_paths(parts: list[str]) -> Iterator[list[str]]:
    """Where to look, nearest first, for what JAX, Flax or Optax took out of an internal module.

    The search stays inside a public subpackage: `jax.lax.tanh` is not `jax.numpy.tanh`.
    """
    start = next((i for i, part in enumerate(parts) if part[0].isupper()), len(parts) - 1)
    modules = [part for part in parts[:start] if not part.startswith("_")]
    # Flax does not mark its internal modules with an underscore.
    internal = len(modules) < start or (parts[0] == "flax" and start > 2)
    if internal and parts[0] in ("jax", "flax", "optax") and all(map(str.isidentifier, parts)):
        outermost = 2 if inspect.ismodule(find(".".join(modules[:2]))) else 1
        for length in range(len(modules), outermost - 1, -1):
            if (path := [*modules[:length], *parts[start:]]) != parts:
                yield path


def _follow(name: str, parts: list[str]) -> Any:
    """Look up the `parts` of a dotted name, importing modules on the way. Errors quote `name`."""
    first, *rest = parts
    found = _import(first)
    if found is None:
        raise ConfigError(
            f"cannot import '{name}': there is no module '{first}'. "
            f"Install it, or put {first}.py beside the job file."
        )
    for part in rest:
        if hasattr(found, part):
            found = getattr(found, part)
        elif hasattr(found, "__path__") and (module := _import(f"{found.__name__}.{part}")):
            found = module
        else:
            hint = did_you_mean(part, [n for n in dir(found) if not n.startswith("_")])
            raise ConfigError(f"cannot import '{name}': '{part}' does not exist. {hint}")
    return found


def _import(module: str) -> Any:
    """The module, or None if it does not exist. One that fails to import is an error."""
    try:
        return importlib.import_module(module)
    except ConfigError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == module:
            return None
        raise ConfigError(f"importing '{module}' failed:\n{user_traceback(error)}") from None
