"""Reads YAML into dicts, lists and `Text`, within limits.

Scalars stay text because YAML's own typing surprises: it reads `1e-3` as a string and the name
`1.10` as a number. The type of each value's field decides instead.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from raytrain.config.parse.values import Text
from raytrain.errors import ConfigError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 50_000
"""Counted with every alias expanded. Each 100 characters of a scalar count as one more."""

_TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels."
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAGS = {f"tag:yaml.org,2002:{n}" for n in ("str", "int", "float", "bool", "null", "seq", "map")}
# Braces end a scalar inside [...] and {...}, so those of references hide while YAML is parsed.
_OPEN, _CLOSE = "\ue000", "\ue001"


class _Value(NamedTuple):
    """A parsed node, with the number of values and of levels in it, aliases expanded."""

    data: Any
    size: int
    height: int


def decode(content: bytes) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    if len(content) > MAX_BYTES:
        raise ConfigError(
            f"is larger than the limit of {MAX_BYTES:,} bytes. Keep data in files of its own."
        )
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"line {line}: is not valid {error.encoding.upper()}. "
            "Save the file with the encoding UTF-8."
        ) from None


def parse_yaml(text: str) -> Any:
    """The one document in `text`, or None if there is none."""
    hidden = re.sub(r"\$\{([^{}\s,]*)\}", rf"${_OPEN}\1{_CLOSE}", text)
    try:
        return _Reader(yaml.parse(hidden, _LOADER)).document()
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_explain(error, text)) from None
    except (yaml.YAMLError, UnicodeError):
        found = yaml.reader.Reader.NON_PRINTABLE.search(text)
        line = text.count("\n", 0, found.start() if found else 0) + 1
        raise ConfigError(f"line {line}: has a control character. Is this a text file?") from None


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    """PyYAML's message without its excerpt, which may hold a secret."""
    marks = [mark for mark in (error.problem_mark, error.context_mark) if mark]
    if "nesting depth" in str(error.problem):  # libyaml scans ahead, and has a limit of its own.
        return f"line {marks[0].line + 1}: {_TOO_DEEP}"
    message = f"line {marks[0].line + 1}, column {marks[0].column + 1}: {error.problem}"
    if error.context and len(marks) == 2:
        message += f" ({error.context} from line {marks[1].line + 1})"
    nearby = "\n".join(text.splitlines()[max(marks[-1].line - 1, 0) : marks[0].line + 1])
    if re.search(r"(?m)^ *\t", nearby):
        return f"{message}. YAML is indented with spaces, not tabs."
    if "\xa0" in nearby:
        return f"{message}. Replace the non-breaking spaces there with plain ones."
    if "```" in nearby:
        return f"{message}. Remove the Markdown fences (```) around the YAML."
    if "alias" in (error.context or ""):
        return f"{message}. Put quotes around a value that begins with *."
    return f"{message}."


class _Reader:
    """Builds the data from PyYAML's events, so that it can stop as soon as a limit is passed."""

    def __init__(self, events: Iterator[yaml.Event]) -> None:
        self.events = events
        self.anchors: dict[str, _Value] = {}
        self.size = 0

    def document(self) -> Any:
        found = None
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                data = self.value(next(self.events), 0).data
                if data != Text("") and found is not None:
                    raise _error(event, "a second document begins. A file holds one job.")
                found = found if data == Text("") else data
        return found

    def value(self, event: Any, depth: int) -> _Value:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise _error(event, f"the alias *{event.anchor} has no finished anchor above it.")
            value = self.anchors[event.anchor]
            self.count(event, value.size, depth + value.height)
            return value
        if event.tag and event.tag not in _TAGS:
            raise _error(event, f"the tag {event.tag} is not supported. Use `_target_` for a call.")
        before = self.size
        data: Any
        if isinstance(event, yaml.ScalarEvent):
            self.count(event, 1 + len(event.value) // 100, depth)
            data, height = _scalar(event), 0
        else:
            self.count(event, 1, depth + 1)
            children = []
            while not isinstance(child := next(self.events), yaml.CollectionEndEvent):
                children.append((child, self.value(child, depth + 1)))
            height = 1 + max((value.height for _, value in children), default=0)
            items = [(child, value.data) for child, value in children]
            is_list = isinstance(event, yaml.SequenceStartEvent)
            data = [item for _, item in items] if is_list else _mapping(items)
        value = _Value(data, self.size - before, height)
        if event.anchor:
            self.anchors[event.anchor] = value
        return value

    def count(self, event: yaml.Event, size: int, depth: int) -> None:
        self.size += size
        if depth > MAX_DEPTH:
            raise _error(event, _TOO_DEEP)
        if self.size > MAX_VALUES:
            raise _error(event, f"passes the limit of {MAX_VALUES:,} values, aliases expanded.")


def _scalar(event: yaml.ScalarEvent) -> Text:
    text = event.value.replace(_OPEN, "{").replace(_CLOSE, "}")
    quoted = event.tag.endswith(":str") if event.tag else bool(event.style)
    if not quoted and re.fullmatch("[\u2018\u201c\u201e].*[\u2019\u201d\u201c]", text):
        raise _error(event, "has typographic quotes. Replace them with plain ones.")
    if not quoted and (text.startswith("\xa0") or ":\xa0" in text):
        raise _error(event, "has non-breaking spaces. Replace them with plain ones.")
    return Text(text if quoted else text.rstrip(), quoted)


def _mapping(items: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """A dict from alternating keys and values, each with its event. It applies `<<` merges."""
    merged: dict[Any, Any] = {}
    own: dict[Any, Any] = {}
    for (event, key), (_, value) in zip(items[::2], items[1::2], strict=True):
        if not isinstance(key, Text):
            raise _error(event, "a key must be a single word or number.")
        if key == Text("<<"):
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise _error(event, "<< merges mappings only.")
                merged = {**source, **merged}
            continue
        number = not key.quoted and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", key.text)
        name = int(key.text) if number else key.text
        if name in own:
            raise _error(event, f"the key '{name}' appears twice. Keep one.")
        own[name] = value
    return {**merged, **own}


def _error(event: Any, message: str) -> ConfigError:
    return ConfigError(f"line {event.start_mark.line + 1}: {message}")
