"""Drafts: the mutable form of a config's parts while YAML and overrides are applied."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Mapping
from typing import Any

from raytrain.config.core.fields import BaseSection, Choice
from raytrain.config.core.frozen import FrozenDict, FrozenList
from raytrain.config.core.lazy import Lazy, parameters_of
from raytrain.config.core.markers import PlainFunction
from raytrain.config.core.names import import_name, name_of
from raytrain.config.parse import kinds
from raytrain.config.parse.kinds import Like, member, members
from raytrain.config.parse.values import Text, guess, parse
from raytrain.errors import ConfigError, did_you_mean


class Draft:
    """An editable dict that knows its entries' types. Subclasses are lists, sections and calls."""

    def __init__(self, entries: Mapping[Any, Any], kind: Any = Any) -> None:
        self.entries = dict(entries)
        self.kind = kind
        self.before: Mapping[Any, Any] = dict(entries)
        """The entries before any override, whose values hint at their types."""

    def kind_of(self, key: Any) -> Any:
        """The type of an entry."""
        kind = kinds.item_kind(self.kind, key)
        example = self.example(key)
        return Like(example) if kind is Any and example is not None else kind

    def example(self, key: Any) -> Any:
        """The value that an entry had before the overrides, as a hint of its type, or None."""
        value = self.before.get(key)
        if not isinstance(value, Text):
            return value
        return None if value is self.entries.get(key) or "${" in value.text else guess(value)

    def default(self, key: Any) -> Any:
        """The value of an entry that was not given, or `inspect.Parameter.empty`."""
        return inspect.Parameter.empty

    def explain_unknown(self, key: str) -> str | None:
        """Why `key` cannot be set without a `+`, or None if it can."""
        hint = f"{self.suggest(key)} " if self.entries else ""
        return f"is not an entry yet. {hint}To add it, begin the override with +."

    def suggest(self, key: str) -> str:
        """A sentence that names the entry nearest to `key`."""
        return did_you_mean(key, map(str, self.entries))

    def read(self, key: Any) -> Any:
        """An entry, not yet built."""
        return self.entries[key]

    def make(self, entries: dict[Any, Any]) -> Any:
        """The finished value, from finished entries."""
        if typing.get_args(kinds.mapping_member(self.kind))[:1] == (str,):
            return {str(key): value for key, value in entries.items()}
        return entries


class SequenceDraft(Draft):
    """A list or a tuple, with its positions as keys."""

    def __init__(self, items: Any, kind: Any) -> None:
        super().__init__(dict(enumerate(items)), kind)
        self.as_list = isinstance(items, list | FrozenList)
        if isinstance(items, list) and (wanted := _wanted_sequence(kind)):
            self.as_list = wanted is list

    def kind_of(self, key: Any) -> Any:
        if isinstance(self.kind, Like) and isinstance(self.kind.example, list | tuple):
            example = self.kind.example
            if len({type(item) for item in example}) == 1 and not isinstance(example[0], Text):
                return Like(example[0])
        return super().kind_of(key)

    def explain_unknown(self, key: str) -> str | None:
        return f"is not a position in a list of {len(self.entries)}. Positions count from 0."

    def make(self, entries: dict[Any, Any]) -> Any:
        return list(entries.values()) if self.as_list else tuple(entries.values())


class SectionDraft(Draft):
    """A config section, with the fields that were set."""

    def __init__(self, cls: type[BaseSection], entries: Mapping[Any, Any], kind: Any) -> None:
        super().__init__({str(key): value for key, value in entries.items()}, kind)
        self.cls = cls

    def switch_for(self, key: str) -> None:
        """If `key` is a field of another section that this place takes, become that one."""
        sections = [self.cls, *(each for each in members(self.kind) if member(each, BaseSection))]
        self.cls = next((cls for cls in sections if key in cls.model_fields), self.cls)

    def kind_of(self, key: Any) -> Any:
        field = self.cls.model_fields.get(key)
        return field.rebuild_annotation() if field else Any

    def default(self, key: Any) -> Any:
        field = self.cls.model_fields.get(key)
        if field is None or field.is_required():
            return super().default(key)
        return field.get_default(call_default_factory=True)

    def explain_unknown(self, key: str) -> str | None:
        return None if key in self.cls.model_fields else self.cls.explain_unknown(key)

    def suggest(self, key: str) -> str:
        return did_you_mean(key, self.cls.model_fields)

    def read(self, key: Any) -> Any:
        value = self.entries[key]
        # Where an empty text means "not set", `none` means that too.
        clears = isinstance(value, Text) and not value.quoted and value.text in ("none", "null")
        return "" if clears and self.cls.none_clears_text and self.default(key) == "" else value

    def make(self, entries: dict[Any, Any]) -> Any:
        return self.cls(**entries)


