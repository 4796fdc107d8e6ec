"""Compares a stored config with today's: whether names mean the same, and what else differs."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from types import MethodType
from typing import Any

from raytrain.config.core.names import WRAPPED, find, in_library, name_of
from raytrain.config.pretty import show

NAME_KEYS = ("_target_", "_instance_", "_object_")
"""The keys under which `describe` puts a name."""
_UNSET = object()
_LONGEST = 200
_HOW_TO_READ = ("prefetch", "threads", "processes", "check_tokenizer")


def training_changes(saved: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Lines of `path: old -> new` for two results of `Config.to_dict()`.

    They cover the loop or the model, the loss, the optimizer, the schedule, the data and the seed.
    The hardware, the mesh, the run's length and what is logged or saved may change freely.
    """
    before, after = _defining(saved), _defining(new)
    for name in ("optimizer", "scheduler", "dataloader_train"):
        old, now = before[name], after[name]
        if old and now and "_target_" not in {*old, *now} and old.get("name") == now.get("name"):
            # A field that only one version of raytrain has is not the user's change.
            before[name] = {key: value for key, value in old.items() if key in now}
            after[name] = {key: value for key, value in now.items() if key in old}
    names = [(config["optimizer"] or {}).get("name") for config in (before, after)]
    if all(names) and names[0] != names[1]:
        before["optimizer"], after["optimizer"] = names
    return [line for path in after for line in _differences(path, before[path], after[path])]


def _defining(config: Mapping[str, Any]) -> dict[str, Any]:
    """The parts of a stored config that decide what is learned, by their path."""
    loader = config.get("dataloader_train") or {}
    data = {key: value for key, value in loader.items() if key not in _HOW_TO_READ}
    data["shuffle"] = data.get("shuffle") is not False
    return {
        "loop": config.get("loop"),
        "model": config.get("model"),
        "frozen": sorted(set(config.get("frozen") or ())),
        "loss": config.get("loss"),
        "optimizer": config.get("optimizer"),
        "scheduler": config.get("scheduler"),
        "dataloader_train": data,
        "trainer.seed": (config.get("trainer") or {}).get("seed"),
    }


def _differences(path: str, old: Any, new: Any) -> Iterator[str]:
    if equivalent(old, new):
        return
    if isinstance(old, dict) and isinstance(new, dict):
        old, new = _aligned(old, new)
    if isinstance(old, dict) and isinstance(new, dict) and _same_kind(old, new):
        for key in {**old, **new}:
            yield from _differences(f"{path}.{key}", old.get(key, _UNSET), new.get(key, _UNSET))
    elif _parallel_lists(old, new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(f"{path}.{index}", *pair)
    else:
        yield f"{path}: {_brief(old, new)} -> {_brief(new, old)}"


def _same_kind(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Whether both name the same function or class, so that their arguments compare."""
    return all(equivalent(old.get(head), new.get(head)) for head in (*NAME_KEYS, "_summary_"))


def _parallel_lists(old: Any, new: Any) -> bool:
    """Whether these are lists that read better compared item by item."""
    if not isinstance(old, list) or not isinstance(new, list) or len(old) != len(new):
        return False
    return any(isinstance(item, dict) for item in old) or len(show(old)) > _LONGEST


def _brief(value: Any, other: Any) -> str:
    """`value` in short. It is quoted if it is text and `other` is not, so that "1" is not 1."""
    if value is _UNSET:
        return "(not set)"
    text = repr(value) if isinstance(value, str) and not isinstance(other, str) else show(value)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."


def same_name(saved: str, new: str) -> bool:
    """Whether two names are spellings of one object. It imports and runs none of a user's code."""
    saved, new = saved.replace(":", "."), new.replace(":", ".")
    if saved == new:
        return True
    if in_library(saved) and not saved.endswith(WRAPPED) and name_of(saved) != saved:
        # Release 0.1.0 stored a wrapper under the internal path of the function inside it.
        new = new.removesuffix(WRAPPED)
    # Nothing can look up `f.<locals>.g`, so `f` stands for it.
    (saved, _, saved_inner), (new, _, new_inner) = saved.partition(".<"), new.partition(".<")
    if saved_inner != new_inner:
        return False
    old, now = find(saved), find(new)
    if old is None or now is None:
        return _in_job_file(saved, new, now) or _in_job_file(new, saved, old)
    return old is now or (type(old) is MethodType is type(now) and old == now)


def _in_job_file(bare: str, dotted: str, found: Any) -> bool:
    """Whether `dotted` is `bare` with its job file's module, which `name_of` leaves out."""
    return found is not None and dotted.endswith(f".{bare}") and name_of(found) == bare


def equivalent(saved: Any, new: Any) -> bool:
    """Whether two results of `describe` are equal, however their names are spelled."""
    if saved == new:
        return True
    if isinstance(saved, list) and isinstance(new, list):
        return len(saved) == len(new) and all(map(equivalent, saved, new))
    if isinstance(saved, dict) and isinstance(new, dict):
        saved, new = _aligned(saved, new)
        return saved.keys() == new.keys() and all(equivalent(saved[k], new[k]) for k in new)
    return False


def _aligned(saved: dict[str, Any], new: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Two described mappings, with their own names and keys spelled alike where they agree."""
    saved, new = {_key_among(key, new): value for key, value in saved.items()}, dict(new)
    for key in NAME_KEYS:
        old, now = saved.get(key), new.get(key)
        if isinstance(old, str) and isinstance(now, str) and same_name(old, now):
            saved[key] = now
    if "_object_" in saved and "_object_" in new:
        # Which variables a closure has depends on its library's version, and 0.1.0 stored none.
        old, now = saved.get("_closure_", {}), new.get("_closure_", {})
        if saved["_object_"] == new["_object_"]:
            saved["_closure_"] = {key: value for key, value in old.items() if key in now}
            new["_closure_"] = {key: value for key, value in now.items() if key in old}
    return saved, new


def _key_among(key: str, keys: dict[str, Any]) -> str:
    """The spelling of `key` among `keys`. A key that is a class, say, is stored as JSON text."""
    if key not in keys and any(f'"{marker}"' in key for marker in NAME_KEYS):
        for other in keys:
            with contextlib.suppress(ValueError):
                if equivalent(json.loads(key), json.loads(other)):
                    return other
    return key
