"""The base of every config section: immutable typed fields, and the errors that name them."""

import json
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NoReturn, Self

import pydantic

from raytrain.config.core.describe import Described, describe, describe_items
from raytrain.config.core.frozen import freeze, same
from raytrain.errors import ConfigError, did_you_mean
from raytrain.redaction import is_secret, redact

Problem = tuple[tuple[Any, ...], str]
"""The keys that lead to a field, and what is wrong with it."""

_PLACES = {
    "Config": "",
    "CheckpointConfig": "checkpoint",
    "ClusterConfig": "cluster",
    "JobConfig": "job",
    "ModelParallelConfig": "model_parallel",
    "NotifyConfig": "notify",
    "RecoveryConfig": "recovery",
    "SchedulerConfig": "scheduler",
    "TrainerConfig": "trainer",
}
"""The path of each section that has only one place in a config. Errors use it as overrides do."""


class FieldError(ConfigError):
    """Invalid fields. Each section around them adds its own key as the error passes through."""

    def __init__(self, problems: Sequence[Problem], owner: str = "") -> None:
        super().__init__(list(dict.fromkeys(problems)), owner)
        self.problems: list[Problem] = self.args[0]
        self.owner = owner

    def under(self, *keys: Any) -> "FieldError":
        """The same problems, with `keys` put before each path."""
        return FieldError([((*keys, *path), message) for path, message in self.problems])

    def __str__(self) -> str:
        lines = []
        for keys, message in self.problems:
            path = ".".join(map(str, (self.owner, *keys) if self.owner else keys))
            named = message.startswith((f"{path}.", f"{path} ", f"{path}:", f"{path}="))
            lines.append(message if named or not path else f"{path}: {message}")
        return "\n".join(lines)


class BaseSection(pydantic.BaseModel, Described):
    """An immutable group of typed fields: all that the parser needs to know of a `Section`."""

    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        arbitrary_types_allowed=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    refused_fields: ClassVar[Mapping[str, str]] = {}
    """Fields that other trainers have and that would do nothing here, with what to use instead."""
    none_clears_text: ClassVar[bool] = True
    """Whether an override of `none` empties a field whose default is the empty text."""

    def __init__(self, /, **fields: Any) -> None:
        owner = _PLACES.get(type(self).__name__, type(self).__name__)
        try:
            super().__init__(**fields)
        except pydantic.ValidationError as error:
            raise FieldError(list(self._problems(error, fields)), owner) from None
        for name, value in fields.items():
            # pydantic takes True for 1, which hides a value given to the wrong field.
            if isinstance(value, bool) and type(self.__dict__.get(name)) in (int, float):
                raise FieldError([((name,), f"must be a number, not {value}.")], owner)
        self.__dict__.update({name: freeze(value) for name, value in self.__dict__.items()})

    @classmethod
    def explain_unknown(cls, name: str) -> str:
        """Why `name` cannot be set on this section, and what to set instead."""
        if reason := refusals(cls).get(name):
            return f"is not supported. {reason}"
        return f"is not a field of {cls.__name__}. {did_you_mean(name, cls.model_fields)}"

    @classmethod
    def _problems(cls, error: pydantic.ValidationError, fields: Any) -> Iterator[Problem]:
        """pydantic's errors as `Problem`s."""
        for item in error.errors(include_url=False):
            path = _given_path(item["loc"], fields)
            cause = item.get("ctx", {}).get("error")
            if isinstance(cause, FieldError):
                yield from cause.under(*path).problems
            elif isinstance(cause, Exception):
                yield path, str(cause)
            elif item["type"] == "extra_forbidden":
                yield path, cls.explain_unknown(str(path[-1]))
            elif item["type"] == "missing" and len(path) == 1 and path[0] not in fields:
                yield missing_field(cls, path[0])
            else:
                yield path, _expectation(item["msg"], item["input"], path)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            self.__delattr__(name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"{type(self).__name__}.{name} cannot change: a config is immutable. "
            f"Make a changed copy with config.override(...) or .replace({name}=...)."
        )

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and same(self._values(), other._values())

    def __hash__(self) -> int:
        values = self._values().values()
        return hash(tuple(v for v in values if isinstance(v, str | int | float | BaseSection)))

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        for name, value in self._values().items():
            yield name, describe(value, name) if isinstance(value, str | Mapping) else value

    def _values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in type(self).model_fields}

    def _as_data(self, name: str, depth: int) -> dict[str, Any]:
        fields = self._values()
        data = describe_items(fields, "", depth)
        if isinstance(fields.get("credentials"), str) and "{" not in fields["credentials"]:
            data["credentials"] = fields["credentials"]  # In a section, this is a file's name.
        return data

    def given(self) -> dict[str, Any]:
        """The fields that were set, as opposed to left at their defaults."""
        return {name: v for name, v in self._values().items() if name in self.model_fields_set}

    def replace(self, **fields: Any) -> Self:
        """A checked copy with other values for some fields."""
        return type(self)(**{**self.given(), **fields})

    def to_dict(self) -> dict[str, Any]:
        """Every field as JSON data that is the same in any process and holds no secret."""
        return describe(self)

    def to_json(self) -> str:
        """`to_dict()` as text."""
        return json.dumps(self.to_dict(), indent=2)


class Choice(BaseSection):
    """A family of sections, of which YAML and overrides select one by the key `name`."""

    @classmethod
    def named(cls, name: str | None) -> type["Choice"]:
        """The class of this name, or for None the default one. Raises ConfigError."""
        raise NotImplementedError


def refusals(cls: type[BaseSection]) -> dict[str, str]:
    """The `refused_fields` of a section and of its bases. A subclass's reason wins."""
    tables = (vars(base).get("refused_fields", {}) for base in reversed(cls.__mro__))
    return {name: reason for table in tables for name, reason in table.items()}


def missing_field(cls: type[BaseSection], name: str) -> Problem:
    """The problem of a required field that was left out. It quotes the field's docstring."""
    meaning = " ".join((cls.model_fields[name].description or "").split())
    return (name,), f"is required. {meaning}".strip()


def _given_path(location: Sequence[Any], value: Any) -> tuple[Any, ...]:
    """pydantic's location of an error, without the labels that it adds for a union's members."""
    path = []
    for depth, key in enumerate(location):
        if isinstance(value, Mapping) and (key in value or depth == 0):
            value = value.get(key)
        elif isinstance(value, list | tuple) and isinstance(key, int) and key < len(value):
            value = value[key]
        else:
            continue
        path.append(key)
    return tuple(path)


def _expectation(message: str, value: Any, path: tuple[Any, ...]) -> str:
    """pydantic's message in raytrain's wording, with the given value unless it may be secret."""
    message = message.replace("Input should", "must").split(", unable to parse")[0]
    if isinstance(value, Mapping) or (path and is_secret(str(path[-1]))):
        return f"{message}."
    shown = repr(redact(value)[:80]) if isinstance(value, str) else reprlib.repr(value)
    return f"{message}, not {shown}."