class CallDraft(Draft):
    """A lazy call, or with `partial` a function with some arguments bound."""

    def __init__(self, target: Any, entries: Mapping[Any, Any], partial: bool = False) -> None:
        super().__init__({str(key): value for key, value in entries.items()})
        self.target = target
        self.partial = partial

    @property
    def function(self) -> Any:
        return Lazy(self.target, {}).resolve()

    def kind_of(self, key: Any) -> Any:
        parameter = parameters_of(self.function)[0].get(key)
        return kinds.argument_kind(self.function, parameter, self.example(key))

    def default(self, key: Any) -> Any:
        parameter = parameters_of(self.function)[0].get(key)
        return super().default(key) if parameter is None else parameter.default

    def explain_unknown(self, key: str) -> str | None:
        named, takes_any = parameters_of(self.function)
        if key in named or takes_any or key == "_recursive_":
            return None
        return f"{name_of(self.target)}() has no such argument. {did_you_mean(key, named)}"

    def make(self, entries: dict[Any, Any]) -> Any:
        if not self.partial:
            return Lazy(self.target, entries)
        for key, value in entries.items():
            if reason := self.explain_unknown(key):
                raise ConfigError(f"cannot bind '{key}': {reason}")
            if isinstance(value, Lazy):
                raise ConfigError(f"cannot bind '{key}' to a lazy call: nothing would build it.")
        return functools.partial(self.function, **entries) if entries else self.function


class DataclassDraft(CallDraft):
    """An instance of a dataclass, which is constructed again from its edited fields."""

    def __init__(self, instance: Any) -> None:
        names = [field.name for field in dataclasses.fields(instance) if field.init]
        super().__init__(type(instance), {name: getattr(instance, name) for name in names})

    def make(self, entries: dict[Any, Any]) -> Any:
        try:
            return self.target(**entries)
        except (TypeError, ValueError) as error:
            raise ConfigError(str(error)) from None


def open_value(value: Any, kind: Any, *, editing: bool = False) -> Any:
    """`value` as a Draft if it has entries, else as it is.

    Finished objects, such as sections and lazy calls, are opened only for `editing`.
    """
    if isinstance(value, Text | str):
        return _open_text(value, kind)
    if type(value) in (dict, FrozenDict):
        return _open_mapping(dict(value), kind)
    if type(value) in (list, tuple, FrozenList):
        return SequenceDraft(value, kind)
    if not editing or isinstance(value, Draft):
        return value
    if isinstance(value, BaseSection):
        return SectionDraft(type(value), value.given(), kind)
    if isinstance(value, Lazy):
        return CallDraft(value.target, value.kwargs)
    if isinstance(value, functools.partial) and not value.args:
        return CallDraft(value.func, value.keywords, partial=True)
    if dataclasses.is_dataclass(value) and not inspect.isclass(value):
        return DataclassDraft(value)
    if callable(value):
        return CallDraft(value, {}, partial=True)
    return value


