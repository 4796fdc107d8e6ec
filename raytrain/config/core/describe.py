"""Config values as JSON data: the same in every process, and without secrets."""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import json
import math
import os
import re
from collections.abc import Mapping
from typing import Any

import pydantic

from raytrain.config.core.names import in_library, name_of
from raytrain.redaction import REDACTED, is_secret, redact

_LONGEST_LIST = 1000
_LONGEST_TEXT = 10_000
_OBJECT_DEPTH = 4
"""How far to look into objects of unknown classes, which may refer to each other."""


class Described:
    """A part of a config that has its own JSON form, as sections and lazy calls do."""

    __slots__ = ()

    def _as_data(self, name: str, depth: int) -> dict[str, Any]:
        raise NotImplementedError


def describe(value: Any, name: str = "", depth: int = 0) -> Any:
    """`value` as JSON data. `name` is the key that it is stored under."""
    if isinstance(value, enum.Enum):
        return {"_object_": f"{name_of(type(value))}.{value.name}"}
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, str | os.PathLike):
        text = str(value)
        if len(text) > _LONGEST_TEXT:
            return _summary(f"text of length {len(text)}", text.encode(errors="replace"))
        return redact(text)
    if isinstance(value, Described):
        return value._as_data(name, depth)
    if isinstance(value, Mapping):
        return describe_items(value, name, depth)
    if isinstance(value, list | tuple | set | frozenset):
        items = [describe(item, name, depth) for item in value]
        if isinstance(value, set | frozenset):
            items.sort(key=json.dumps)
        if len(items) > _LONGEST_LIST:
            return _summary(f"list of length {len(items)}", json.dumps(items).encode())
        return items
    if isinstance(value, bytes | bytearray):
        return _summary(f"bytes of length {len(value)}", value)
    if isinstance(value, functools.partial):
        bound = {**value.keywords, **({"_args_": value.args} if value.args else {})}
        target = describe_target(value.func, depth)
        return {"_target_": target, "_partial_": True, **describe_items(bound, name, depth)}
    if inspect.isclass(value) or (callable(value) and hasattr(value, "__name__")):
        return _named(value, depth)
    if inspect.ismodule(value):
        return {"_object_": value.__name__}
    if hasattr(value, "__array__") and hasattr(value, "dtype"):
        return _array(value, depth)
    return _instance(value, name, depth)


def describe_items(items: Mapping[Any, Any], parent: str, depth: int) -> dict[str, Any]:
    """A mapping as JSON data, with secrets hidden. `parent` is the key that it is stored under."""
    data = {}
    for key, value in items.items():
        key = redact(key) if isinstance(key, str) else json.dumps(describe(key, "", depth))
        harmless = value is None or isinstance(value, int | float | Described)
        hidden = not harmless and is_secret(key, parent) and describe(value, key, depth)
        data[key] = REDACTED if hidden else describe(value, key, depth)
    return data


def _named(value: Any, depth: int) -> dict[str, Any]:
    """A function or class as JSON data. A library's closure also gets its captured variables.

    `he_normal()` and `lecun_normal()` have one name, and so have all of Optax's cosine schedules.
    """
    name = name_of(value)
    variables = {}
    if in_library(name) and "<" in name and inspect.isfunction(value) and depth < _OBJECT_DEPTH:
        for key, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable was never assigned.
                variables[key] = cell.cell_contents
    closure = {
        key: item
        for key, item in describe_items(variables, "", depth + 1).items()
        if not (isinstance(item, dict) and "_instance_" in item)  # The library's own machinery.
    }
    return {"_object_": name, "_closure_": closure} if closure else {"_object_": name}


def describe_target(target: Any, depth: int) -> Any:
    """What a call calls, as JSON data: its name, or a description if it has none."""
    if isinstance(target, str) or hasattr(target, "__name__"):
        return name_of(target)
    return describe(target, "", depth)


def _summary(what: str, content: Any) -> dict[str, str]:
    """A stand-in for a value that is too large to store: what it is, and its hash."""
    return {"_summary_": f"{what}, sha256 {hashlib.sha256(content).hexdigest()[:16]}"}


def _array(value: Any, depth: int) -> Any:
    import numpy as np

    if str(value.dtype).startswith("key<"):  # A JAX key has no NumPy form, but prints in full.
        return _summary(f"{value.dtype}{list(value.shape)}", repr(value).encode())
    array = np.asarray(value)
    if array.ndim == 0 and array.dtype.kind in "biufU":
        return describe(array.item() if array.dtype.itemsize <= 8 else str(array))
    what = f"array {array.dtype}{list(array.shape)}"
    if array.dtype.kind in "OT":  # Their bytes are addresses.
        return _summary(what, json.dumps(describe(array.tolist(), "", depth)).encode())
    return _summary(what, np.ascontiguousarray(array).reshape(-1).view(np.uint8))


def _instance(value: Any, name: str, depth: int) -> dict[str, Any]:
    """An object of an unknown class as JSON data: its class, and its fields or its `repr`."""
    kind = name_of(type(value))
    if depth >= _OBJECT_DEPTH:
        return {"_instance_": kind}
    if dataclasses.is_dataclass(value):
        fields = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    elif isinstance(value, pydantic.BaseModel):
        fields = dict(value)
    else:
        fields = {k: v for k, v in getattr(value, "__dict__", {}).items() if k[0] != "_"}
    if not fields and type(value).__repr__ is not object.__repr__:
        fields = {"repr": re.sub(r"( at)? 0x[0-9a-fA-F]{6,}", "", repr(value))}
    return {"_instance_": kind, **describe_items(fields, name, depth + 1)}
