"""Builds the model that a checkpoint holds, without its arrays."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from loguru import logger

from raytrain import paths
from raytrain.config.compare import equivalent
from raytrain.config.core.describe import describe
from raytrain.config.core.lazy import Lazy
from raytrain.config.parse.builder import build_field
from raytrain.distributed import shards
from raytrain.errors import ConfigError
from raytrain.export.tensors import Weights
from raytrain.jobfile.loading import load_config
from raytrain.models.decoder.models import DecoderForCausalLM
from raytrain.records.formatting import some
from raytrain.trainer.model.skeleton import Skeleton
from raytrain.trainer.model.tree_model import make_skeleton


def rebuild(
    saved: Mapping[str, Any], weights: Weights, job: str | None, *, needed: bool
) -> tuple[Skeleton | None, Weights]:
    """The model of the config `saved`, and its weights.

    The model is None if its code is not at hand, and the export can do without.
    """
    seed = saved.get("trainer", {}).get("seed", 0)
    given = load_config(job).model if job else None
    try:
        factory = _factory(saved["model"], given)
        skeleton = make_skeleton(factory, (), "float32", seed)
    except ConfigError as error:
        if job or "pretrained" in saved["model"]:
            raise
        leaves = {path.rpartition("/")[2] for path in weights}
        if needed or any(name.startswith(("lora_", "int8_", "nf4_", "sparse_")) for name in leaves):
            raise ConfigError(
                f"This export needs the model's code: pass its job file with --job. ({error})"
            ) from None
        logger.warning(
            "The model's code is not at hand, so the weights keep their own names and get no "
            "config.json. If it is a built-in decoder, pass its job file with --job."
        )
        return None, weights
    model, head = skeleton.abstract_model, "lm_head/kernel"
    is_decoder = isinstance(model, DecoderForCausalLM) and "pretrained" in factory.kwargs
    if is_decoder and head in skeleton.shapes and head not in weights:
        # Release 0.1.0 tied the head if config.json said so, even where the files had their own.
        tied = Lazy(factory.target, {**factory.kwargs, "tie_word_embeddings": True})
        skeleton = make_skeleton(tied, (), "float32", seed)
    return skeleton, _fitted(weights, skeleton, seed)


def _fitted(weights: Weights, skeleton: Skeleton, seed: int) -> Weights:
    """The stored weights, checked against the model's paths and shapes.

    Arrays that older releases stored needlessly are dropped, and those that they left out are made
    anew.
    """
    known = skeleton.model_paths
    stored = {path: array for path, array in weights.items() if path not in known.once_stored}
    if omitted := known.once_omitted - stored.keys():
        stored |= _first_arrays(skeleton, seed, omitted)
    likes = {path: like for path, like in skeleton.shapes.items() if path not in skeleton.streams}
    wanted = {path: shards.as_stored(like).shape for path, like in likes.items()}
    for path in sorted(wanted.keys() | stored.keys()):
        found = stored[path].shape if path in stored else None
        if wanted.get(path) != found:
            raise ConfigError(
                f"The model has changed since the checkpoint: '{path}' is "
                f"{wanted.get(path, 'absent')} in it, but {found or 'absent'} in the checkpoint. "
                "Export with the code that trained it."
            )
    return stored


def _first_arrays(skeleton: Skeleton, seed: int, wanted: frozenset[str]) -> dict[str, np.ndarray]:
    """Some arrays as the constructor makes them, in the form that a checkpoint would hold."""
    logger.warning(f"Not in the checkpoint, so made by the constructor: {some(sorted(wanted))}")

    def make(seed: jax.Array) -> dict[str, jax.Array]:
        flat = {p: x for part in skeleton.initialize(seed) for p, x in paths.flatten(part).items()}
        return {p: shards.key_data(x) for p, x in flat.items() if p in wanted}

    return jax.device_get(jax.jit(make)(np.uint32(seed)))


def _factory(saved: Mapping[str, Any], given: Lazy | None) -> Lazy:
    """The call that built the model, with the arguments that it had in the run, overrides too."""
    if given is None:
        return build_field(saved, Lazy)

    def restore(value: Any, now: Any) -> Any:
        # Functions and classes of a job file are saved by a bare name, which cannot be imported.
        if isinstance(now, Lazy) and isinstance(value, Mapping) and "_target_" in value:
            named = {k: restore(v, now.kwargs.get(k)) for k, v in value.items() if k != "_target_"}
            return Lazy(value["_target_"] if "." in value["_target_"] else now.target, named)
        if equivalent(value, describe(now)):
            return now
        return build_field({"_target_": "builtins.dict", "value": value}, Lazy).kwargs["value"]

    return restore(saved, given)
