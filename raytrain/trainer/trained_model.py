"""A job's model with the weights of a checkpoint, outside any run: `rt.load_model`."""

import os
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from loguru import logger

from raytrain.checkpoint.weights import Weights, WeightsLoader
from raytrain.config.compare import training_changes
from raytrain.config.root import Config, require_model
from raytrain.distributed.agreement import Agreement
from raytrain.engine.mesh import make_mesh
from raytrain.trainer.program import Program
from raytrain.trainer.state import from_items, to_items


class TrainedModel:
    """A program whose state is the weights alone, and the means to fill that state."""

    def __init__(self, config: Config, mesh: Mesh, ranks: Agreement) -> None:
        self._config, self._rank = config, ranks.rank
        self.program = Program(config.replace(ema=None), mesh, weights_only=True)
        self._spec = spec = self.program.spec
        like, model_paths = (
            to_items(spec.abstract)["model"],
            self.program.parts.skeleton.model_paths,
        )
        self.loader = WeightsLoader(config, like, model_paths, self._initialize, ranks)

    def load(self, path: str | None, ema: bool | str | None) -> Weights:
        """It warns if the run's model had other settings, which may well give the same shapes."""
        weights = self.loader.load(path, ema)
        saved = weights.meta.get("config")
        changes = training_changes(saved, self._config.to_dict()) if saved else []
        if (ours := [c for c in changes if c.startswith(("model", "loss"))]) and self._rank == 0:
            logger.warning(
                "\n  ".join([f"The job differs from the one that wrote {weights.step}:", *ours])
            )
        return weights

    def leaves(self, weights: Weights) -> list[jax.Array]:
        """The program's state."""
        like, step = self._spec.abstract, self._on_devices(np.int32(weights.meta.get("step", 0)))
        state = from_items(to_items(like) | {"model": weights.variables}, like)
        return self._spec.structure.flatten_up_to(state.replace(step=step, schedule_step=step))

    def _initialize(self) -> dict[str, Any]:
        function, options = self.program.functions["initializer"]
        with jax.set_mesh(self.program.mesh):
            leaves = jax.jit(function, **options)(
                self._on_devices(np.uint32(self._config.trainer.seed))
            )
        return to_items(self._spec.structure.unflatten(leaves))["model"]

    def _on_devices(self, value: np.number) -> jax.Array:
        return jax.make_array_from_callback((), self._spec.replicated, lambda _: value)


def load_model(
    config: Config, path: str | os.PathLike[str] | None = None, ema: bool | str = False
) -> Any:
    """The job's model, in its own type and in eval mode, with the weights of a checkpoint.

    `path` names a step, a checkpoints folder or a run; by default, the job's own. With `ema`, True
    for the first or else a name, it has that moving average. Batch statistics and adapters are
    loaded too. The weights are sharded over this process's accelerators, or are on one CPU device.
    """
    require_model(config, "load_model")
    config.validate(to_train=False)
    devices = jax.local_devices()
    devices = devices[:1] if devices[0].platform == "cpu" else devices
    bare = config.replace(trainer=config.trainer.replace(callbacks={}))
    trained = TrainedModel(bare, make_mesh({"fsdp": len(devices)}, devices), Agreement(size=1))
    leaves = trained.leaves(trained.load(None if path is None else os.fspath(path), ema))
    if len(devices) == 1:  # Without a mesh, they mix with any other array.
        leaves = jax.device_put(leaves, devices[0])
    return trained.program.model(leaves, False)
