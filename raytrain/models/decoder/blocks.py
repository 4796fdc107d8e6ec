"""One layer of the decoder: its norms, its attention and its feed-forward layer."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from raytrain.axes import WEIGHT_AXES
from raytrain.models import layers, lora
from raytrain.models.attention import attention
from raytrain.models.decoder.activations import ACTIVATIONS
from raytrain.models.decoder.cache import Cache, attend_to_cache
from raytrain.models.decoder.config import DecoderConfig
from raytrain.models.decoder.masked import masked_attention, visible_keys
from raytrain.models.decoder.rotary import Rotation, rotate
from raytrain.models.experts.layer import MixtureOfExperts
from raytrain.models.experts.routing import Routing
from raytrain.models.layers import BATCH, Axis, constrain

Array = jax.Array


class Tokens(NamedTuple):
    """What every layer is told about the tokens."""

    rotations: tuple[Rotation, Rotation]
    """For full and for sliding layers."""
    segment_ids: Array | None
    mask: Array | None
    """False for the tokens that the router's statistics leave out."""
    key: Array | None
    """For dropout and jitter. None outside training."""


def weight_axes(config: DecoderConfig) -> Axis:
    """The axes over which a weight that belongs to no expert is stored."""
    return WEIGHT_AXES if config.num_experts else "fsdp"


class ZeroCenteredNorm(nnx.RMSNorm):
    """An RMS norm that multiplies by one plus its weight."""

    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        assert self.scale is not None
        wide, scale = x.astype(jnp.float32), jnp.asarray(self.scale[...], jnp.float32)
        unit = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon)
        return (unit * (1 + scale)).astype(x.dtype)


def norm(config: DecoderConfig, width: int, rngs: nnx.Rngs) -> nnx.RMSNorm:
    """The family's kind of norm."""
    options: Any = {"epsilon": config.rms_norm_eps, "scale_metadata": layers.sharded(None)}
    if config.traits.zero_centered_norms:
        return ZeroCenteredNorm(width, scale_init=nnx.initializers.zeros, rngs=rngs, **options)
    return nnx.RMSNorm(width, rngs=rngs, **options)


