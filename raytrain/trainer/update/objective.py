"""Calls the user's loss, and checks what it returns."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from raytrain import paths
from raytrain.config.loss import loss_parameters
from raytrain.errors import ConfigError
from raytrain.trainer.state import PyTree

Metrics = dict[str, jax.Array]
Loss = Callable[..., Any]

RESERVED = ("step", "loss", "lr", "grad_norm", "loss_scale", "skipped")


class Sum(NamedTuple):
    """A metric that is added up over micro-batches and validation batches, such as a count.

    The loss returns it as `{"errors": rt.Sum(wrong.sum())}`. Any other metric is averaged.
    """

    value: Any


def split_sums(metrics: Mapping[str, Any]) -> tuple[Metrics, Metrics]:
    """The metrics to average, and the values of those to add up."""
    sums = {name: each.value for name, each in metrics.items() if isinstance(each, Sum)}
    return {name: each for name, each in metrics.items() if name not in sums}, sums


def call_loss(
    loss: Loss, model: PyTree, batch: PyTree, *, key: jax.Array, step: jax.Array, train: bool
) -> tuple[tuple[jax.Array, Metrics], PyTree]:
    """Call `loss` on a batch: its value and its metrics as float32 scalars, and any model that it
    returns after them. A `Sum` stays wrapped."""
    offered = {"key": key, "step": step, "train": train}
    result = loss(model, batch, **{name: offered[name] for name in loss_parameters(loss)})
    is_several = isinstance(result, tuple) and len(result) in (2, 3)
    value, metrics, returned = (*result, None)[:3] if is_several else (result, {}, None)
    if jax.tree.leaves(metrics) and _same_shapes(metrics, model):
        raise ConfigError("loss: the model comes third. Return (loss, {}, model).")
    if not isinstance(metrics, Mapping):
        raise ConfigError(
            f"loss: the second value must be a dict of metrics, not a {type(metrics).__name__}."
        )
    metrics = paths.flatten(metrics)
    for name in metrics:
        if name in RESERVED and not (name == "loss" and metrics[name] is value):
            raise ConfigError(f"loss: raytrain logs '{name}' itself. Give the metric another name.")
    metrics.pop("loss", None)
    value = scalar(value, "its value")
    for name, each in metrics.items():
        number = scalar(each, f"the metric '{name}'")
        # The weights are always added up.
        metrics[name] = Sum(number) if isinstance(each, Sum) and name != "weight" else number
    return (value, metrics), returned


def _same_shapes(metrics: Any, model: Any) -> bool:
    """Whether the metrics look like the model, and are no scalars."""
    ours, theirs = ([getattr(x, "shape", ()) for x in jax.tree.leaves(t)] for t in (metrics, model))
    return any(ours) and ours == theirs


def scalar(value: Any, subject: str) -> jax.Array:
    """`value` as a float32 scalar. `subject` names it in the error, if it is not one number."""
    value = value.value if isinstance(value, Sum) else value  # As a replaced step may return it.
    if not isinstance(value, bool | int | float) and not hasattr(value, "shape"):
        raise ConfigError(f"loss: {subject} must be a number, not a {type(value).__name__}.")
    if jnp.shape(value):
        raise ConfigError(
            f"loss: {subject} has the shape {jnp.shape(value)}. Return one number, such as a mean."
        )
    return jnp.asarray(value, jnp.float32)


def weighted(tree: PyTree, weight: jax.Array, factor: jax.Array | float) -> PyTree:
    """`tree` times `factor`, or all zeros if `weight` is 0, even where `tree` holds NaN."""
    return jax.tree.map(lambda leaf: jnp.where(weight != 0, leaf * factor, 0), tree)
