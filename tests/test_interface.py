"""The public interface. A line of `interface.txt` may gain optional arguments, but never go.

To record additions: python -m tests.test_interface > tests/interface.txt
"""

import dataclasses
import enum
import inspect
import subprocess
import sys
import typing
from pathlib import Path

import pydantic
import typer

import raytrain as rt
from raytrain.cli.main import build_app
from raytrain.config.core.fields import BaseSection
from raytrain.config.section import Section

MADE_BY_RAYTRAIN = ("Context", "Run")
INTERNAL = (
    *("complete", "explain_unknown", "folder", "given", "named", "noting", "overridden"),
    *("read_batch", "rule", "batch_size", "lacks_steps", "url_to_post_to", "would_keep"),
)
"""Members that raytrain's own modules share, and that the manual does not offer."""


def signature(function):
    words, previous = [], None
    for each in inspect.signature(function).parameters.values():
        if each.kind == each.KEYWORD_ONLY and previous not in (each.kind, each.VAR_POSITIONAL):
            words.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        words.append(stars + each.name + "=..." * (each.default is not each.empty))
        previous = each.kind
    return f"({', '.join(word for word in words if word != 'self')})"


def fields(name, section):
    """With those of the nested sections that have no public name."""
    for field, info in section.model_fields.items():
        yield f"{name}.{field}"
        for kind in (info.annotation, *typing.get_args(info.annotation)):
            is_section = isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)
            if is_section and kind.__name__ not in rt.__all__:
                yield from fields(f"{name}.{field}", kind)


def members(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("raytrain.")]
    if issubclass(cls, pydantic.BaseModel):
        yield from fields(name, cls)
    elif issubclass(cls, enum.Enum):
        yield from (f"{name}.{member.name}" for member in cls)
    elif dataclasses.is_dataclass(cls):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(cls))
    elif name not in MADE_BY_RAYTRAIN and any("__init__" in vars(base) for base in ours):
        yield name + signature(cls.__init__)
    for base in ours:
        yield from (
            f"{name}.{a}" for a in inspect.get_annotations(base) if name in MADE_BY_RAYTRAIN
        )
        for attribute, value in vars(base).items():
            if attribute.startswith(("_", "model_")) or attribute in INTERNAL:
                continue
            if base in (Section, BaseSection) and cls is not rt.Config:  # Recorded once, for all.
                continue
            if isinstance(value, property):
                yield f"{name}.{attribute}"
            elif inspect.isroutine(value):
                yield f"{name}.{attribute}{signature(getattr(cls, attribute))}"


def interface():
    lines = set()
    for name in rt.__all__:
        if isinstance(value := getattr(rt, name), type):
            lines |= {name, *members(name, value)}
        else:
            lines.add(name + signature(value))
    for name, command in typer.main.get_command(build_app()).commands.items():
        arguments = [p.name.upper() for p in command.params if p.param_type_name == "argument"]
        lines.add(" ".join(["raytrain", name, *arguments]))
        options = (p for p in command.params if p.param_type_name == "option")
        lines |= {f"raytrain {name} {flag}" for p in options for flag in p.opts}
    return sorted(lines)


def test_the_interface_is_the_recorded_one():
    assert interface() == Path(__file__).with_name("interface.txt").read_text().splitlines()


def test_importing_the_package_loads_no_heavy_library():
    heavy = {"jax", "ray", "numpy", "pydantic"}
    code = f"import sys, raytrain; print(*sys.modules.keys() & {heavy})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


if __name__ == "__main__":
    print(*interface(), sep="\n")
