"""`checkpoint.init`: submodules' first weights, from checkpoints or from loaders of arrays."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from loguru import logger

from raytrain import paths
from raytrain.checkpoint import foreign, matching
from raytrain.checkpoint.adapters import allow_for_adapters
from raytrain.checkpoint.assembly import Assembly
from raytrain.checkpoint.lora_names import is_adapter
from raytrain.checkpoint.matching import Match, Name
from raytrain.checkpoint.reader import StepReader, agreed_steps
from raytrain.config.core.lazy import Lazy
from raytrain.config.root import Config
from raytrain.distributed import shards
from raytrain.distributed.agreement import Agreement
from raytrain.errors import ConfigError, did_you_mean
from raytrain.records.formatting import some
from raytrain.run.checkpoint_paths import find_checkpoint
from raytrain.run.checkpoint_search import locate
from raytrain.run.checkpoints import Damaged


@dataclasses.dataclass
class Entry:
    """One entry of `checkpoint.init`, matched with the model but not yet read."""

    title: str
    fit: Match
    offers: dict[Name, Any]
    """For each leaf to fill: a name in `reader` or a `Merge` of several, or else an array."""
    reader: StepReader | None

    def load(self, assembly: Assembly) -> None:
        if self.reader is None:
            for name, array in self.offers.items():
                assembly.take(name, array)
            return
        try:
            assembly.read(self.reader, self.offers)
        except Damaged as error:
            raise ConfigError(f"{self.title} is damaged: {error}.") from None


def plan_init(config: Config, assembly: Assembly, ranks: Agreement) -> list[Entry]:
    """Match every entry with the model that is wanted. Of nested ones the inner wins."""
    model, known = assembly.wanted.get("model", {}), assembly.model_paths
    entries: list[Entry] = []
    fillers: dict[Name, str] = {}  # The key of the entry that fills each leaf.
    for key in sorted(config.checkpoint.init, key=lambda key: -len(_module(key))):
        module, source = _module(key), config.checkpoint.init[key]
        if not (reached := matching.names_below(model, known.aliases, module)):
            every = [*model, *known.aliases]
            modules = {path[: m.start()] for path in every for m in re.finditer("/", path)}
            raise ConfigError(
                f"checkpoint.init: the model has no submodule '{key}'. "
                + did_you_mean(module, modules)
            )
        # From here on, an array goes by its first path from the submodule.
        places = {names[0]: path for path, names in reached.items()}
        wanted = {name: model[path] for name, path in places.items()}
        ours = {names[0]: names for names in reached.values()}
        field = f"checkpoint.init[{key!r}]"
        reader = None
        if isinstance(source, Lazy):
            title = f"the loader of {field}"
            offered = _from_loader(source, wanted, ours, field)
            shapes = {path: array.shape for path, array in offered.items()}
            # Whole numbers are a fair way to write real ones.
            kinds = {p: x.dtype for p, x in offered.items() if _is_inexact(x)}
        else:
            reader, part = _open(config, source, field, ranks, module, wanted)
            title = f"{field} ({reader.step})"
            found = _from_checkpoint(reader, part, module, ours)
            found = {p: at for p, at in found.items() if _join(module, p) not in known.once_stored}
            scalings = matching.below(
                {f"{p}/": x for p, x in known.adapter_scalings.items()}, module
            )
            scalings = {path.removesuffix("/"): scaling for path, scaling in scalings.items()}
            offer = allow_for_adapters(found, wanted, scalings, reader, config.checkpoint)
            offered = {path: offer.source(path, {}) for path in offer.shapes}
            shapes, kinds = offer.shapes, offer.dtypes

        # A source may well lack adapters or a new head, so only its own extras must be explained.
        fit = matching.match_weights(wanted, shapes, kinds, title, config.checkpoint, wanted)
        names = {path: ("model", place) for path, place in places.items()}
        fit.missing = [p for p in fit.missing if names[p] not in fillers and not is_adapter(p)]
        offers = {names[path]: offered[path] for path in fit.loaded if names[path] not in fillers}
        for path in fit.loaded:
            other = fillers.setdefault(names[path], key)
            is_inner = f"{_module(other)}/".startswith(f"{module}/" if module else "")
            if not is_inner and ranks.rank == 0:
                logger.warning(
                    f"{field}: '{_join(module, path)}' is shared with '{other}', and is loaded "
                    "from that entry."
                )
        fit.resized = {names[path][1]: why for path, why in fit.resized.items()}
        entries.append(Entry(title, fit, offers, reader))
    return entries


def _from_checkpoint(
    reader: StepReader, part: str, module: str, ours: Mapping[str, list[str]]
) -> dict[str, str]:
    """Where the checkpoint stores each array of its submodule `part`, by our path to it."""
    stored, aliases = reader.arrays.get("model", {}), reader.meta.get("aliases", {})
    every = {name for names in ours.values() for name in names}
    if not part and every.isdisjoint([*stored, *aliases]):
        part = module if matching.names_below(stored, aliases, module) else ""
    reached = matching.names_below(stored, aliases, part)
    places = {names[0]: path for path, names in reached.items()}
    pairs = matching.pair_up(ours, {names[0]: names for names in reached.values()})
    return {path: places[theirs] for path, theirs in pairs.items()}


def _from_loader(
    loader: Lazy, wanted: Mapping[str, Any], ours: Mapping[str, list[str]], field: str
) -> dict[str, Any]:
    """The loader's arrays. It may give a shared one under any of its paths, or under several."""
    first = {name: path for path, names in ours.items() for name in names}
    offered: dict[str, Any] = {}
    for name, array in _call_loader(loader, wanted, field).items():
        path = first.get(name, name)
        if path in offered and not np.array_equal(_whole(offered[path]), _whole(array)):
            raise ConfigError(
                f"{field}: {some(ours.get(path, [path]))} are one array in the model, but the "
                "loader gives them different values."
            )
        offered[path] = shards.key_data(array)
    return offered


