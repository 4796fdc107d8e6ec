"""Writes docs/config-reference.md from the sections: `python -m raytrain.config.reference`."""

import inspect
import typing
from collections.abc import Iterator
from typing import Any

from pydantic.fields import FieldInfo

from raytrain.config.core.describe import describe
from raytrain.config.core.fields import refusals
from raytrain.config.core.lazy import Lazy
from raytrain.config.optimizers import OPTIMIZERS, OptimizerConfig
from raytrain.config.parse import kinds
from raytrain.config.parse.kinds import member, members
from raytrain.config.pretty import show
from raytrain.config.root import Config
from raytrain.config.section import Section

_INTRODUCTION = """\
# Config reference

Every field of `rt.Config`. [Writing a job](config.md) shows how to set and override them.

This page is generated from the fields' docstrings:
`python -m raytrain.config.reference > docs/config-reference.md`."""


def sections(cls: type[Section] = Config, path: str = "") -> Iterator[tuple[str, type[Section]]]:
    """Each kind of section with its place in a config, outermost first."""
    yield path, cls
    for name, field in cls.model_fields.items():
        place = f"{path}.{name}".lstrip(".")
        for option in members(field.annotation):
            if option is OptimizerConfig:
                yield from ((f"{place}={key}", choice) for key, choice in OPTIMIZERS.items())
            elif member(option, Section):
                yield from sections(option, place)


def render() -> str:
    """The page, in Markdown."""
    places: dict[type[Section], list[str]] = {}
    for path, cls in sections():
        places.setdefault(cls, []).append(path)
    parts = [_INTRODUCTION]
    for cls, paths in places.items():
        where = ", ".join(f"`{path}`" for path in paths if path)
        parts += [f"## {cls.__name__}", f"{where}{where and ': '}{_line(inspect.getdoc(cls))}"]
        rows = [
            (f"`{name}`", _type(field.annotation), _default(field), _line(field.description))
            for name, field in cls.model_fields.items()
        ]
        parts.append(_table(("Field", "Type", "Default", "Meaning"), rows))
        if refused := [(f"`{name}`", why) for name, why in refusals(cls).items()]:
            parts.append(_table(("Refused", "Instead"), refused))
    return "\n\n".join(parts)


def _line(text: str | None) -> str:
    return " ".join((text or "").split())


def _table(header: tuple[str, ...], rows: list[Any]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(c.replace('|', '&#124;') for c in line)} |" for line in lines)


def _type(kind: Any) -> str:
    return " or ".join(map(_one_type, members(kind)))


def _one_type(kind: Any) -> str:
    args = [arg for arg in typing.get_args(kind) if arg is not ...]
    if typing.get_origin(kind) is typing.Literal:
        return ", ".join(f"`{arg}`" for arg in args)
    if kinds.mapping_member(kind) or kinds.sequence_member(kind):
        inner = _type(args[-1])
        count = f"{len(args)} " if kinds.sequence_member(kind) and len(args) > 1 else ""
        inner = f"({inner})" if " " in inner else inner
        return f"{'dict' if kinds.mapping_member(kind) else 'tuple'} of {count}{inner}"
    if kinds.wants_callable(kind):
        return "callable"
    if member(kind, Section) and kind is not OptimizerConfig:
        return f"[{kind.__name__}](#{kind.__name__.lower()})"
    return {Lazy: "lazy call", type(None): "None"}.get(kind, kind.__name__)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if isinstance(value, Section):
        return f"`{type(value).__name__}()`"
    return f"`{value if value is None or isinstance(value, bool) else show(describe(value))}`"


if __name__ == "__main__":
    print(render())
