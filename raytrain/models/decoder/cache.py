"""The keys and values of earlier tokens, which spare generation from computing them again.

Prompts are padded on the left, so that all rows write their next token at the same place.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from raytrain.models.attention.mask import Mask
from raytrain.models.decoder.config import DecoderConfig
from raytrain.models.decoder.masked import masked_attention
from raytrain.models.layers import BATCH, constrain

Array = jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """A key-value cache for all layers of a decoder."""

    keys: Array
    """(layers, batch, places, key heads, dim)."""
    values: Array
    starts: Array
    """For each row, the place of its first token."""
    place: Array
    """Where the tokens that the decoder is given next belong."""
    is_decoding: bool = dataclasses.field(default=False, metadata={"static": True})
    """False while it takes the prompts, whose tokens attend only to each other."""

    @classmethod
    def empty(cls, config: DecoderConfig, starts: Array, places: int, dtype: Any) -> Self:
        """A cache that is ready for the prompts."""
        shape = config.num_hidden_layers, len(starts), places, config.key_heads, config.head_size
        zeros = _sharded(jnp.zeros(shape, dtype))
        return cls(zeros, zeros, starts, jnp.int32(0))

    def positions(self, length: int) -> Array:
        """The next tokens' positions in their rows, (batch, length). Padding's are negative."""
        return self.place + jnp.arange(length) - self.starts[:, None]

    def write(self, layer: Any, k: Array, v: Array) -> Self:
        """The cache with one layer's keys and values of the next tokens."""

        def put(stored: Array, new: Array) -> Array:
            corner = jnp.array([layer, 0, self.place, 0, 0])
            return _sharded(
                jax.lax.dynamic_update_slice(stored, new[None].astype(stored.dtype), corner)
            )

        return dataclasses.replace(self, keys=put(self.keys, k), values=put(self.values, v))

    def advanced(self, length: int) -> Self:
        """The cache once all layers have written that many tokens."""
        return dataclasses.replace(self, place=self.place + length, is_decoding=True)


def attend_to_cache(q: Array, cache: Cache, layer: Any, window: int | None) -> Array:
    """The attention of the next tokens, which are in the cache already."""
    places = jnp.arange(cache.keys.shape[2])
    distance = (cache.place + jnp.arange(q.shape[1]))[:, None] - places
    visible = Mask(causal=True, window=window).allows(distance)
    visible = visible & (places >= cache.starts[:, None, None])
    return masked_attention(q, cache.keys[layer], cache.values[layer], visible)


def _sharded(stored: Array) -> Array:
    return constrain(stored, None, BATCH, None, "tensor", None)
