"""Which stored array goes into which leaf of the state, and what to say about the rest."""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from raytrain.checkpoint.reader import StepReader
from raytrain.config.checkpoint import CheckpointConfig
from raytrain.distributed import shards
from raytrain.errors import ConfigError, did_you_mean
from raytrain.records.formatting import some

Name = tuple[str, str]
"""An item, and a path in it."""


class Misfit(ConfigError):
    """Stored weights differ from the model's, in a way that a launch's settings could allow."""

    def __init__(self, difference: str, advice: str = "") -> None:
        super().__init__(f"{difference}\n{advice}".rstrip())
        self.difference = difference


@dataclasses.dataclass(frozen=True)
class ModelPaths:
    """What a model's paths mean to a checkpoint, beyond the arrays that it stores."""

    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """For each further path to a tied or shared array, the path that it is stored under."""
    once_omitted: frozenset[str] = frozenset()
    """Paths that a checkpoint may lack: release 0.1.0 left out some plain arrays and lone keys."""
    once_stored: frozenset[str] = frozenset()
    """Paths to ignore in a checkpoint: release 0.1.0 stored the values that a constructor sows."""
    adapter_scalings: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """LoRA's alpha over its rank, by the path of each layer that has an adapter."""
    merge_kernel: Callable[..., Any] | None = None
    """From a frozen layer's arrays by name, its shape and its scaling to a plain kernel."""

    @property
    def meta(self) -> dict[str, Any]:
        """What a checkpoint records of this."""
        recorded = {"aliases": self.aliases, "adapter_scalings": self.adapter_scalings}
        return {name: value for name, value in recorded.items() if value}


@dataclasses.dataclass
class Match:
    """How the paths that are offered fit those that are wanted."""

    loaded: list[str]
    resized: dict[str, str]
    """Loaded, but only where the shapes overlap."""
    misshapen: dict[str, str]
    missing: list[str]
    unused: list[str]

    def notes(self, noun: str) -> list[str]:
        """A line for each way in which the fit is not exact."""
        groups = {
            "not found there, so left at their initial values": self.missing,
            "found there but not used": self.unused,
            "of another shape, so left at their initial values": _with_reasons(self.misshapen),
            "of another shape, so copied where they overlap": _with_reasons(self.resized),
        }
        return [f"{noun} {what}: {some(names, 40)}" for what, names in groups.items() if names]


def _with_reasons(reasons: Mapping[str, str]) -> list[str]:
    return [f"{path} ({reason})" for path, reason in reasons.items()]


def match(wanted: Mapping[str, Any], offered: Mapping[str, Any], resize: bool) -> Match:
    """Compare abstract leaves with the shapes on offer, both by path."""
    result = Match([], {}, {}, [], [path for path in offered if path not in wanted])
    for path, leaf in wanted.items():
        if path not in offered:
            result.missing.append(path)
            continue
        ours, theirs = tuple(shards.as_stored(leaf).shape), tuple(offered[path])
        if ours != theirs:
            fits = resize and len(ours) == len(theirs) and not shards.is_key(leaf)
            (result.resized if fits else result.misshapen)[path] = f"saved {theirs}, now {ours}"
        if path not in result.misshapen:
            result.loaded.append(path)
    return result


def pair_up(
    wanted: Mapping[str, Sequence[str]], offered: Mapping[str, Sequence[str]]
) -> dict[str, str]:
    """Which offered array each wanted one gets. Both map an array to all the paths that name it.

    An offered array that nothing wants maps to itself, so that `match` reports it.
    """
    by_name = {name: path for path, names in offered.items() for name in names}
    pairs = {}
    for path, names in wanted.items():
        if found := [by_name[name] for name in names if name in by_name]:
            pairs[path] = found[0]
    used = set(pairs.values())
    return pairs | {path: path for path in offered if path not in used and path not in pairs}


def names_below(
    arrays: Collection[str], aliases: Mapping[str, str], module: str = ""
) -> dict[str, list[str]]:
    """For each array that a submodule can reach, the paths to it from there, its own first."""
    names: dict[str, list[str]] = {}
    for name, path in below({path: path for path in arrays} | dict(aliases), module).items():
        if path in arrays:
            names.setdefault(path, []).append(name)
    return names


