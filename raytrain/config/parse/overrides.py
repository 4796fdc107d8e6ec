"""Applies `a.b=value`, `+a.b=value` and `~a.b` to a config."""

import inspect
import re
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

from raytrain.config.core.fields import BaseSection, Choice, FieldError
from raytrain.config.core.lazy import Lazy
from raytrain.config.core.markers import BuiltIns, PlainFunction
from raytrain.config.parse import kinds
from raytrain.config.parse.builder import Builder, at, find_key
from raytrain.config.parse.drafts import CallDraft, Draft, SectionDraft, open_value
from raytrain.config.parse.kinds import Like, member, members
from raytrain.config.parse.values import Text, parse
from raytrain.errors import ConfigError, did_you_mean
from raytrain.redaction import redact_argument

S = TypeVar("S", bound=BaseSection)

_KEY = r"""'[^']*'|"[^"]*"|[^.='"]*"""
_OVERRIDE = re.compile(rf"(\+\+?|~)?((?:{_KEY})(?:\.(?:{_KEY}))*)(?:=(.*))?", re.DOTALL)
_FORMS = "Write a.b=value, +a.b=value to add an entry, or ~a.b to remove one."


class Override(NamedTuple):
    """One parsed override. `sign` is "+" to add an entry, "~" to remove one, or empty."""

    sign: str
    keys: tuple[str, ...]
    text: str

    @property
    def order(self) -> float:
        """The sort key. An override of a whole section goes before those of its fields."""
        return len(self.keys) - (0.5 if self.keys[-1] in ("_target_", "name") else 0)


def parse_override(argument: str) -> Override:
    if not isinstance(argument, str):
        raise ConfigError(f"An override is a string, not a {type(argument).__name__}. {_FORMS}")
    match = _OVERRIDE.fullmatch(argument.lstrip().removeprefix("--"))
    if not match or not match[2].strip() or (match[1] == "~") != (match[3] is None):
        raise ConfigError(f"'{redact_argument(argument)}' is not an override. {_FORMS}")
    keys = [key.strip().strip("'\"") for key in re.findall(rf"\.({_KEY})", f".{match[2]}")]
    return Override((match[1] or "")[:1], tuple(keys), match[3] or "")


def apply_overrides(cls: type[S], base: Any, arguments: Iterable[str]) -> tuple[S, frozenset[str]]:
    """Build `base`, a section or YAML's data, with the overrides. Also returns their paths."""
    overrides = [parse_override(argument) for argument in arguments if argument != "--"]
    with at(()):
        root = open_value(base, cls, editing=True)
    for override in sorted(overrides, key=lambda override: override.order):
        _apply(root, override, 0)
    return Builder(root).build(root), frozenset(".".join(o.keys) for o in overrides)


def _apply(draft: Draft, override: Override, depth: int) -> None:
    """Apply an override to the draft that its first `depth` keys lead to."""
    path, rest = override.keys[: depth + 1], override.keys[depth + 1 :]
    key = find_key(draft.entries, path[-1])
    with at(path):
        if not rest and override.sign != "~" and _retarget(draft, key, override.text):
            return
        if key not in draft.entries:
            if (built_in := kinds.marker(draft.kind, BuiltIns)) and not rest and _clears(override):
                if key not in built_in.names:
                    hint = did_you_mean(key, [*draft.entries, *built_in.names])
                    raise ConfigError(f"is not a {built_in.noun} of this job. {hint}")
                draft.entries[key] = None
                return
            _admit(draft, key, override)
        if rest:
            draft.entries[key] = _child(draft, key, override, rest)
        elif override.sign == "~":
            draft.entries.pop(key, None)
        else:
            draft.entries[key] = _value(override.text, draft.kind_of(key))
    if rest:
        _apply(draft.entries[key], override, depth + 1)


def _clears(override: Override) -> bool:
    return override.sign == "~" or override.text.lower() in ("none", "null")


def _retarget(draft: Draft, key: str, text: str) -> bool:
    """Change what a call calls, or which of a `Choice` a section is, and keep the other entries."""
    if key == "_target_" and isinstance(draft, CallDraft):
        draft.target = text.strip()
        return True
    if key == "name" and isinstance(draft, SectionDraft) and issubclass(draft.cls, Choice):
        draft.cls = (member(draft.kind, Choice) or draft.cls).named(text.strip())
        return True
    return False


def _admit(draft: Draft, key: str, override: Override) -> None:
    """Refuse a key that the draft does not have, unless it may be added."""
    if isinstance(draft, SectionDraft):
        draft.switch_for(key)
    if (reason := draft.explain_unknown(key)) and type(draft) is not Draft:
        raise ConfigError(reason)
    if override.sign == "~" and not isinstance(draft, SectionDraft):
        raise ConfigError(f"cannot be removed: it is not set. {draft.suggest(key)}".strip())
    if reason and override.sign != "+":
        raise ConfigError(reason)


def _child(draft: Draft, key: Any, override: Override, rest: tuple[str, ...]) -> Draft:
    """The draft under `key`, made from its default or from nothing if need be."""
    kind = draft.kind_of(key)
    value = draft.entries[key] if key in draft.entries else draft.default(key)
    if isinstance(value, Text) and "${" in value.text:
        raise ConfigError(f"is the reference {value.text}. Override what that refers to instead.")
    blank = isinstance(value, Text) and value.text.lower() in ("", "none", "null", "~")
    if blank or value is None or value is inspect.Parameter.empty:
        if rest == ("_target_",):
            return CallDraft(override.text, {})
        if member(kind, Lazy) and not member(kind, BaseSection):
            raise ConfigError("is not set. Set it to the dotted name of what to call, too.")
        if kind is Any or member(kind, BaseSection) or kinds.mapping_member(kind):
            # The first key tells a section from a dict of named sections.
            named = len(rest) > 1 or override.sign == "+"
            empty = open_value({rest[0]: {} if named else Text("")}, kind)
            empty.entries.clear()
            return empty
    if isinstance(value, Text) and kinds.marker(kind, PlainFunction):
        value = parse(value, kind)
    child = open_value(value, kind, editing=True)
    if not isinstance(child, Draft):
        raise FieldError([(override.keys, f"cannot be set: '{key}' is a single value.")])
    return child


def _value(text: str, kind: Any) -> Any:
    """The right side of an override: a scalar, or a list or mapping in YAML's inline style."""
    bare = text.strip()
    if len(bare) > 1 and bare[0] in "'\"" and bare.find(bare[0], 1) == len(bare) - 1:
        return Text(bare[1:-1], quoted=True)
    if isinstance(kind, Like):
        only_text = isinstance(kind.example, str)
    else:
        container = kinds.sequence_member(kind) or kinds.mapping_member(kind)
        only_text = str in members(kind) and not (container or member(kind, Lazy, BaseSection))
    if only_text or not bare.startswith(("[", "{", "(")):
        return Text(text, commas=True)
    from raytrain.config.parse.yaml_text import parse_yaml

    if bare.startswith("("):
        return tuple(parse_yaml(f"[{bare[1:].removesuffix(')')}]"))
    return parse_yaml(bare)
