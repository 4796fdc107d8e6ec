"""A job's optimizer and schedule, fitted to its model and mesh."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from raytrain import paths
from raytrain.config.core.lazy import Lazy
from raytrain.config.optimizers import OPTIMIZERS, OptimizerConfig
from raytrain.config.root import Config
from raytrain.config.scheduler import SchedulerConfig
from raytrain.distributed.shards import by_path
from raytrain.errors import ConfigError, did_you_mean
from raytrain.optim.build import PATTERN_FIELDS
from raytrain.optim.matrices.routes import stack_sharding
from raytrain.optim.per_layer import STACKS, layers_sharding
from raytrain.optim.roles import Role
from raytrain.optim.schedules import build_schedule
from raytrain.trainer.model.param_roles import model_roles
from raytrain.trainer.update.optimizer_trial import Trial, follows_first, nodes_of, try_out

Aliases = Mapping[str, Collection[str]]
"""For each weight's own path, every path that leads to it."""
_FAR_FUTURE = 2**30


class Schedule:
    """`config.scheduler` as a function of the number of updates completed."""

    def __init__(self, config: SchedulerConfig | Lazy) -> None:
        self._config = config
        self._function = config.build() if isinstance(config, Lazy) else build_schedule(config)
        if not callable(self._function):
            raise ConfigError(
                "scheduler must build a function of the step, not a "
                f"{type(self._function).__name__}. "
                "For a constant rate, use SchedulerConfig(learning_rate=...)"
            )

    def __call__(self, count: jax.typing.ArrayLike) -> jax.Array:
        return jnp.asarray(self._function(count), jnp.float32)

    def has_run_out(self, count: jax.Array) -> jax.Array | bool:
        """Whether the update that follows `count` others lies past the schedule's end.

        A lazy schedule does not say where it ends. It has run out once its rate is no longer
        positive, and does not become so again.
        """
        if isinstance(self._config, SchedulerConfig):
            ends = self._config.scheduler_type and self._config.steps
            return count >= min(ends, _FAR_FUTURE) if ends else False
        # In float32, a cosine rounds to 0 a little before its end.
        counts = (count - count // 1000, count + 1, jnp.int32(_FAR_FUTURE))
        return ~jnp.stack([self(each) > 0 for each in counts]).any()


class Optimizer:
    """A job's optimizer with its schedule, as the training step calls it.

    The transformation is built around each step's traced rate. The schedule's counter thus stays
    outside the optimizer's state, and a checkpoint can give one without the other.
    """

    _orders: dict[str, Any] = {}  # noqa: RUF012
    """For the weights that the rules see transposed, the order of their axes."""

    def __init__(
        self,
        config: Config,
        abstract_model: nnx.Module,
        params: dict[str, Any],
        mesh: Mesh,
        aliases: Aliases | None = None,
    ) -> None:
        self.learning_rate = Schedule(config.scheduler)
        """The schedule: gives the rate from the number of updates completed."""
        self.warnings: list[str] = []
        """Warnings for the user. The list is complete once `init` has been traced."""
        self._config = config.optimizer
        self._params, self._mesh, self._seed = params, mesh, config.trainer.seed
        if isinstance(self._config, OptimizerConfig):
            scanned = getattr(self._config, "scanned_layers", None) or ()
            self._roles = self._with_specs(self._find_roles(abstract_model, scanned))
            own = [*paths.flatten(params), *self._roles]
            known = {path: (aliases or {}).get(path, [path]) for path in own}
            self._config = _resolve_patterns(self._config, known)

    def _find_roles(self, abstract_model: Any, scanned: Collection[str]) -> dict[str, Role]:
        return model_roles(abstract_model, scanned)

    def _with_specs(self, roles: dict[str, Role]) -> dict[str, Role]:
        """The roles with their weights' shardings, by which the matrix rules divide their work."""
        roles = dict(roles)
        for path, weight in paths.flatten(self._params).items():
            sharding = getattr(weight, "sharding", None)
            if path in roles and isinstance(sharding, NamedSharding):
                spec = (*sharding.spec, *[None] * weight.ndim)
                order = self._orders.get(path, range(weight.ndim))
                roles[path] = dataclasses.replace(roles[path], spec=tuple(spec[i] for i in order))
        return roles

    def init(self, params: Any) -> optax.OptState:
        """The state before the first update."""
        trial = self._trial
        state = self._transformation(self.learning_rate(jnp.zeros((), jnp.int32))).init(params)
        if trial is None:
            return state
        # The first update may widen or extend the state. A compiled step needs that form at once.
        given = by_path(state)
        leaves = {
            path: jnp.asarray(given.get(path, jnp.zeros(like.shape, like.dtype)), like.dtype)
            for path, like in by_path(trial.state).items()
        }
        return _with_leaves(trial.state, leaves)

    def update(
        self,
        grads: Any,
        opt_state: optax.OptState,
        params: Any,
        learning_rate: jax.Array,
        offered: Mapping[str, Any] | None = None,
    ) -> tuple[Any, optax.OptState]:
        """The changes to add to `params`, and the next state.

        `offered` holds the `loss_arguments`, of which the transformation gets those that it needs.
        """
        tx, trial, arguments = self._transformation(learning_rate), self._trial, {}
        if trial and trial.arguments:
            if offered is None:
                raise ConfigError(
                    f"optimizer needs the loss ({', '.join(trial.arguments)}), so the step must "
                    "call self.gradients() before self.update()."
                )
            arguments = {name: offered[name] for name in trial.arguments}
        if trial and trial.injected:
            # optax.inject_hyperparams reads its arguments at `init` only, and then its state.
            fresh = by_path(tx.init(params))
            opt_state = _with_leaves(opt_state, {path: fresh[path] for path in trial.injected})
        updates, state = tx.update(grads, opt_state, params, **arguments)
        return updates, optax.tree.cast_like(state, opt_state)

    def applied_rate(self, rate: jax.Array, opt_state: optax.OptState) -> jax.Array | None:
        """The rate of the update that was given `rate` and left `opt_state`, if it is known."""
        if (trial := self._trial) is None:
            return rate
        if not trial.reads_rate:
            if len(held := _held_rates(opt_state)) == 1:
                rate = jnp.real(held[0]).astype(jnp.float32)
            elif not (trial.injected or trial.seeded):
                return None
        scales = [node.scale for node in nodes_of(optax.contrib.ReduceLROnPlateauState, opt_state)]
        return rate * scales[0] if len(scales) == 1 else rate

    def state_sharding(self, path: str, leaf: jax.ShapeDtypeStruct) -> NamedSharding | None:
        """The sharding of a leaf of the state, or None to shard it like its parameter."""
        names = path.split("/")
        if "per_tile" in names:
            return stack_sharding(leaf.shape, self._mesh)
        if isinstance(self._config, OptimizerConfig) and any(n.startswith(STACKS) for n in names):
            weights = paths.flatten(self._params)
            for start in range(len(names)):
                if (own := "/".join(names[start:])) in weights and own in self._roles:
                    role, shape = self._roles[own], weights[own].shape
                    return layers_sharding(role, shape, leaf.shape, self._mesh)
        return None

    @functools.cached_property
    def _trial(self) -> Trial | None:
        """What tracing a user's optimizer has shown. None for raytrain's own, which are known."""
        if type(self._config) in OPTIMIZERS.values():
            return None
        trial = try_out(self._transformation, self._params)
        if trial.seeded and follows_first(self.learning_rate, jnp.int32(0))[1]:
            raise ConfigError(
                f"optimizer reads the learning rate only to start its state ({min(trial.seeded)}), "
                "so the schedule would never reach it. Give scheduler a constant rate."
            )
        if not (trial.reads_rate or trial.injected or trial.seeded):
            self.warnings.append(
                "The optimizer does not use the `learning_rate` that its factory is given, so "
                "`scheduler` has no effect, and its rate is not logged."
            )
        return trial

    def _transformation(self, rate: jax.Array) -> optax.GradientTransformation:
        if isinstance(self._config, OptimizerConfig):
            return self._config.build(rate, roles=self._roles, mesh=self._mesh, seed=self._seed)
        # Weakly typed, as a Python float is, the rate leaves low-precision arithmetic in its type.
        tx = self._config.build(learning_rate=jax.lax.full_like(0.0, rate))
        if not (hasattr(tx, "init") and hasattr(tx, "update")):
            raise ConfigError(
                f"optimizer must build an Optax transformation, not a {type(tx).__name__}"
            )
        return tx


def _with_leaves(tree: Any, leaves: Mapping[str, Any]) -> Any:
    """`tree` with other leaves at some paths."""
    return jax.tree.unflatten(jax.tree.structure(tree), (by_path(tree) | dict(leaves)).values())


def _held_rates(opt_state: optax.OptState) -> list[jax.Array]:
    """The learning rates that `optax.inject_hyperparams` keeps in a state."""
    leaves = by_path(opt_state).items()
    return [x for path, x in leaves if path.split("/")[-2:] == ["hyperparams", "learning_rate"]]


def _resolve_patterns(config: OptimizerConfig, aliases: Aliases) -> OptimizerConfig:
    """Check the path patterns, and add the own path of each weight that they name by another."""
    names = [name for known in aliases.values() for name in known]
    resolved = {}
    for field in PATTERN_FIELDS:
        patterns = getattr(config, field, None) or ()
        for pattern in patterns:
            if not any(paths.matches(name, [pattern]) for name in names):
                endings = {f"*/{name.rpartition('/')[2]}" for name in names if "/" in name}
                modules = {name.partition("/")[0] for name in names}
                raise ConfigError(
                    f"optimizer.{field}: '{pattern}' matches no parameter. "
                    + did_you_mean(pattern, endings | modules)
                )
        if shared := [
            path
            for path, known in aliases.items()
            if any(paths.matches(name, patterns) for name in known if name != path)
        ]:
            resolved[field] = (*patterns, *shared)
    return config.replace(**resolved) if resolved else config