def match_weights(
    wanted: Mapping[str, Any],
    shapes: Mapping[str, Any],
    dtypes: Mapping[str, Any],
    source: str,
    config: CheckpointConfig,
    excused: Collection[str],
) -> Match:
    """A `match` that refuses weights that do not fit the model. `excused` paths may be missing."""
    fit = match(wanted, shapes, config.dcp_allow_mismatched_size)
    if fit.misshapen and (config.strict_resume or not fit.loaded):
        listed = some(_with_reasons(fit.misshapen), 40, "\n  ")
        raise Misfit(
            f"The shapes in {source} differ from the model's:\n  {listed}",
            "Set checkpoint.dcp_allow_mismatched_size=true to copy the overlap, or "
            "checkpoint.strict_resume=false to leave them at their initial values.",
        )
    if not fit.loaded:
        raise ConfigError(
            f"Nothing in {source} matches the model. It has {some(fit.unused, 4) or 'no weights'}; "
            f"the model has {some(fit.missing, 4)}."
        )
    missing = [path for path in fit.missing if path not in excused]
    if config.strict_resume and (is_stacked := _stacks_differ(fit)) is not None:
        raise ConfigError(
            f"The layers in {source} are {'' if is_stacked else 'not '}stacked for a scan, unlike "
            f"the model's. Set model.scan_layers={str(is_stacked).lower()}, or export that run and "
            "name the folder as model.pretrained."
        )
    if config.strict_resume and (missing or fit.unused):
        raise Misfit(
            f"The weights in {source} differ from the model's."
            + (f"\n  Only in the model: {some(missing, 40)}" if missing else "")
            + (f"\n  Only in the source: {some(fit.unused, 40)}" if fit.unused else ""),
            "Set checkpoint.strict_resume=false to load those that match.",
        )
    wrong = [
        f"{path} (saved {dtypes[path]}, now {wanted[path].dtype})"
        for path in fit.loaded
        if path in dtypes and not _converts(str(dtypes[path]), str(wanted[path].dtype))
    ]
    if wrong:
        raise ConfigError(
            f"The types in {source} cannot be converted to the model's: {some(wrong, 40)}. "
            "To quantise weights, give checkpoint.init a loader that does."
        )
    return fit


def _stacks_differ(fit: Match) -> bool | None:
    """True if only the source stacks its layers, False if only the model does, else None."""
    for is_source, (stacked, numbered) in {
        True: (fit.unused, fit.missing),
        False: (fit.missing, fit.unused),
    }.items():
        if {re.sub(r"(^|/)layers/\d+/", r"\1layers/", path) for path in numbered}.intersection(
            stacked
        ):
            return is_source
    return None


def _converts(theirs: str, ours: str) -> bool:
    """False for a cast that would lose more than precision, or make numbers of quantised codes."""
    if "complex" in theirs:
        return "complex" in ours
    return ("float" in theirs) == ("float" in ours or "complex" in ours)


def ema_sources(reader: StepReader, ema: bool | str) -> dict[str, Name]:
    """By model path, the arrays of the EMA with this name; True means the first."""
    stored = reader.arrays.get("ema", {})
    names = reader.meta.get("ema") or list(dict.fromkeys(p.partition("/")[0] for p in stored))
    if not names:
        raise ConfigError(f"{reader.step} holds no EMA: the run that wrote it had none enabled.")
    name = ema if isinstance(ema, str) else names[0]
    if name not in names:
        raise ConfigError(f"{reader.step} has no EMA named '{name}'. {did_you_mean(name, names)}")
    return {path: ("ema", f"{name}/{path}") for path in below(stored, name)}


def below(flat: Mapping[str, Any], module: str) -> dict[str, Any]:
    """The entries inside a submodule, by their paths from there."""
    prefix = f"{module}/" if module else ""
    return {path[len(prefix) :]: value for path, value in flat.items() if path.startswith(prefix)}
