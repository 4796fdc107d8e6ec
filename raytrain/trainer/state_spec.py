"""The shapes and shardings of a job's train state, its first values, and views of its weights."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from loguru import logger

from raytrain import paths
from raytrain.data.text_format import formats_in_config, formats_of
from raytrain.distributed.shards import by_path
from raytrain.engine.saves import Items
from raytrain.errors import ConfigError
from raytrain.models.registry import pretrained_weights
from raytrain.optim.evaluation import evaluation_weights, find_corrections, fits
from raytrain.trainer import model_files
from raytrain.trainer.model.sharding import follow_params, with_sharding
from raytrain.trainer.state import EMA_PREFIX, PyTree, TrainState, from_items, to_items
from raytrain.trainer.update import guard
from raytrain.trainer.update.parts import StepParts
from raytrain.trainer.update.step import TrainStep


class StateSpec:
    """Describes a `TrainState` that does not exist yet.

    Compiled programs take the state as the list of its `leaves`: that is the cheapest to dispatch,
    and a stored executable then refers to no class of the user's.
    """

    def __init__(self, parts: StepParts, step: TrainStep, weights_only: bool = False) -> None:
        self._parts, self._step, self._trains = parts, step, not weights_only
        params, mesh = parts.params, parts.mesh
        self.replicated = NamedSharding(mesh, P())
        with jax.set_mesh(mesh):
            shapes = jax.eval_shape(self.start_from, params, {}, {})
        special = {} if parts.config.trainer.type else {"special": parts.optimizer.state_sharding}
        self.abstract: TrainState = shapes.replace(
            step=with_sharding(shapes.step, self.replicated),
            schedule_step=with_sharding(shapes.schedule_step, self.replicated),
            params=params,
            frozen=parts.frozen,
            buffers=parts.buffers,
            opt_state=follow_params(shapes.opt_state, params, mesh, **special),
            guard=follow_params(shapes.guard, {}, mesh),
            hooks=follow_params(shapes.hooks, params, mesh),
        )
        self.leaves = jax.tree.leaves(self.abstract)
        self.structure: Any = jax.tree.structure(self.abstract)
        self.warnings = self._check_evaluation_weights()

    def start_from(self, params: PyTree, frozen: PyTree, buffers: PyTree) -> TrainState:
        state = TrainState(
            step=jnp.int32(0),
            schedule_step=jnp.int32(0),
            params=params,
            frozen=frozen,
            buffers=buffers,
            opt_state=self._step.init_optimizer(params) if self._trains else {},
            guard=guard.init_guard(self._parts.config) if self._trains else {},
            hooks=self._parts.hooks.init_state(params) if self._trains else {},
        )
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), state)

    def initialize(self, seed: jax.Array) -> list[jax.Array]:
        """The first leaves. Under `jit`, each device computes its own shards alone."""
        return jax.tree.leaves(self.start_from(*self._parts.skeleton.initialize(seed)))

    def evaluated(self, state: TrainState, ema: str | None = None) -> TrainState:
        """The state with the weights to evaluate: those of an average, else the optimizer's."""
        if ema is not None:
            return self.averaged(state, ema)
        held = by_path(state.opt_state)
        weights = evaluation_weights(paths.flatten(state.params), held, find_corrections(held))
        return state.replace(params=paths.nest(weights))

    def averaged(self, state: TrainState, name: str) -> TrainState:
        """The state with a moving average in place of the trainable weights."""
        average = state.hooks[EMA_PREFIX + name]
        params = jax.tree.map(lambda e, p: e.astype(p.dtype), average, state.params)
        return state.replace(params=params)

    def _check_evaluation_weights(self) -> list[str]:
        """Refuse an optimizer whose evaluation weights cannot be found. A user's step is warned."""
        weights, state = by_path(self.abstract.params), by_path(self.abstract.opt_state)
        lost = [c.inputs[0] for c in find_corrections(state) if not fits(c, weights, state)]
        if not lost:
            return []
        problem = (
            "A schedule-free or SAM optimizer is evaluated at other weights than it trains, but "
            f"its state '{lost[0]}' has no weight's path and shape"
        )
        if self._parts.config.trainer.type:
            return [f"{problem}. Validation and exports use the trained weights."]
        raise ConfigError(f"optimizer: {problem}. Put it outside what reshapes the weights.")


class TrainItems(Items):
    """Divides the state's leaves into the items `model`, `ema`, `optim` and so on."""

    def __init__(self, parts: StepParts, spec: StateSpec, source: Any = None) -> None:
        """`source` is that of the training data."""
        self._parts, self._spec, self._source = parts, spec, source
        self.model_paths = parts.skeleton.model_paths
        self.first_weights = pretrained_weights(parts.skeleton.abstract_model)
        self.derive = self._derive

    def model_files(self) -> bytes | None:
        return self._packed_files

    @functools.cached_property
    def _packed_files(self) -> bytes | None:
        data = self._parts.config.dataloader_train
        try:
            formats = formats_of(self._source) or formats_in_config(data and data.to_dict())
            return model_files.pack(self._parts.skeleton.abstract_model, formats)
        except Exception as error:  # The weights matter more.
            logger.warning(f"An export of this run will need its pretrained model's files: {error}")
            return None

    def split(self, state: list[Any]) -> dict[str, Any]:
        return to_items(self._spec.structure.unflatten(state))

    def join(self, items: dict[str, Any], step: int) -> list[jax.Array]:
        spec = self._spec
        count = jax.make_array_from_callback((), spec.replicated, lambda _: np.int32(step))
        return spec.structure.flatten_up_to(from_items(items, spec.abstract).replace(step=count))

    def _derive(self, model: Any) -> dict[str, Any]:
        like = self._spec.abstract
        params = from_items(to_items(like) | {"model": model}, like).params
        return to_items(self._spec.start_from(params, {}, {}))