class Attention(nnx.Module):
    """Causal grouped-query attention with rotary positions."""

    def __init__(self, config: DecoderConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        width, stored = config.hidden_size, weight_axes(config)
        queries = config.num_attention_heads * config.head_size
        keys = config.key_heads * config.head_size
        linear = functools.partial(layers.linear, stddev=config.initializer_range, rngs=rngs)
        bias = config.attention_bias or config.traits.qkv_bias
        self.q_proj = linear(width, queries, (stored, "tensor"), bias=bias)
        self.k_proj = linear(width, keys, (stored, "tensor"), bias=bias)
        self.v_proj = linear(width, keys, (stored, "tensor"), bias=bias)
        self.o_proj = linear(queries, width, ("tensor", stored), bias=config.attention_bias)
        if config.traits.qk_norm:
            self.q_norm = norm(config, config.head_size, rngs)
            self.k_norm = norm(config, config.head_size, rngs)

    def __call__(
        self, x: Array, layer: Any, tokens: Tokens, cache: Cache | None
    ) -> tuple[Array, Cache | None]:
        config = self.config

        def heads(projection: nnx.Linear) -> Array:
            split = projection(x).reshape(*x.shape[:2], -1, config.head_size)
            return constrain(split, BATCH, "context", "tensor", None)

        q, k, v = map(heads, (self.q_proj, self.k_proj, self.v_proj))
        if config.traits.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        cos, sin = self._by_type(layer, lambda slides: tokens.rotations[slides])
        gain = (config.head_size / (config.query_pre_attn_scalar or config.head_size)) ** 0.5
        q, k = rotate(q, (gain * cos, gain * sin)), rotate(k, (cos, sin))
        if cache is not None:
            cache = cache.write(layer, k, v)

        def attend(slides: bool) -> Array:
            window = config.sliding_window if slides else None
            if cache is not None and cache.is_decoding:
                return attend_to_cache(q, cache, layer, window)
            if config.attention_dropout and tokens.key is not None:
                visible = visible_keys(q.shape[1], tokens.segment_ids, window)
                dropout = config.attention_dropout, jax.random.fold_in(tokens.key, 2 * layer)
                return masked_attention(q, k, v, visible, dropout)
            options = {"segment_ids": tokens.segment_ids, **config.attention_options}
            return attention(q, k, v, causal=True, window=window, **options)

        mixed = self._by_type(layer, attend).reshape(*x.shape[:2], -1)
        return self.o_proj(constrain(mixed, BATCH, "context", "tensor")), cache

    def _by_type(self, layer: Any, function: Callable[[bool], Any]) -> Any:
        """`function(whether this layer slides)`. In a scan, the layer's number is an array."""
        sliding = self.config.sliding_layers
        if isinstance(layer, int) or len(set(sliding)) == 1:
            return function(sliding[layer if isinstance(layer, int) else 0])
        slides = jnp.array(sliding)[layer]
        return jax.lax.cond(slides, lambda: function(True), lambda: function(False))


class FeedForward(nnx.Module):
    """A gated feed-forward layer, such as SwiGLU."""

    def __init__(self, config: DecoderConfig, *, rngs: nnx.Rngs) -> None:
        self.activation = config.hidden_act
        width, inner, stored = config.hidden_size, config.mlp_size, weight_axes(config)
        rest: Any = {"bias": config.mlp_bias, "stddev": config.initializer_range, "rngs": rngs}
        layers.check_axis("tensor", intermediate_size=inner)
        self.gate_proj = layers.linear(width, inner, (stored, "tensor"), **rest)
        self.up_proj = layers.linear(width, inner, (stored, "tensor"), **rest)
        self.down_proj = layers.linear(inner, width, ("tensor", stored), **rest)

    def __call__(self, x: Array) -> Array:
        gated = ACTIVATIONS[self.activation](self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(constrain(gated, BATCH, "context", "tensor"))


def _experts(config: DecoderConfig, rngs: nnx.Rngs) -> MixtureOfExperts:
    experts = MixtureOfExperts(
        config.hidden_size,
        config.expert_size,
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        normalize=config.norm_topk_prob,
        activation=ACTIVATIONS[config.hidden_act],
        stddev=config.initializer_range,
        rngs=rngs,
    )
    experts.depends_on_micro_batches = config.router_aux_loss_coef > 0
    return experts


class DecoderLayer(nnx.Module):
    """Attention and a feed-forward layer, each behind a norm and around a residual."""

    def __init__(self, config: DecoderConfig, number: int = 0, *, rngs: nnx.Rngs) -> None:
        self.config, width = config, config.hidden_size
        self.input_layernorm = norm(config, width, rngs)
        self.self_attn = Attention(config, rngs=rngs)
        self.post_attention_layernorm = norm(config, width, rngs)
        is_sparse = config.sparse_layers[number]
        self.mlp = _experts(config, rngs) if is_sparse else FeedForward(config, rngs=rngs)
        if config.traits.output_norms:
            self.pre_feedforward_layernorm = norm(config, width, rngs)
            self.post_feedforward_layernorm = norm(config, width, rngs)
        if config.lora_rank:
            lora.add_lora(
                self,
                rank=config.lora_rank,
                alpha=config.lora_alpha,
                targets=config.lora_targets,
                storage=config.quantization or config.sparse_format,
                density=config.sparse_density,
                rngs=rngs,
            )

    def __call__(
        self, x: Array, layer: Any, tokens: Tokens, cache: Cache | None
    ) -> tuple[Array, Cache | None, Routing | None]:
        mixed, cache = self.self_attn(self.input_layernorm(x), layer, tokens, cache)
        if self.config.traits.output_norms:
            x = constrain(x + self.post_attention_layernorm(mixed), BATCH, "context", None)
            y, routing = self._feed_forward(self.pre_feedforward_layernorm(x), layer, tokens)
            y = self.post_feedforward_layernorm(y)
        else:
            x = constrain(x + mixed, BATCH, "context", None)
            y, routing = self._feed_forward(self.post_attention_layernorm(x), layer, tokens)
        return constrain(x + y, BATCH, "context", None), cache, routing

    def _feed_forward(self, x: Array, layer: Any, tokens: Tokens) -> tuple[Array, Routing | None]:
        if not isinstance(self.mlp, MixtureOfExperts):
            return self.mlp(x), None
        if (noise := self.config.router_jitter_noise) and tokens.key is not None:
            key = jax.random.fold_in(tokens.key, 2 * layer + 1)
            x *= jax.random.uniform(key, x.shape, x.dtype, 1 - noise, 1 + noise)
        return self.mlp(x, tokens.mask)
