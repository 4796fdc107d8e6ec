"""Loads the weights to evaluate onto a mesh, and nothing else of a checkpoint."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from raytrain import paths
from raytrain.checkpoint.assembly import Assembly
from raytrain.checkpoint.load import weight_sources
from raytrain.checkpoint.matching import Misfit, ModelPaths
from raytrain.checkpoint.reader import StepReader, agreed_steps
from raytrain.checkpoint.start import Starter
from raytrain.config.root import Config
from raytrain.distributed import shards
from raytrain.distributed.agreement import Agreement
from raytrain.errors import ConfigError, StorageError
from raytrain.optim.evaluation import evaluation_weights
from raytrain.run.checkpoint_search import find_steps, first_whole
from raytrain.run.checkpoints import Damaged
from raytrain.storage.location import Location


class Weights(NamedTuple):
    """A model's variables on the devices, as nested dicts, and where they came from."""

    variables: dict[str, Any]
    step: Location
    meta: dict[str, Any]
    ema: str | None
    """The name of the average among them."""


class WeightsLoader:
    """Fills one model from any checkpoint that fits it exactly. All ranks make the same calls."""

    def __init__(
        self,
        config: Config,
        like: dict[str, Any],
        model_paths: ModelPaths,
        initialize: Callable[[], dict[str, Any]],
        ranks: Agreement,
    ) -> None:
        """`like` has the variables' sharded shapes. `initialize` gives new adapters values."""
        exact = config.checkpoint.replace(strict_resume=True, dcp_allow_mismatched_size=False)
        self._config, self._timeout = config.replace(checkpoint=exact), exact.timeout
        self._like, self._wanted = like, shards.by_path(like)
        self._model_paths, self._initialize, self._ranks = model_paths, initialize, ranks

    def load(self, path: str | None, ema: bool | str | None) -> Weights:
        """With `ema` None, the weights that validation used: the first average, if there is one."""
        steps = self._find(path)
        while True:
            try:
                return self.load_step(steps[0], ema)
            except (Damaged, StorageError) as error:
                # A live run deletes old steps as it saves new ones.
                earlier, steps = steps, self._find(path)
                if steps[0] == earlier[0] and isinstance(error, StorageError):
                    raise
                if steps[0] == earlier[0]:
                    warn = self._ranks.rank == 0
                    return first_whole(steps, lambda step: self.load_step(step, ema), warn)[1]

    def _find(self, path: str | None) -> list[Location]:
        return agreed_steps(lambda: find_steps(self._config, path), self._ranks, self._timeout)

    def load_step(self, step: Location, ema: bool | str | None) -> Weights:
        reader = StepReader(step, self._ranks, self._timeout, self._wanted)
        averages = reader.meta.get("ema") or []
        ema = bool(averages) if ema is None else ema
        corrections = weight_sources(reader, ema)[1]
        inputs = {
            path: self._like_input(reader, path, correction.weight)
            for correction in corrections
            for path in correction.inputs
        }
        wanted = {"model": self._like, "optim": inputs}
        assembly = Assembly(wanted, lambda: {"model": self._initialize()}, None, self._model_paths)
        try:
            items = Starter(self._config, self._ranks, assembly).weights(reader, ema)
        except Misfit as error:  # A launch may take part of a checkpoint, but a score may not.
            advice = "Give the job the overrides that the run was launched with."
            raise ConfigError(f"{error.difference}\n{advice}") from None
        variables = items["model"]
        if corrections:
            corrected = evaluation_weights(paths.flatten(variables), items["optim"], corrections)
            variables = jax.device_put(
                paths.nest(corrected), jax.tree.map(lambda x: x.sharding, self._like)
            )
        name = next(iter(averages), "ema") if ema is True else ema or None
        return Weights(variables, step, reader.meta, name)

    def _like_input(self, reader: StepReader, path: str, weight: str) -> jax.ShapeDtypeStruct:
        """An array of a schedule-free or SAM optimizer, sharded like the weight it corrects."""
        if (like := self._wanted.get(weight)) is None:
            raise ConfigError(
                f"The optimizer of {reader.step} is evaluated at other weights than it trains, and "
                f"the model has no '{weight}'. Give the job the overrides that the run had."
            )
        entry = reader.arrays["optim"][path]
        shape, whole = tuple(entry["shape"]), NamedSharding(like.sharding.mesh, PartitionSpec())
        sharding = like.sharding if shape == like.shape else whole
        return jax.ShapeDtypeStruct(shape, jnp.dtype(entry["dtype"]), sharding=sharding)
