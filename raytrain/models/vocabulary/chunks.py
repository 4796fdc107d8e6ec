"""One device's part of `linear_cross_entropy`: a loop over chunks of its team's tokens."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from raytrain.models.vocabulary.teams import Teams

Array = jax.Array
Inputs = tuple[Array, Array, Any]
"""The features, the kernel and the bias (or None), or their gradients."""

_MASKED = -1e30
_dot = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)


def soft_cap(logits: Array, cap: float | None) -> Array:
    """The logits, bent smoothly to lie within `cap` of zero."""
    return logits if cap is None else cap * jnp.tanh(logits / cap)


@dataclasses.dataclass(frozen=True)
class ChunkLoop:
    """The function that each device runs on its shards."""

    softcap: float | None
    chunk_size: int
    vocabulary: int
    teams: Teams
    tensor_axes: tuple[str, ...]
    """The axes that split the vocabulary before the teams do."""
    token_axes: tuple[str, ...]
    """The axes along which devices have different tokens."""

    def __call__(self, inputs: Inputs, labels: Array, weights: Array | None) -> tuple[Array, Any]:
        """Each token's loss and, given `weights`, the gradients of their weighted sum."""
        features, shard, bias = inputs
        teams, kernel = self.teams, self.teams.take_part(shard)
        # Gradients travel in the compute type. float16 has too little range for these sums.
        sent = jnp.float32 if kernel.dtype == jnp.float16 else kernel.dtype
        columns = teams.place() * kernel.shape[1] + jnp.arange(kernel.shape[1])
        ids = columns + self._tensor_place() * shard.shape[1]
        is_real = (columns < shard.shape[1]) & (ids < self.vocabulary)
        has_padding = kernel.shape[1] * teams.size * self._tensor_size() > self.vocabulary
        own_bias = None if bias is None else bias.at[columns].get(mode="fill", fill_value=0)

        def add_chunk(sums: Any, chunk: Any) -> tuple[Any, Any]:
            x, labels, weights = jax.tree.map(teams.pool, chunk)
            logits = _dot(x, kernel) if own_bias is None else _dot(x, kernel) + own_bias
            logits = soft_cap(logits, self.softcap)
            visible = jnp.where(is_real, logits, _MASKED) if has_padding else logits
            places = labels - ids[0]
            places = jnp.where((places >= 0) & (places < is_real.sum()), places, len(ids))
            log_total, at_label = self._normalize(visible, places)
            losses = (log_total - at_label).reshape(teams.size, -1)[teams.place()]
            if weights is None:
                return sums, (losses, None)
            is_label = places[:, None] == jnp.arange(len(ids))
            d_logits = (jnp.exp(visible - log_total[:, None]) - is_label) * weights[:, None]
            if self.softcap is not None:
                d_logits *= 1 - jnp.square(logits / self.softcap)
            d_logits = d_logits.astype(kernel.dtype)
            d_x = teams.share_out(jnp.matmul(d_logits, kernel.T, preferred_element_type=sent))
            d_bias = None if bias is None else sums[1] + d_logits.sum(0, dtype=jnp.float32)
            return (sums[0] + _dot(x.T, d_logits), d_bias), (losses, d_x)

        sums = None if weights is None else (kernel, own_bias)
        sums = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), sums)
        chunks = jax.tree.map(self._cut, (features, labels, weights))
        sums, results = jax.lax.scan(add_chunk, sums, chunks)
        losses, d_features = jax.tree.map(lambda x: _join(x, labels.shape), results)
        if sums is None:
            return losses, (None, None, None)

        d_kernel, d_bias = sums
        d_kernel = teams.return_part(d_kernel.astype(sent))[:, : shard.shape[1]]
        replicas = tuple(axis for axis in self.token_axes if axis not in teams.axes)
        if bias is not None:
            d_bias = jnp.zeros_like(bias).at[columns].set(d_bias, mode="drop")
            d_bias = jax.lax.psum(d_bias, self.token_axes)
        d_features = jax.lax.psum(d_features, self.tensor_axes)
        return losses, (d_features, jax.lax.psum(d_kernel, replicas), d_bias)

    def _tensor_place(self) -> Array | int:
        return jax.lax.axis_index(self.tensor_axes) if self.tensor_axes else 0

    def _tensor_size(self) -> int:
        return jax.lax.axis_size(self.tensor_axes) if self.tensor_axes else 1

    def _normalize(self, logits: Array, places: Array) -> tuple[Array, Array]:
        """Each token's log-sum-exp and its label's logit, over the whole vocabulary.

        `places` has each label's column, which is out of range if another device has it.
        """
        at_label = jnp.take_along_axis(logits, places[:, None], 1, mode="fill", fill_value=0)
        own = jnp.stack([jax.nn.logsumexp(logits, -1), at_label[:, 0]])
        parts = self.teams.pool(own[None])
        if self.tensor_axes:
            parts = jax.lax.all_gather(parts, self.tensor_axes, tiled=True)
        return jax.nn.logsumexp(parts[:, 0], 0), parts[:, 1].sum(0)

    def _cut(self, x: Array) -> Array:
        """(batch, length, ...) as (chunks, tokens, ...), padded with zeros."""
        tokens, rest = x.shape[0] * x.shape[1], x.shape[2:]
        count = -(-tokens // self.chunk_size)
        size = -(-tokens // count)
        # A chip's matrix unit works on whole tiles.
        size = min(size + -size % 128, self.chunk_size, tokens)
        widths = [(0, count * size - tokens)] + [(0, 0)] * len(rest)
        return jnp.pad(x.reshape(tokens, *rest), widths).reshape(count, size, *rest)


def _join(chunks: Array, shape: tuple[int, ...]) -> Array:
    rest = chunks.shape[2:]
    return chunks.reshape(-1, *rest)[: shape[0] * shape[1]].reshape(*shape, *rest)
