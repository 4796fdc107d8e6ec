"""Turns a tree of drafts, text and references into a checked config."""

import contextlib
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from raytrain.config.core.fields import BaseSection, FieldError, Problem
from raytrain.config.core.lazy import Lazy
from raytrain.config.parse import kinds
from raytrain.config.parse.drafts import Draft, SectionDraft, open_value
from raytrain.config.parse.kinds import Like, member, members
from raytrain.config.parse.values import Text, parse
from raytrain.errors import ConfigError

S = TypeVar("S", bound=BaseSection)
Path = tuple[Any, ...]

MAX_CHAIN = 100
"""Levels of nesting and references that one value may depend on."""
MAX_EXPANSION = 200_000
"""Characters and entries that all references together may stand for."""

_REFERENCE = re.compile(r"(\\?)\$\{([^{}]*)\}")


class _Unresolvable(FieldError):
    """References that go in a circle or pass a limit. Nothing more is built after this."""


@contextlib.contextmanager
def at(path: Path) -> Iterator[None]:
    """Add `path` to any ConfigError of the block that does not name its field yet."""
    try:
        yield
    except FieldError:
        raise
    except ConfigError as error:
        raise FieldError([(path, str(error))]) from None


def find_key(entries: Mapping[Any, Any], word: str) -> Any:
    """The key of `entries` that is written `word`, else `word` itself."""
    return word if word in entries else next((k for k in entries if str(k) == word), word)


class Builder:
    """Builds a config from a draft: each value once, on demand, so `${a.b}` may point anywhere."""

    def __init__(self, root: Draft) -> None:
        self.root = root
        self.built: dict[Path, Any] = {}
        self.building: list[Path] = []
        self.expanded = 0

    def build(self, draft: Draft, path: Path = ()) -> Any:
        """The finished value of the draft at `path`. One error lists all its invalid entries."""
        entries = {}
        problems: list[Problem] = []
        for key in list(draft.entries):
            try:
                entries[key] = self._entry(draft, key, path)
            except _Unresolvable:
                raise
            except FieldError as error:
                problems.extend(error.problems)
        if problems:
            raise FieldError(problems)
        with at(path):
            try:
                return draft.make(entries)
            except FieldError as error:
                raise error.under(*path) from None

    def _entry(self, draft: Draft, key: Any, parent: Path) -> Any:
        """The finished value of one entry, built once however many references it has."""
        path = (*parent, key)
        if path in self.built:
            return self.built[path]
        if path in self.building:
            chain = [*self.building[self.building.index(path) :], path]
            raise _Unresolvable(
                [((), f"References form a cycle: {' -> '.join(map(_dotted, chain))}.")]
            )
        if len(self.building) > MAX_CHAIN:
            raise _Unresolvable([(path, f"is more than {MAX_CHAIN} references deep.")])
        if isinstance(draft, SectionDraft) and (reason := draft.explain_unknown(key)):
            raise FieldError([(path, reason)])
        self.building.append(path)
        try:
            with at(parent):
                kind = draft.kind_of(key)
            with at(path):
                self.built[path] = self._value(draft.read(key), kind, path)
        finally:
            self.building.pop()
        return self.built[path]

    def _value(self, value: Any, kind: Any, path: Path) -> Any:
        if isinstance(value, Text) and "${" in value.text:
            value = self._interpolate(value, kind)
            if not isinstance(value, Text):
                return value
        value = open_value(value, kind)
        if isinstance(value, Draft):
            return self.build(value, path)
        return parse(value, kind) if isinstance(value, Text) else value

    def _interpolate(self, value: Text, kind: Any) -> Any:
        """Resolve the `${a.b}` in a text. One that is a single reference may give any value."""
        if "${" in _REFERENCE.sub("", value.text):
            raise ConfigError(f"{value.text!r} has a '${{' that is not closed. Write ${{a.b}}.")
        whole = _REFERENCE.fullmatch(value.text.strip())
        if whole and not whole[1]:
            found = self._lookup(whole[2])
            if not isinstance(found, int | float | str) or kind is Any or isinstance(kind, Like):
                return found
            return Text(str(found), quoted=isinstance(found, str))

        def substitute(match: re.Match[str]) -> str:
            if match[1]:
                return match[0][1:]
            found = self._lookup(match[2])
            if isinstance(found, BaseSection | Lazy | Mapping | list | tuple):
                raise ConfigError(f"{match[0]} is not a single value, so it cannot be in a text.")
            return str(found)

        return Text(_REFERENCE.sub(substitute, value.text), value.quoted, value.commas)

    def _lookup(self, reference: str) -> Any:
        """The value of a reference, whose size is counted against `MAX_EXPANSION`."""
        found = self._follow(reference)
        pending = [found]
        while pending:
            value = pending.pop()
            self.expanded += len(value) if isinstance(value, str) else 1
            if self.expanded > MAX_EXPANSION:
                raise _Unresolvable(
                    [((), f"References expand to more than {MAX_EXPANSION:,} items.")]
                )
            value = value.kwargs if isinstance(value, Lazy) else value
            if isinstance(value, Mapping | list | tuple):
                pending.extend(value.values() if isinstance(value, Mapping) else value)
        return found

    def _follow(self, reference: str) -> Any:
        """Walk to a value, building no more than that value where possible."""
        draft: Draft = self.root
        path: Path = ()
        words = reference.strip().split(".")
        for index, word in enumerate(words):
            key = find_key(draft.entries, word)
            last = index == len(words) - 1
            if key not in draft.entries:
                value = self._unset(draft, key, path, reference)
            elif last:
                return self._entry(draft, key, path)
            else:
                with at((*path, key)):
                    value = open_value(draft.entries[key], draft.kind_of(key))
                if not isinstance(value, Draft):
                    value = self._entry(draft, key, path)
            if last:
                return value
            path = (*path, key)
            draft = open_value(value, draft.kind_of(key), editing=True)
            if not isinstance(draft, Draft):
                raise ConfigError(f"${{{reference}}}: {_dotted(path)} has no entries.")
        raise AssertionError

    def _unset(self, draft: Draft, key: str, path: Path, reference: str) -> Any:
        """The value of an unset entry: its default, or one that its section derives."""
        default = draft.default(key)
        derived = draft.cls if isinstance(draft, SectionDraft) and path else None
        if derived and isinstance(getattr(derived, key, None), property | str):
            return getattr(self.build(draft, path), key)
        if default is inspect.Parameter.empty:
            raise ConfigError(f"${{{reference}}}: there is no '{key}'. {draft.suggest(key)}")
        if derived:
            with contextlib.suppress(_Unresolvable):
                return getattr(self.build(draft, path), key)
        return default


