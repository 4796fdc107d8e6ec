"""Reading checkpoints in one process, with no cluster and no mesh."""

import functools
import json
import math
import os
from typing import Any

import jax
import numpy as np

from raytrain import paths
from raytrain.checkpoint.matching import Name, ema_sources
from raytrain.checkpoint.reader import Request, StepReader
from raytrain.distributed import shards, trees
from raytrain.distributed.agreement import Agreement
from raytrain.distributed.host_values import decode
from raytrain.errors import ConfigError, did_you_mean
from raytrain.optim.evaluation import Correction, evaluation_weights, find_corrections
from raytrain.run.checkpoint_paths import find_candidates
from raytrain.run.checkpoint_search import first_whole
from raytrain.storage.location import Location


def load_params(path: str | os.PathLike[str] | Location, ema: bool | str = False) -> dict[str, Any]:
    """The whole model as a nested dict of NumPy arrays, from a step, a checkpoints folder or a run.

    With `ema`, True for the first or else a name, the averages replace the weights that they
    follow. Without, a schedule-free optimizer's weights are those that it is evaluated at.
    Checksums are verified; in a folder, a damaged step gives way to the one before it. The
    path may also name a checkpoint that plain Orbax wrote.
    """
    steps = find_candidates(path, foreign=True)
    return first_whole(steps, lambda step: _load(read_alone(step), ema), warn=True)[1]


def load_state(path: str | os.PathLike[str] | Location, like: Any = None) -> Any:
    """The state that a loop committed, as NumPy arrays, from a step, a checkpoints folder or a run.

    Lists and tuples come as lists, other nodes as dicts, and typed random keys as their bits. With
    `like`, a state or its `jax.eval_shape`, the result has that structure, and its types of key.
    Of the built-in trainer's checkpoint, it gives a dict of all items, such as `model` and `optim`.
    """
    steps = find_candidates(path)
    return first_whole(steps, lambda step: _load_state(read_alone(step), like), warn=True)[1]


def _load_state(reader: StepReader, like: Any) -> Any:
    loop = reader.meta.get("loop")
    names = [(item, path) for item, held in reader.arrays.items() for path in held]
    flat: dict[str, Any] = read_arrays(reader, {n[1] if loop else "/".join(n): n for n in names})
    forms = loop["forms"]["leaves"] if loop else {}
    flat |= {path: scalar_of(form) for path, form in forms.items() if "value" in form}
    if like is None:
        return _filled(decode(json.loads(loop["outline"])), flat) if loop else paths.nest(flat)

    leaves, structure = jax.tree.flatten(like)
    for number, (path, leaf) in enumerate(zip(trees.leaf_paths(like, "like"), leaves, strict=True)):
        if not (trees.is_array(leaf) or type(leaf) in trees.SCALARS):
            continue
        if path not in flat:
            raise ConfigError(f"like: {reader.step} has no '{path}'. {did_you_mean(path, flat)}")
        is_key = trees.is_array(leaf) and shards.is_key(leaf)
        leaves[number] = shards.wrap_keys(flat[path], leaf) if is_key else flat[path]
        if (shape := np.shape(leaves[number])) != np.shape(leaf):
            raise ConfigError(
                f"like: '{path}' has the shape {np.shape(leaf)}, but {shape} in {reader.step}."
            )
    return jax.tree.unflatten(structure, leaves)


def scalar_of(form: dict[str, Any]) -> Any:
    """The Python scalar that a loop's leaf was. JSON holds a complex number as a pair."""
    return complex(*form["value"]) if isinstance(form["value"], list) else form["value"]


def _filled(outline: Any, flat: dict[str, Any]) -> Any:
    if isinstance(outline, dict):
        return {key: _filled(node, flat) for key, node in outline.items()}
    if isinstance(outline, list):
        return [_filled(node, flat) for node in outline]
    return outline and flat[outline]


def verify(step: Location) -> None:
    """Read every byte of a step. Raises `Damaged` unless all are as they were written."""
    reader = read_alone(step)
    reader.read([Request(item, path) for item, held in reader.arrays.items() for path in held])


def read_alone(step: Location) -> StepReader:
    """A reader for this process alone, with no time limit."""
    return StepReader(step, Agreement(size=1), timeout=math.inf)


def weight_sources(reader: StepReader, ema: bool | str) -> tuple[dict[str, Name], list[Correction]]:
    """Where each weight is stored, and what turns it into the one to evaluate."""
    sources = {path: ("model", path) for path in reader.arrays.get("model", {})}
    if ema:
        sources |= ema_sources(reader, ema)
    return sources, [] if ema else find_corrections(reader.arrays.get("optim", {}))


def _load(reader: StepReader, ema: bool | str) -> dict[str, Any]:
    sources, corrections = weight_sources(reader, ema)
    state = {path: ("optim", path) for correction in corrections for path in correction.inputs}
    weights = read_arrays(reader, sources)
    if corrections:
        weights = evaluation_weights(weights, read_arrays(reader, state), corrections)
    return paths.nest({path: np.asarray(weight) for path, weight in weights.items()})


def read_arrays(reader: StepReader, sources: dict[str, Name]) -> dict[str, np.ndarray]:
    """The whole stored array for each key of `sources`."""
    flat: dict[str, np.ndarray] = {}

    def keep(key: str, array: np.ndarray, blocks: dict[Any, np.ndarray]) -> None:
        (flat[key],) = blocks.values()

    reader.read([Request(*name, functools.partial(keep, key)) for key, name in sources.items()])
    return {key: flat[key] for key in sources}