def _open_text(value: Text | str, kind: Any) -> Any:
    """The draft that a scalar stands for, such as an optimizer by name, or else the scalar."""
    text = (value if isinstance(value, str) else value.text).strip()
    typed = isinstance(value, Text)
    if typed and ("${" in text or text.lower() in ("none", "null", "~")):
        return value
    if (choice := member(kind, Choice)) and not (typed and "." in text):
        return SectionDraft(choice.named(text), {}, kind)
    takes_text, takes_function = str in members(kind), kinds.wants_callable(kind)
    if not isinstance(value, Text):
        return parse(Text(text), kind) if takes_function and not takes_text else value
    if member(kind, Lazy) and not takes_text and not takes_function:
        return CallDraft(text, {}) if "." in text.strip(".0123456789e-") else value
    empty = not text and not value.commas and type(None) not in members(kind)
    if empty and (member(kind, BaseSection) or kinds.mapping_member(kind)):
        return _open_mapping({}, kind)
    return _split(value, kind)


def _split(value: Text, kind: Any) -> Any:
    """`1,2,-1` as a sequence, where the place holds one. A single item is a sequence of one."""
    if not value.text.strip() and not value.commas and type(None) in members(kind):
        return value
    parts = [value.text] if value.quoted else [p.strip() for p in value.text.split(",")]
    if isinstance(kind, Like) or kind is Any:
        numbers = all(isinstance(parse(Text(p or "0"), Any), int | float) for p in parts)
        several = value.commas and len(parts) > 1 and numbers and kind is Any
        if not several and not _wanted_sequence(kind):
            return value
    elif not kinds.sequence_member(kind) or (len(parts) == 1 and member(kind, str, int, float)):
        return value
    items = [Text(part, value.quoted) for part in parts if part]
    return SequenceDraft(items if _wanted_sequence(kind) else tuple(items), kind)


def _wanted_sequence(kind: Any) -> type | None:
    """`list` or `tuple` if a place of this type holds a sequence, else None."""
    if isinstance(kind, Like):
        if isinstance(kind.example, list | tuple):
            return list if isinstance(kind.example, list | FrozenList) else tuple
        return None
    return list if member(kind, list) else tuple if kinds.sequence_member(kind) else None


def _open_mapping(entries: dict[Any, Any], kind: Any) -> Any:
    """The draft of a mapping: a call, a section or a dict, by its keys and by `kind`."""
    if summary := next((key for key in ("_summary_", "_instance_") if key in entries), None):
        raise ConfigError(f"only a summary of this value was kept: {entries[summary]}.")
    if "_object_" in entries:
        return import_name(_word(entries, "_object_"))
    if "_target_" in entries:
        target = entries.pop("_target_") if callable(entries["_target_"]) else None
        partial = bool(kinds.marker(kind, PlainFunction))
        if "_partial_" in entries:
            partial = parse(Text(_word(entries, "_partial_")), bool)
        return CallDraft(target or _word(entries, "_target_"), entries, partial)
    if choice := member(kind, Choice):
        name = _word(entries, "name") if "name" in entries else None
        return SectionDraft(choice.named(name), entries, kind)
    if section := member(kind, BaseSection):
        if kinds.mapping_member(kind) and _holds_named_sections(entries, kind):
            return Draft(entries, kind)
        draft = SectionDraft(section, entries, kind)
        for key in draft.entries:
            draft.switch_for(key)
        return draft
    if member(kind, Lazy) and not kinds.mapping_member(kind):
        if {"task", "type"} <= entries.keys():
            return CallDraft("raytrain.build_model", entries)
        raise ConfigError(
            "needs `_target_`, the dotted name of the function or class to call. "
            "A registered model takes `task` and `type` instead."
        )
    return Draft(entries, kind)


def _holds_named_sections(entries: Mapping[Any, Any], kind: Any) -> bool:
    """Whether a mapping is several sections by name, and not the fields of one."""
    sections = [option for option in members(kind) if member(option, BaseSection)]
    fields = {name for cls in sections for name in (*cls.model_fields, *cls.refused_fields)}
    return all(
        isinstance(value, BaseSection) or (key not in fields and isinstance(value, Mapping | None))
        for key, value in entries.items()
    )


def _word(entries: dict[Any, Any], key: str) -> str:
    """Remove the entry `key`, which must be a scalar, and return its text."""
    value = entries.pop(key)
    if not isinstance(value, Text | str | bool):
        raise ConfigError(f"`{key}` must be a single word.")
    return (value.text if isinstance(value, Text) else str(value)).strip()
