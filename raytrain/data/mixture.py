"""Several named sources, drawn from by weight."""

import bisect
import functools
import itertools
import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from raytrain.data.base import check_source, is_endless
from raytrain.data.stream import Stream
from raytrain.errors import ConfigError, did_you_mean

# Without one of these, a language example is predicted everywhere and is one segment: all ones.
_OPTIONAL = ("loss_mask", "segment_ids")


class Part(NamedTuple):
    """A source that is not itself a mixture, and its share of the examples."""

    name: str
    source: Any
    share: float


class Mixture:
    """Training draws from `sources` in proportion to `weights` (default: equally).

    Each source has its own position and epochs, kept under its name. A weight of 0 pauses a
    source. Indexed directly, as validation does, a mixture is its sources one after another.
    """

    def __init__(
        self, sources: Mapping[str, Any], weights: Mapping[str, float] | None = None
    ) -> None:
        if not isinstance(sources, Mapping) or not sources:
            raise ConfigError("Mixture: sources must be a dict of at least one named source.")
        for name, source in sources.items():
            if not isinstance(name, str) or not name or "/" in name:
                raise ConfigError(f"Mixture: name a source with text without '/', not {name!r}.")
            check_source(source, f"Mixture source '{name}'")
        shares = _shares(sources, dict.fromkeys(sources, 1) if weights is None else weights)
        self.parts = [
            Part(f"{name}/{part.name}".rstrip("/"), part.source, shares[name] * part.share)
            for name in sorted(sources)
            for part in parts_of(sources[name])
        ]
        self._active = [part.source for part in self.parts if part.share]
        self._has_stream = any(isinstance(source, Stream) for source in self._active)

    @functools.cached_property
    def _starts(self) -> list[int]:
        if self._has_stream:
            raise TypeError("A mixture with a stream in it has no length and no index.")
        return [0, *itertools.accumulate(map(len, self._active))]

    def __len__(self) -> int:
        total = self._starts[-1]
        return next((len(s) for s in self._active if is_endless(s)), total)

    def __getitem__(self, index: int) -> Any:
        if not 0 <= index < self._starts[-1]:
            raise IndexError(f"index {index} is outside a mixture of {len(self)} examples")
        which = bisect.bisect_right(self._starts, index) - 1
        return self.complete(self._active[which][index - self._starts[which]])

    def complete(self, data: Any) -> Any:
        """Add the optional language fields that other sources have, to an example or a batch."""
        if not isinstance(data, Mapping) or "tokens" not in data:
            return data
        shape = np.shape(data["tokens"])
        missing = {k: np.ones(shape, dtype) for k, dtype in self._optional.items() if k not in data}
        return {**data, **missing}

    @functools.cached_property
    def _optional(self) -> dict[str, np.dtype]:
        samples = [sample for s in self._active if isinstance(sample := _first(s), Mapping)]
        return {k: np.asarray(s[k]).dtype for s in samples for k in _OPTIONAL if k in s}


def _first(source: Any) -> Any:
    if isinstance(source, Stream):
        return next(iter(source._open(0, 0, 0, "shard 0 of a mixture's stream")), None)
    return source[0]


def has_stream(source: Any) -> bool:
    """Whether it is a stream, or a mixture that draws from one."""
    return any(part.share and isinstance(part.source, Stream) for part in parts_of(source))


def parts_of(source: Any) -> list[Part]:
    """Any source as a mixture: a plain one is a single part with no name."""
    return source.parts if isinstance(source, Mixture) else [Part("", source, 1.0)]


def with_optional_fields(source: Any, data: Any) -> Any:
    """An example or batch of `source`. Of a mixture, it gets the fields that other parts have."""
    return source.complete(data) if isinstance(source, Mixture) else data


def _shares(sources: Mapping[str, Any], weights: Mapping[str, float]) -> dict[str, float]:
    """The checked weights, scaled to add up to 1."""
    if not isinstance(weights, Mapping):
        raise ConfigError("Mixture: weights must be a dict with a number for each source's name.")
    for name, weight in weights.items():
        if name not in sources:
            hint = did_you_mean(str(name), sources)
            raise ConfigError(f"Mixture: weights names '{name}', which is not a source. {hint}")
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
            raise ConfigError(f"Mixture: the weight of '{name}' must be 0 or more, not {weight!r}.")
    if missing := [name for name in sources if name not in weights]:
        raise ConfigError(f"Mixture: weights lacks '{missing[0]}'. Give it one; 0 pauses it.")
    if not (total := math.fsum(weights.values())):
        raise ConfigError("Mixture: every weight is 0. Raise at least one.")
    return {name: float(weight) / total for name, weight in weights.items()}
