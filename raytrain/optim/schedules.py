"""Learning-rate schedules."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import optax

if TYPE_CHECKING:
    from raytrain.config.scheduler import SchedulerConfig

WARMUP_START = 1e-8


def build_schedule(config: "SchedulerConfig") -> optax.Schedule:
    """The rate as a function of the number of updates completed."""
    peak, end = config.learning_rate, config.learning_rate_end or 0.0
    warmup, steps = config.warmup_steps or 0, config.scheduler_type and config.steps
    if not (steps or warmup):
        return optax.constant_schedule(peak)

    def schedule(count: jax.typing.ArrayLike) -> jax.Array:
        step = jnp.asarray(count)
        rising = WARMUP_START + (peak - WARMUP_START) * step / max(warmup, 1)
        warming = step < warmup
        if not steps:
            return jnp.where(warming, rising, peak)
        length = steps - warmup
        left = jnp.clip((length - (step - warmup)) / length, 0, 1)
        if config.scheduler_type == "cosine":
            # Equal to (1 + cos(pi * progress)) / 2, which cancels to nothing near the end.
            left = jnp.sin(jnp.pi / 2 * left) ** 2
        return jnp.where(warming, rising, end + (peak - end) * left**config.exponent)

    return schedule
