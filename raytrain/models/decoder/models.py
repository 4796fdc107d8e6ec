"""The decoder as a whole, and with the head for each task."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from loguru import logger

from raytrain.errors import ConfigError
from raytrain.models import layers, lora
from raytrain.models.decoder.blocks import DecoderLayer, Tokens, norm, weight_axes
from raytrain.models.decoder.cache import Cache
from raytrain.models.decoder.config import DecoderConfig
from raytrain.models.decoder.rotary import Rotation, rotation_at
from raytrain.models.experts.routing import Routing
from raytrain.models.layers import BATCH, constrain
from raytrain.models.stacks import run_layers, stack_layers
from raytrain.models.token_ids import check_ids
from raytrain.models.vocabulary.chunks import soft_cap
from raytrain.models.vocabulary.embedding import look_up

Array = jax.Array
_warn_once = functools.cache(logger.warning)


class Decoded(NamedTuple):
    """All that a pass through the decoder gives."""

    features: Array
    routing: Routing | None
    """Of the layers that have experts."""
    cache: Cache | None


class Decoder(nnx.Module):
    """The base of the decoder's three models: the methods that the trainer calls."""

    config: DecoderConfig
    hf_suffix: ClassVar[str]

    @property
    def hf_architecture(self) -> str:
        """The class of `transformers` that computes the same."""
        # Gemma3Model and Gemma3ForSequenceClassification take images too.
        is_text = self.config.family.endswith("_text") and self.hf_suffix != "ForCausalLM"
        return self.config.traits.prefix + "Text" * is_text + self.hf_suffix

    def check_batch(self, batch: Any) -> None:
        """Refuse token ids outside the vocabulary."""
        check_ids(batch, "tokens", "vocab_size", self.config.vocab_size)

    def flops_per_example(self, batch_shapes: Any) -> float | None:
        """Operations of the matrix products, forward and backward, with no rematerialisation.

        Attention counts in full, masked half included, as is usual for FLOP utilisation. A sliding
        layer counts its window, and a layer of experts those that a token takes.
        """
        if not isinstance(batch_shapes, Mapping) or "tokens" not in batch_shapes:
            return None
        config, length = self.config, batch_shapes["tokens"].shape[-1]
        queries = config.num_attention_heads * config.head_size
        keys = config.key_heads * config.head_size
        mixture = 3 * config.num_experts_per_tok * config.expert_size + config.num_experts
        columns = config.vocab_size * isinstance(self, DecoderForCausalLM) + sum(
            2 * queries + 2 * keys + (mixture if is_sparse else 3 * config.mlp_size)
            for is_sparse in config.sparse_layers
        )
        window = min(config.sliding_window or length, length)
        seen = sum(window if slides else length for slides in config.sliding_layers)
        per_weight = 4 if config.lora_rank else 6  # A frozen weight needs no gradient.
        return length * float(per_weight * config.hidden_size * columns + 12 * seen * queries)


class DecoderModel(Decoder):
    """Token ids of (batch, length) to features of (batch, length, hidden_size)."""

    hf_suffix = "Model"

    def __init__(self, config: DecoderConfig, *, rngs: nnx.Rngs) -> None:
        layers.check_axis(
            "tensor",
            num_attention_heads=config.num_attention_heads,
            num_key_value_heads=config.key_heads,
            intermediate_size=config.expert_size if all(config.sparse_layers) else config.mlp_size,
        )
        self.config = config
        self.dtype = None  # The trainer sets its compute type here.
        rows = layers.tensor_axis_for(config.vocab_size)
        self.embed_tokens = nnx.Embed(
            config.vocab_size,
            config.hidden_size,
            embedding_init=nnx.initializers.normal(config.initializer_range),
            embedding_metadata=layers.sharded(rows, weight_axes(config)),
            rngs=rngs,
        )
        self.layers = stack_layers(
            lambda number, rngs: DecoderLayer(config, number, rngs=rngs),
            config.num_hidden_layers,
            scan=config.stacks_layers,
            rngs=rngs,
        )
        self.norm = norm(config, config.hidden_size, rngs)
        self.deterministic = True  # Until `train()` is called.
        has_noise = config.attention_dropout or config.router_jitter_noise
        self.rngs = nnx.data(rngs["dropout"].fork() if has_noise else None)
        if config.lora_rank:
            lora.freeze(self)
        elif idle := ["lora_alpha"] * bool(config.lora_alpha) + ["lora_targets"] * (
            config.lora_targets != ("*",)
        ):
            _warn_once(
                f"model.{idle[-1]} has no effect without model.lora_rank, so every weight trains."
            )

    def __call__(self, tokens: Array, segment_ids: Array | None = None) -> Array:
        return self.decode(tokens, segment_ids).features

    def decode(
        self,
        tokens: Array,
        segment_ids: Array | None = None,
        *,
        mask: Array | None = None,
        cache: Cache | None = None,
    ) -> Decoded:
        """The features and all else. The routers' statistics count the tokens in `mask`."""
        if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise ConfigError(
                "The decoder takes integer token ids of (batch, length); "
                f"got {tokens.dtype}{list(tokens.shape)}."
            )
        length = tokens.shape[1]
        # Rotary attention sees only distances, so positions need not restart with each segment.
        positions = jnp.arange(length) if cache is None else cache.positions(length)
        is_training = not self.deterministic and cache is None
        key = self.rngs() if is_training and self.rngs is not None else None
        about = Tokens(self._rotations(positions), segment_ids, mask, key)

        def apply(layer: DecoderLayer, number: Any, carry: Any) -> tuple[Any, Routing | None]:
            x, cache, routing = layer(carry[0], number, about, carry[1])
            return (x, cache), routing

        start = self._embed(jnp.asarray(tokens)), cache
        (x, cache), routing = run_layers(self.layers, apply, start, remat=self.config.remat)
        return Decoded(self.norm(x), routing, cache and cache.advanced(length))

    def table(self) -> Array:
        """The embedding in the compute type."""
        return jnp.asarray(self.embed_tokens.embedding[...], self.dtype)

    def _embed(self, tokens: Array) -> Array:
        config = self.config
        x = look_up(self.table(), tokens, weight_axes(config))
        if config.pad_token_id is not None:
            is_padding = tokens.astype(jnp.int32) == config.pad_token_id
            x = jnp.where(is_padding[..., None], jax.lax.stop_gradient(x), x)
        return (
            x * jnp.asarray(config.hidden_size**0.5, x.dtype)
            if config.traits.scaled_embedding
            else x
        )

    def _rotations(self, positions: Array) -> tuple[Rotation, Rotation]:
        config, size = self.config, self.config.head_size
        full = rotation_at(positions, size, config.rope_theta, config.rope_scaling)
        if (theta := config.rope_local_base_freq) is None:
            return full, full
        return full, rotation_at(positions, size, theta, config.rope_local_scaling)