def _whole(array: Any) -> np.ndarray:
    return np.asarray(shards.key_data(array)[shards.slices(shards.whole(array.shape))])


def _is_inexact(array: Any) -> bool:
    return bool(re.search("float|complex", str(getattr(array, "dtype", ""))))


def _module(key: str) -> str:
    return key.replace(".", "/").strip("/")


def _join(module: str, path: str) -> str:
    return f"{module}/{path}" if module else path


def _open(
    config: Config, source: str, field: str, ranks: Agreement, module: str, wanted: Collection[str]
) -> tuple[StepReader, str]:
    path, _, part = source.partition("#")
    part, timeout = _module(part), config.checkpoint.timeout
    (step,) = agreed_steps(lambda: [find_checkpoint(locate(config, path), True)], ranks, timeout)
    expected = {_join(top, name) for top in (part, part or module) for name in wanted}
    try:
        return StepReader(step, ranks, timeout, expected), part
    except Damaged as error:
        raise ConfigError(f"{field}: {step} is damaged: {error}.") from None


def _call_loader(loader: Lazy, wanted: Mapping[str, Any], field: str) -> dict[str, Any]:
    built = loader.build()
    if callable(built):
        built = built(paths.nest(wanted))
    flat = paths.flatten(built) if isinstance(built, Mapping) else None
    if flat and wanted.keys().isdisjoint(flat):  # It may be a tree that Orbax has restored.
        flat = {path: flat[at] for path, at in foreign.weight_paths(flat, wanted).items()}
    if flat is None or not all(hasattr(array, "shape") for array in flat.values()):
        raise ConfigError(
            f"{field}: the loader must give a dict of arrays, nested or by path, or a function "
            f"that returns one. It gave {type(built).__name__}, or one with other things inside."
        )
    return {path if path in wanted else _module(path): array for path, array in flat.items()}
