"""The classes that config sections derive from."""

import json
import warnings
from collections.abc import Mapping
from typing import Any, Self

from raytrain.config.core.fields import BaseSection, Choice, refusals
from raytrain.config.parse.builder import build_section
from raytrain.errors import ConfigError


class Section(BaseSection):
    """An immutable group of typed fields. Each field's docstring is its documentation."""

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`, for values that it keeps whole: not arrays or secrets."""
        return build_section(cls, data)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """The inverse of `to_json`."""
        try:
            data = json.loads(text)
        except ValueError as error:
            raise ConfigError(f"{cls.__name__}: the text is not JSON: {error}") from None
        return cls.from_dict(data)


class TolerantSection(Section):
    """A section whose `from_dict` skips unknown keys. Jobs and overrides still refuse them."""

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`. Warns of unknown keys, and drops them."""
        if not isinstance(data, Mapping) or "_target_" in data:
            return super().from_dict(data)
        owner = cls.named(str(data["name"])) if issubclass(cls, Choice) and "name" in data else cls
        refused = refusals(owner)
        known = {*owner.model_fields, *owner.__class_vars__ & {"name"}}
        kept = {}
        for key, value in data.items():
            # A refused field that holds a value asks for something, so it stays and is an error.
            if key in known or (key in refused and value is not None):
                kept[key] = value
            else:
                message = f"Ignoring '{key}', which {owner.explain_unknown(str(key))}"
                warnings.warn(message, stacklevel=2)
        return super().from_dict(kept)
