"""Puts a job together as three pure functions. That allocates and compiles nothing."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from raytrain.config.core.lazy import Lazy
from raytrain.config.root import Config
from raytrain.data.batches import batch_sharding, fingerprint
from raytrain.distributed import shards
from raytrain.errors import ConfigError, did_you_mean
from raytrain.records.formatting import count
from raytrain.trainer.guarded_step import GuardedStep
from raytrain.trainer.model.sharding import idle_axes, shardings_of, with_sharding
from raytrain.trainer.state import PyTree
from raytrain.trainer.state_spec import StateSpec
from raytrain.trainer.update.objective import call_loss
from raytrain.trainer.update.parts import StepParts
from raytrain.trainer.update.readings import Packed, pack
from raytrain.trainer.update.step import TraceNotes, TrainStep


class Program:
    """A job's functions on one mesh, each with the options with which to jit it.

    `initializer` takes the seed and gives the state's leaves. `step` takes those and a batch,
    and gives the next leaves and the readings. `evaluation` gives only readings.
    """

    def __init__(
        self, config: Config, mesh: Mesh, hosts: int | None = None, *, weights_only: bool = False
    ) -> None:
        """`hosts` is the number that the mesh spans, if that may be fewer than the config's.

        With `weights_only` the state has nothing that only `step` needs, so that cannot be used.
        """
        self.config, self.mesh = config, mesh
        self.parts = parts = StepParts(config, mesh, hosts)
        self.step = _build_step(parts)
        self.spec = spec = StateSpec(parts, self.step, weights_only)
        state = shardings_of(spec.leaves)
        donated = () if config.recovery.keep_previous_state else (0,)
        updating = {"out_shardings": (state, spec.replicated), "donate_argnums": donated}
        self._guarded = GuardedStep(parts, self.step, spec)
        self.functions: dict[str, tuple[Callable[..., Any], dict[str, Any]]] = {
            "initializer": (spec.initialize, {"out_shardings": state}),
            "step": (self._guarded.update, updating),
            "evaluation": (self._evaluate, {"out_shardings": spec.replicated}),
        }
        self.warnings = [
            *parts.skeleton.warnings,
            *parts.optimizer.warnings,
            *idle_axes((parts.params, parts.frozen), mesh),
            *spec.warnings,
        ]

    def describe(self, hosts: int) -> str:
        """One line on the model and where it trains."""
        skeleton = self.parts.skeleton
        trainable, frozen = (
            sum(skeleton.shapes[path].size for path in part)
            for part in (skeleton.trainable, skeleton.untrained_weights)
        )
        axes = ", ".join(f"{axis}={size}" for axis, size in self.mesh.shape.items() if size > 1)
        return (
            f"Training {count(trainable, 'parameter')}{f' ({frozen:,} more frozen)' * bool(frozen)}"
            f" on {count(self.mesh.size, self.mesh.devices.flat[0].device_kind + ' device')}"
            f" of {count(hosts, 'host')}{f' ({axes})' * bool(axes)}."
        )

    def model(self, leaves: list[jax.Array], ema: bool | str) -> Any:
        """The model in eval mode, over a state's weights or over one of its averages."""
        state, names = self.spec.structure.unflatten(leaves), self.config.emas
        if ema and not names:
            raise ConfigError("ctx.model(ema=...) needs an average: set ema.enabled=true.")
        if ema and isinstance(ema, str) and ema not in names:
            raise ConfigError(f"No average is named '{ema}'. {did_you_mean(ema, names)}")
        state = self.spec.evaluated(state, next(iter(names)) if ema is True else ema or None)
        return self.parts.skeleton.merge(state.params, state.frozen, state.buffers, train=False)

    def arguments(self, batch: PyTree) -> tuple[list[Any], PyTree]:
        """The sharded shapes that `step` and `evaluation` take, for this global batch."""
        like = jax.tree.map(lambda x: with_sharding(x, batch_sharding(x.shape, self.mesh)), batch)
        return self.spec.leaves, like

    def copying_step(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        """`step`, which also gives its input in the host's memory. XLA copies while it computes."""
        stored = map(shards.as_stored, self.spec.leaves)
        on_host = [leaf.sharding.with_memory_kind("pinned_host") for leaf in stored]

        def update(leaves: list[jax.Array], batch: PyTree) -> tuple[Any, ...]:
            copies = jax.device_put(list(map(shards.key_data, leaves)), jax.memory.Space.Host)
            return self._guarded.update_after(copies, leaves, batch)

        options = dict(self.functions["step"][1])
        options["out_shardings"] += (on_host,)
        if self.mesh.devices.flat[0].platform == "gpu":
            # By default XLA lets two transfers overlap the step, and waits for the others first.
            limit = {"xla_gpu_experimental_parallel_async_compute_limit": len(on_host) + 2}
            options["compiler_options"] = limit
        return update, options

    def lower_step(self, batch: PyTree, *, copying: bool = False) -> jax.stages.Lowered:
        """The update for a global batch of these shapes, for a look at it outside a run."""
        step, options = self.copying_step() if copying else self.functions["step"]
        with jax.set_mesh(self.mesh):
            return jax.jit(step, **options).lower(*self.arguments(batch))

    def _evaluate(self, leaves: list[jax.Array], batch: PyTree) -> Packed:
        state = self.spec.evaluated(
            self.spec.structure.unflatten(leaves), next(iter(self.config.emas), None)
        )
        # A short batch arrives whole on every device. Inside a program it can be split unevenly.
        spread = jax.tree.map(lambda x: batch_sharding(x.shape, self.mesh, uneven=True), batch)
        batch = jax.lax.with_sharding_constraint(batch, spread)
        mark = fingerprint(batch)
        loss_key, model_key = jax.random.split(jax.random.key(mark))
        model = self.step.model(state, key=model_key, train=False)
        (value, metrics), _ = call_loss(
            self.parts.loss, model, batch, key=loss_key, step=state.step, train=False
        )
        return pack({"loss": value, **metrics}, mark)


def _build_step(parts: StepParts) -> TrainStep:
    kind = parts.config.trainer.type or TrainStep
    step = kind.build() if isinstance(kind, Lazy) else kind()
    if not isinstance(step, TrainStep):
        raise ConfigError(f"trainer.type is a {type(step).__name__}. Subclass rt.TrainStep.")
    step._parts, step._notes = parts, TraceNotes()
    return step
