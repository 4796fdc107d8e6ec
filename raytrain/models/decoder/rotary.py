"""Rotary positions: each pair of a head's features turns by an angle that grows with position."""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import PositiveFloat, PositiveInt

from raytrain.config.section import Section

Array = jax.Array
Rotation = tuple[Array, Array]
"""The cosines and the sines."""

KEYS_OF_SCALING = {
    "linear": ("factor",),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        *("factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "truncate"),
        *("attention_factor", "mscale", "mscale_all_dim"),
    ),
}


class RopeScaling(Section):
    """Stretches rotary positions, for sequences longer than those of pretraining."""

    rope_type: Literal["linear", "llama3", "yarn"]
    """`linear` slows every frequency; `llama3` and `yarn` only the low ones."""
    factor: PositiveFloat
    """How many times slower."""
    low_freq_factor: PositiveFloat = 1.0
    """`llama3`: what turns fewer times than this in the original length is slowed in full."""
    high_freq_factor: PositiveFloat = 4.0
    """`llama3`: what turns more often than this in the original length is left alone."""
    original_max_position_embeddings: PositiveInt = 8192
    """`llama3` and `yarn`: the original length."""
    beta_slow: PositiveFloat = 1.0
    """`yarn`: as `low_freq_factor`."""
    beta_fast: PositiveFloat = 32.0
    """`yarn`: as `high_freq_factor`."""
    truncate: bool = True
    """`yarn`: round those two limits outwards, to whole pairs of features."""
    attention_factor: PositiveFloat | None = None
    """`yarn`: multiplies queries and keys. By default `1 + 0.1 log(factor)`."""
    mscale: float | None = None
    """`yarn`: with `mscale_all_dim`, multiplies the logarithm in that default."""
    mscale_all_dim: float | None = None
    """`yarn`: likewise, in a second such term, which divides the first."""

    def to_hf(self) -> dict[str, Any]:
        """Its entry in a `config.json`."""
        values = {
            key: getattr(self, key) for key in ("rope_type", *KEYS_OF_SCALING[self.rope_type])
        }
        return {key: value for key, value in values.items() if value is not None}


def rotation_at(positions: Array, size: int, theta: float, scaling: RopeScaling | None) -> Rotation:
    """For positions of (..., length) and heads of `size` features: (..., length, 1, size / 2)."""
    frequencies = _frequencies(size, theta, scaling).astype(np.float32)
    angles = positions.astype(jnp.float32)[..., None, None] * frequencies
    gain = _yarn_gain(scaling) if scaling and scaling.rope_type == "yarn" else 1.0
    return gain * jnp.cos(angles), gain * jnp.sin(angles)


def rotate(x: Array, rotation: Rotation) -> Array:
    """Turn `x` of (batch, length, heads, size)."""
    (first, second), (cos, sin) = jnp.split(x, 2, axis=-1), rotation
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
    return rotated.astype(x.dtype)


def _frequencies(size: int, theta: float, scaling: RopeScaling | None) -> np.ndarray:
    """Radians for each position, for each pair of features."""
    frequencies = theta ** -(np.arange(0, size, 2) / size)
    if scaling is None:
        return frequencies
    turns = frequencies * scaling.original_max_position_embeddings / (2 * math.pi)
    kept: Any = 0.0
    if scaling.rope_type == "llama3":
        kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
    elif scaling.rope_type == "yarn":
        # The pairs that turn beta_fast and beta_slow times. Between them, the slowing sets in.
        first, last = (
            size / 2 * np.emath.logn(theta, turns[0] / [scaling.beta_fast, scaling.beta_slow])
        )
        if scaling.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, size - 1)
        kept = 1 - np.clip((np.arange(size // 2) - first) / (last - first or 0.001), 0, 1)
    return frequencies * (kept + (1 - kept) / scaling.factor)


def _yarn_gain(scaling: RopeScaling) -> float:
    growth = 0.1 * math.log(max(scaling.factor, 1))
    if scaling.attention_factor is not None:
        return scaling.attention_factor
    if scaling.mscale and scaling.mscale_all_dim:
        return (1 + scaling.mscale * growth) / (1 + scaling.mscale_all_dim * growth)
    return 1 + growth