def _head(config: DecoderConfig, outputs: int, axis: layers.Axis, rngs: nnx.Rngs) -> nnx.Linear:
    width, axes, stddev = config.hidden_size, (weight_axes(config), axis), config.initializer_range
    return layers.linear(width, outputs, axes, bias=False, stddev=stddev, rngs=rngs, role="head")


class DecoderForCausalLM(Decoder):
    """Token ids of (batch, length) to the next token's logits, (batch, length, vocab_size)."""

    hf_suffix = "ForCausalLM"
    base_class: ClassVar[type[DecoderModel]] = DecoderModel

    def __init__(self, config: DecoderConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.model = self.base_class(config, rngs=rngs)
        if not config.tie_word_embeddings:
            vocabulary = config.vocab_size
            self.lm_head = _head(config, vocabulary, layers.tensor_axis_for(vocabulary), rngs)
            if config.lora_rank:
                lora.freeze(self.lm_head)

    def __call__(self, tokens: Array, segment_ids: Array | None = None) -> Array:
        return self.logits(self.model(tokens, segment_ids))

    def logits(self, features: Array) -> Array:
        """The head's output for features of (batch, length, hidden_size)."""
        is_tied = self.config.tie_word_embeddings
        logits = features @ self.model.table().T if is_tied else self.lm_head(features)
        logits = soft_cap(logits, self.config.final_logit_softcapping)
        return constrain(logits, BATCH, "context", "tensor")

    def head_kernel(self) -> Array | None:
        """The head's kernel in the compute type. None if the head is more than that kernel."""
        if self.config.tie_word_embeddings:
            return self.model.table().T
        if type(self.lm_head) is not nnx.Linear or self.lm_head.bias is not None:
            return None
        return jnp.asarray(self.lm_head.kernel[...], self.lm_head.dtype)


def is_plain_language_model(model: Any) -> bool:
    """Whether `model(tokens)` is known to be `model.logits(model.model.decode(tokens))`.

    A subclass may have changed that.
    """
    return (
        isinstance(model, DecoderForCausalLM)
        and type(model).__call__ is DecoderForCausalLM.__call__
        and type(model).logits is DecoderForCausalLM.logits
        and type(model.model).__call__ is DecoderModel.__call__
    )


class DecoderForSequenceClassification(Decoder):
    """Token ids of (batch, length) to logits of (batch, num_labels), read at the last token."""

    hf_suffix = "ForSequenceClassification"
    base_class: ClassVar[type[DecoderModel]] = DecoderModel

    def __init__(self, config: DecoderConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.model = self.base_class(config, rngs=rngs)
        self.score = _head(config, config.num_labels, None, rngs)

    def __call__(self, tokens: Array) -> Array:
        return self.classify(self.model(tokens), tokens)

    def classify(self, features: Array, tokens: Array) -> Array:
        """The head's output at each row's last token that is not padding."""
        if (pad := self.config.pad_token_id) is None:
            return self.score(features[:, -1])
        last = (jnp.arange(tokens.shape[1]) * (tokens != pad)).max(-1)
        return self.score(jnp.take_along_axis(features, last[:, None, None], axis=1)[:, 0])

    def check_batch(self, batch: Any) -> None:
        """Refuse token ids outside the vocabulary, and labels outside the classes."""
        super().check_batch(batch)
        check_ids(batch, "label", "num_labels", self.config.num_labels)
