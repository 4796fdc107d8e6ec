"""Turns `--over KEY=A,B` into combinations, each with the name of its run."""

import hashlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from raytrain.config.parse.overrides import parse_override
from raytrain.errors import ConfigError
from raytrain.redaction import redact_argument
from raytrain.run.comparison import short_names

MAX_RUNS = 1000
_VALUE_CHARACTERS, _NAME_BYTES = 32, 200
_NAMING = ("job", "job.root", "job.project", "job.group", "job.name")
_PIECE = re.compile(r"""'[^']*'|"[^"]*"|.""", re.DOTALL)


class Axis(NamedTuple):
    """One setting, and the values to try."""

    key: str
    """As it was written, with any `+`."""
    path: str
    values: list[str]


class Combination(NamedTuple):
    label: str
    """Such as `learning_rate=0.01,width=64`. It depends on no other value, nor on the order."""
    overrides: list[str]


def combinations(over: Sequence[str], fixed: Sequence[str]) -> list[Combination]:
    """Every combination of the values, with the last setting changing fastest."""
    axes = [_axis(argument) for argument in over]
    if not axes:
        raise ConfigError("Say what to try, as in --over scheduler.learning_rate=1e-3,3e-3.")
    paths = [axis.path for axis in axes]
    others = [".".join(parse_override(each).keys) for each in fixed if each != "--"]
    for path, times in Counter([*paths, *set(others)]).items():
        if times > 1:
            raise ConfigError(f"{path} is given twice. Name all of its values in one --over.")
    if (total := math.prod(len(axis.values) for axis in axes)) > MAX_RUNS:
        raise ConfigError(f"That makes {total:,} runs, and a sweep takes up to {MAX_RUNS:,}.")
    names = short_names(paths)
    return [
        Combination(
            _bounded(",".join(sorted(f"{_word(names[a.path])}={_word(v)}" for a, v in chosen))),
            [f"{axis.key}={value}" for axis, value in chosen],
        )
        for chosen in itertools.product(*([(axis, v) for v in axis.values] for axis in axes))
    ]


def _axis(argument: str) -> Axis:
    if "=" not in argument or argument.startswith("~"):
        raise ConfigError(f"--over takes KEY=A,B, not '{redact_argument(argument)}'.")
    override = parse_override(argument)
    path, values = ".".join(override.keys), _split(override.text)
    if path in _NAMING:
        raise ConfigError(f"--over {path}: a sweep names its runs itself, in the job's group.")
    if redact_argument(argument) != argument:
        raise ConfigError(f"--over {path}: its values look like secrets, and would name the runs.")
    if "" in values:
        raise ConfigError(f"--over {path}: a value is empty. Write the values as A,B,C.")
    if repeated := [value for value, times in Counter(values).items() if times > 1]:
        raise ConfigError(f"--over {path}: {repeated[0]} is given twice.")
    return Axis(argument.removesuffix(f"={override.text}"), path, values)


def _split(text: str) -> list[str]:
    """At the commas that are outside brackets and quotes."""
    values, depth = [""], 0
    for piece in _PIECE.findall(text):
        depth += (piece in "([{") - (piece in ")]}")
        if piece == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += piece
    return [value.strip() for value in values]


def _word(text: str) -> str:
    """`text` as part of a folder's name. If that loses anything, a hash keeps it distinct."""
    word = re.sub(r"([^\w.+-]|\.{2,})+", "_", text)
    if word == text and len(word) <= _VALUE_CHARACTERS:
        return word
    return f"{word.strip('_.')[-_VALUE_CHARACTERS:]}-{_hash(text)}"


def _bounded(label: str) -> str:
    if len(label.encode()) <= _NAME_BYTES:
        return label
    return f"{label.encode()[:_NAME_BYTES].decode(errors='ignore')}-{_hash(label)}"


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]
