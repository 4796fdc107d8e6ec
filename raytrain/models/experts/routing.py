"""Chooses each token's experts, and measures how evenly that spreads the work."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

Array = jax.Array


class Routing(NamedTuple):
    """What a router did, as means over the tokens. Both are (experts,), or (layers, experts)."""

    chosen: Array
    """The share of the tokens that chose each expert. These add up to `top_k`."""
    probability: Array
    """The router's probability for each expert."""

    def balancing_loss(self, *, per_layer: bool = False) -> Array:
        """The loss of Switch Transformers. It is `top_k` where the load is even, and more if not.

        By default the layers are averaged first, as `transformers` does. One layer's imbalance can
        then make up for another's; `per_layer` rules that out.
        """
        chosen, probability = (x.reshape(-1, x.shape[-1]) for x in self)
        if not per_layer:
            chosen, probability = chosen.mean(0), probability.mean(0)
        return chosen.shape[-1] * (chosen * probability).sum(-1).mean()

    def load(self) -> dict[str, Array]:
        """Metrics of the busiest and the idlest expert of any layer, where an even load is 1."""
        mean = self.chosen.mean(-1, keepdims=True)
        load = self.chosen / jnp.where(mean > 0, mean, 1)
        return {"expert_load_max": load.max(), "expert_load_min": load.min()}


def route(
    logits: Array, top_k: int, *, normalize: bool, mask: Array | None
) -> tuple[Array, Array, Routing]:
    """From logits of (batch, length, experts): the experts and their gates, (batch, length, top_k).

    The statistics leave out the tokens where `mask` is false.
    """
    probabilities = jax.nn.softmax(logits)
    # XLA may gather a sharded array to sort it, as `top_k` does. It splits a maximum well.
    taken, choices, gates = jnp.zeros(logits.shape, bool), [], []
    for _ in range(top_k):
        choices.append(jnp.where(taken, -jnp.inf, logits).argmax(-1))
        is_choice = choices[-1][..., None] == jnp.arange(logits.shape[-1])
        gates.append((probabilities * is_choice).sum(-1))
        taken |= is_choice
    weights = jnp.stack(gates, -1)
    if normalize:
        weights /= weights.sum(-1, keepdims=True)
    counted = (jnp.ones(logits.shape[:2]) if mask is None else mask.astype(jnp.float32))[..., None]
    means = (
        (x * counted).sum((0, 1)) / jnp.maximum(counted.sum(), 1) for x in (taken, probabilities)
    )
    return jnp.stack(choices, -1), weights, Routing(*means)
