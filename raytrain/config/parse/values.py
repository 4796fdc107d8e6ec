"""Reads a value that was typed as text, by the type that its place in the config has."""

import contextlib
import dataclasses
import decimal
import enum
import inspect
import pathlib
import re
import typing
from typing import Any

from raytrain.config.core.names import import_name
from raytrain.config.parse.kinds import Like, member, members, sequence_member, wants_callable
from raytrain.errors import ConfigError, did_you_mean

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d+)([eE][-+]?\d{1,3})?")
_SPECIAL = re.compile(r"(?i)[-+]?\.?(inf|infinity|nan)")


@dataclasses.dataclass(frozen=True)
class Text:
    """A scalar from a command line or a YAML file, whose type is not known yet."""

    text: str
    quoted: bool = False
    commas: bool = False
    """Whether `1,2` is a sequence even where no type says so, as it is on a command line."""


def parse(value: Text, kind: Any) -> Any:
    """The value that the text stands for in a place of type `kind`."""
    text, word = value.text, value.text.strip().lower()
    if isinstance(kind, Like):
        return _parse_like(value, kind.example)
    options = members(kind)
    if not value.quoted and word in ("none", "null", "~", ""):
        keeps_word = word == "none" and any("none" in typing.get_args(o) for o in options)
        if type(None) in options and not keeps_word and not (word == "" and value.commas):
            return None
        if word != "none" and str in options and not value.commas:
            return ""
        if word in ("none", "null") and sequence_member(kind) and str not in options:
            return ()
    if value.quoted and str in options:
        return text
    literals = [option for option in options if typing.get_origin(option) is typing.Literal]
    listed = [choice for option in literals for choice in typing.get_args(option)]
    for choice in listed:
        if str(choice).lower() == word:
            return choice
    if bool in options and word in _BOOLEANS:
        return _BOOLEANS[word]
    if (int in options or float in options) and (number := _number(word)) is not None:
        if int in options and (isinstance(number, int) or (float not in options and _whole(word))):
            return int(decimal.Decimal(word))
        if float in options:
            return float(number)
    if bool in options and word in ("0", "1"):
        return word == "1"
    if choices := member(kind, enum.Enum):
        return _enum(text, choices)
    if str in options:
        return text
    if member(kind, pathlib.PurePath):
        return pathlib.Path(text)
    if wants_callable(kind):
        return import_name(text.strip())
    if literals and len(literals) == len(set(options) - {type(None)}):
        raise ConfigError(f"cannot be '{text}'. {did_you_mean(text, map(str, listed))}")
    if all(option in (bool, int, float, type(None)) for option in options):
        raise ConfigError(f"must be {_expected(options)}, not {text!r}.")
    return guess(value)


def guess(value: Text) -> Any:
    """The value that the text stands for where nothing says what type it has."""
    word = value.text.strip().lower()
    if value.quoted or (value.commas and not word):
        return value.text
    if word in ("none", "null", "~", ""):
        return None
    if word in _BOOLEANS:
        return _BOOLEANS[word]
    if re.fullmatch(r"[-+]?0\d+", word):
        return value.text  # 007 is a name more often than a number.
    number = _number(word)
    return value.text if number is None else number


def _parse_like(value: Text, example: Any) -> Any:
    """Parse text for a place with no annotation, by the type of a value that it once held."""
    guessed = guess(value)
    numeric = type(example) in (int, float) and _number(value.text.strip()) is not None
    if guessed is None or (value.quoted and not numeric):
        return guessed
    if isinstance(example, enum.Enum | bool | str | pathlib.PurePath):
        return parse(value, type(example))
    if isinstance(example, int | float):
        # A default of 0 does not say that 0.1 is wrong.
        whole = isinstance(example, int) and _whole(value.text.strip())
        return parse(value, int if whole else float)
    if callable(example) and isinstance(guessed, str):
        # A class is often a dtype, for which a bare name will do.
        return guessed if inspect.isclass(example) and "." not in guessed else import_name(guessed)
    return guessed


def _number(word: str) -> int | float | None:
    with contextlib.suppress(ValueError):
        if _SPECIAL.fullmatch(word):
            return float(word.replace(".", ""))
        if _NUMBER.fullmatch(word):
            return float(word) if re.search("[.eE]", word) else int(word)
    return None


def _whole(word: str) -> bool:
    """Whether the text is a whole number, in any notation, such as `1e3`."""
    if not _NUMBER.fullmatch(word) or _number(word) is None:
        return False
    number = decimal.Decimal(word)
    return number == number.to_integral_value()


def _enum(text: str, choices: type[enum.Enum]) -> enum.Enum:
    for choice in choices:
        if text in (choice.name, str(choice.value)):
            return choice
    raise ConfigError(f"cannot be '{text}'. {did_you_mean(text, choices.__members__)}")


def _expected(options: list[Any]) -> str:
    words = {bool: "true or false", int: "a whole number", float: "a number", type(None): "none"}
    shown = [words[option] for option in options if option is not int or float not in options]
    return " or ".join(shown)
