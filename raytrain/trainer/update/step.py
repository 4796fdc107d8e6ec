"""The default training step, in parts that a replacement can reuse."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from raytrain import paths
from raytrain.data.batches import batch_sharding
from raytrain.optim.chain import widen
from raytrain.trainer.model.sharding import global_norm, shardings_of
from raytrain.trainer.state import PyTree, TrainState
from raytrain.trainer.update.objective import Loss, Metrics, call_loss, split_sums, weighted
from raytrain.trainer.update.optimizer_trial import loss_arguments, nodes_of
from raytrain.trainer.update.parts import StepParts


@dataclasses.dataclass
class TraceNotes:
    """A record of what the methods of a `TrainStep` have done during one trace of it."""

    loss: tuple[jax.Array, Callable[[PyTree], jax.Array]] | None = None
    """The loss of the last call of `gradients`, and that loss as a function of the weights."""
    read_schedule: bool = False
    updated: bool = False
    """Whether the config's optimizer was applied."""


class TrainStep:
    """One update, as a pure function. Subclass it and name the subclass in `trainer.type`.

    Around any step, raytrain counts the steps, updates the moving averages and discards an update
    that is not finite.
    """

    _parts: StepParts
    _notes: TraceNotes

    def init_optimizer(self, params: PyTree) -> PyTree:
        """The first `state.opt_state`: any tree. Parts shaped like `params` are sharded alike."""
        return self._parts.optimizer.init(params)

    def __call__(self, state: TrainState, batch: PyTree) -> tuple[TrainState, Metrics]:
        """The next state, and scalar metrics that include `loss`."""
        grads, state, metrics = self.gradients(state, batch)
        return self.update(state, grads), metrics

    def key(self, state: TrainState) -> jax.Array:
        """A random key that depends on the seed and the step alone."""
        root = jax.random.key(self._parts.config.trainer.seed)
        return jax.random.fold_in(jax.random.fold_in(root, 0x57E9), state.step)

    def learning_rate(self, state: TrainState) -> jax.Array:
        """The schedule's value for this update."""
        self._notes.read_schedule = True
        return self._parts.optimizer.learning_rate(state.schedule_step)

    def model(self, state: TrainState, *, key: jax.Array, train: bool = True) -> PyTree:
        """The model over the state's arrays, in the compute type. `key` seeds its streams."""
        return self._parts.skeleton.merge(
            state.params, state.frozen, state.buffers, train=train, key=key, cast=True
        )

    def keep_buffers(self, state: TrainState, model: PyTree) -> TrainState:
        """The state with the batch statistics that forward passes have left in `model`."""
        return state.replace(buffers=self._parts.passes.buffers_of(model))

    def update(self, state: TrainState, grads: PyTree) -> TrainState:
        """Apply the config's optimizer. If it needs a loss, that is of the last `gradients`."""
        traced, notes = self._parts.hooks, self._notes
        notes.updated = True
        key = self.key(state)
        hooks, grads = traced.run("on_before_optimizer_step", state, key, "grads", grads=grads)
        offered = loss_arguments(*notes.loss, grads) if notes.loss else None
        with jax.named_scope("optimizer"):
            updates, opt_state = self._parts.optimizer.update(
                grads, state.opt_state, state.params, self.learning_rate(state), offered
            )
            params = optax.apply_updates(state.params, updates)
        return state.replace(params=params, opt_state=opt_state, hooks=hooks)

    def gradients(
        self, state: TrainState, batch: PyTree, loss: Loss | None = None
    ) -> tuple[PyTree, TrainState, Metrics]:
        """The gradients of `loss` (by default the config's), averaged over the micro-batches.

        Also the state with its new batch statistics, and the metrics with `loss` and `grad_norm`.
        """
        loss = loss or self._parts.loss
        loss_at = functools.partial(self._loss_at, loss, state, batch)
        grads, state, metrics = self._mean(functools.partial(self._micro_batch, loss), state, batch)
        self._notes.loss = metrics["loss"], loss_at
        return grads, state, {**metrics, "grad_norm": self._norm(grads, state)}

    def _norm(self, grads: PyTree, state: TrainState) -> jax.Array:
        """The gradients' norm. It leaves out NaNs that the optimizer will zero, unless they may
        mean too high a loss scale. The guard still examines the state that the update leaves."""
        is_scaled = self._parts.config.trainer.grad_scaler_args.enabled
        if nodes_of(optax.ZeroNansState, state.opt_state) and not is_scaled:
            grads = jax.tree.map(lambda g: jnp.where(jnp.isnan(g), 0, g), grads)
        return global_norm(grads, shardings_of(self._parts.params))

    def _loss_at(self, loss: Loss, state: TrainState, batch: PyTree, params: PyTree) -> jax.Array:
        """The step's loss at other weights, on the same batch and with the same random keys."""
        micro_batch = functools.partial(self._micro_batch, loss, backward=False)
        if self._parts.micro_batches > 1:
            micro_batch = jax.checkpoint(micro_batch)  # type: ignore[assignment]
        return self._mean(micro_batch, state.replace(params=params), batch)[2]["loss"]

    def _mean(
        self, micro_batch: Any, state: TrainState, batch: PyTree
    ) -> tuple[PyTree, TrainState, Metrics]:
        """The gradients, next state and metrics of `micro_batch`, averaged over the batch."""
        if self._parts.micro_batches > 1:
            return self._accumulate(micro_batch, state, batch)
        grads, state, metrics = micro_batch(state, batch, 0)
        metrics, sums = split_sums(metrics)
        if (weight := metrics.get("weight")) is not None:
            grads, metrics = weighted((grads, metrics), weight, 1)
        return grads, state, metrics | sums

    def _accumulate(
        self, micro_batch: Any, state: TrainState, batch: PyTree
    ) -> tuple[PyTree, TrainState, Metrics]:
        count = self._parts.micro_batches
        # Micro-batch i is rows i, i + count, ...: the same on any mesh, and no row changes device.
        parts = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), batch)

        def add(carry: Any, part: Any) -> Any:
            total, changing = carry
            rows, index = part
            shardings = jax.tree.map(lambda x: batch_sharding(x.shape, self._parts.mesh), rows)
            rows = jax.lax.with_sharding_constraint(rows, shardings)
            grads, after, metrics = micro_batch(state.replace(**changing), rows, index)
            weight = metrics.get("weight", jnp.float32(1))
            total = optax.tree.add(total, weighted(widen(grads), weight, weight))
            return (total, _changed_by_passes(after)), metrics

        zeros = self._like_params(optax.tree.zeros_like(widen(state.params)))
        (total, changing), each = jax.lax.scan(
            add, (zeros, _changed_by_passes(state)), (parts, jnp.arange(count))
        )
        each, sums = split_sums(each)
        weights = each.get("weight", jnp.ones(count))
        share = 1 / jnp.where(weights.sum() == 0, 1, weights.sum())
        metrics = {n: v.sum() * share for n, v in weighted(each, weights, weights).items()}
        metrics |= {name: values.sum() for name, values in sums.items()}
        if "weight" in each:
            metrics["weight"] = weights.sum()
        grads = jax.tree.map(lambda g, p: (g * share).astype(p.dtype), total, state.params)
        return grads, state.replace(**changing), metrics

    def _micro_batch(
        self, loss: Loss, state: TrainState, batch: PyTree, index: Any, backward: bool = True
    ) -> tuple[PyTree, TrainState, Metrics]:
        """The gradients, next state and metrics of one micro-batch, with its hooks."""
        job, traced = self._parts, self._parts.hooks
        loss_key, model_key, key = jax.random.split(jax.random.fold_in(self.key(state), index), 3)
        scale = state.guard["loss_scale"] if job.config.trainer.grad_scaler_args.enabled else 1
        hooks, batch = traced.run("on_before_forward", state, key, "batch", batch=batch)

        def call(model: PyTree) -> tuple[tuple[jax.Array, Metrics], PyTree]:
            return call_loss(loss, model, batch, key=loss_key, step=state.step, train=True)

        def forward(params: PyTree, fp8_scales: PyTree) -> tuple[jax.Array, Any]:
            buffers = paths.updated(state.buffers, fp8_scales)
            now = state.replace(params=params, buffers=buffers, hooks=hooks)
            model = self.model(now, key=model_key)
            (value, metrics), rewritten, buffers = job.passes.run(call, model, params, buffers)
            for hook in ("on_after_forward", "on_before_backward"):
                kept, value = traced.run(hook, now, key, "loss", batch=batch, loss=value)
                now = now.replace(hooks=kept)
            return value * scale, ((rewritten, buffers, now.hooks), {"loss": value, **metrics})

        def after(rewritten: PyTree, buffers: PyTree, hooks: PyTree) -> TrainState:
            params = paths.updated(state.params, rewritten)
            return state.replace(params=params, buffers=buffers, hooks=hooks)

        inputs = state.params, job.passes.fp8_scales(state.buffers)
        if not backward:
            _, (changes, metrics) = forward(*inputs)
            return optax.tree.zeros_like(state.params), after(*changes), metrics
        with jax.named_scope("forward"):
            scaled, pull_back, (changes, metrics) = jax.vjp(forward, *inputs, has_aux=True)
        with jax.named_scope("backward"):
            grads, fp8_scales = pull_back(jnp.ones_like(scaled))
            # For a complex weight, the loss falls fastest against the conjugate of JAX's gradient.
            grads = jax.tree.map(lambda g: (widen(g).conj() / scale).astype(g.dtype), grads)
            grads = self._like_params(grads)
        state = after(*changes)
        state = state.replace(buffers=job.passes.with_fp8_scales(state.buffers, fp8_scales))
        hooks, grads = traced.run(
            "on_after_backward", state, key, "grads", batch=batch, loss=metrics["loss"], grads=grads
        )
        return grads, state.replace(hooks=hooks), metrics

    def _like_params(self, tree: PyTree) -> PyTree:
        return jax.lax.with_sharding_constraint(tree, shardings_of(self._parts.params))


def _changed_by_passes(state: TrainState) -> dict[str, PyTree]:
    """The fields that one micro-batch hands to the next."""
    return {"params": state.params, "buffers": state.buffers, "hooks": state.hooks}