def _dotted(path: Path) -> str:
    return ".".join(map(str, path))


def build_section(cls: type[S], data: Any) -> S:
    """A section from plain data, as `to_dict` writes it."""
    if not isinstance(data, Mapping):
        raise ConfigError(f"{cls.__name__} is built from a mapping, not a {type(data).__name__}.")
    draft = open_value(dict(data), cls)
    return Builder(draft).build(draft)


def build_field(value: Any, kind: Any) -> Any:
    """Check a value whose type is a union of sections, dicts of them, calls and functions."""
    if isinstance(value, Mapping):
        value = dict(value)
    if isinstance(value, dict | str):
        draft = open_value(value, kind)
        value = Builder(draft).build(draft) if isinstance(draft, Draft) else draft
    if isinstance(value, dict) and kinds.mapping_member(kind):
        for key, item in value.items():
            with at((key,)):
                build_field(item, kinds.item_kind(kind, key))
        return value
    classes = tuple(each for each in members(kind) if member(each, BaseSection, Lazy, type(None)))
    if isinstance(value, classes) or (kinds.wants_callable(kind) and callable(value)):
        return value
    if kinds.wants_callable(kind):
        raise ConfigError(
            f"must be a function, not a {type(value).__name__}. "
            "To give it arguments, use functools.partial."
        )
    names = ["rt.lazy(...)" if cls is Lazy else f"{cls.__name__}(...)" for cls in classes]
    wanted = " or ".join(name for name in names if name != "NoneType(...)")
    raise ConfigError(f"must be {wanted}, not a {type(value).__name__}.")
