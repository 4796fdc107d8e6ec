"""The default losses of registered models. A job may also name them, or call them from its own."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from raytrain.config.registrations import TaskType
from raytrain.errors import ConfigError
from raytrain.models.decoder.config import DecoderConfig
from raytrain.models.decoder.models import DecoderForSequenceClassification, is_plain_language_model
from raytrain.models.experts.routing import Routing
from raytrain.models.vocabulary.cross_entropy import linear_cross_entropy

Result = tuple[jax.Array, dict[str, jax.Array]]


def causal_lm_loss(model: Any, batch: Mapping[str, jax.Array]) -> Result:
    """Mean cross-entropy of each token given those before it, in nats.

    The batch has `tokens` and may have `loss_mask`, which marks the tokens to predict, and
    `segment_ids`. The first token of a row or of a segment is never predicted. A built-in decoder
    stores no logits, and adds the balancing loss of its experts.
    """
    tokens = _field(batch, "tokens").astype(jnp.int32)
    segments = batch.get("segment_ids")

    def following(x: jax.Array) -> jax.Array:
        return jnp.roll(x, -1, axis=1)  # A slice's length would no longer divide the context axis.

    weights = jnp.ones(tokens.shape, jnp.float32).at[:, -1].set(0)
    if "loss_mask" in batch:
        weights *= following(batch["loss_mask"])
    if segments is not None:
        weights *= following(segments) == segments
    labels, total = following(tokens), weights.sum()

    def from_logits(logits: jax.Array) -> jax.Array:
        return (_cross_entropy(logits, labels) * weights).sum() / jnp.where(total > 0, total, 1)

    if not is_plain_language_model(model):
        logits = model(tokens) if segments is None else model(tokens, segment_ids=segments)
        return from_logits(logits), {"weight": total}
    mask = _before_padding(batch["loss_mask"] != 0) if "loss_mask" in batch else None
    features, routing, _ = model.model.decode(tokens, segments, mask=mask)
    if (kernel := model.head_kernel()) is None:
        loss = from_logits(model.logits(features))
    else:
        cap = model.config.final_logit_softcapping
        loss = linear_cross_entropy(features, kernel, labels, weights, softcap=cap)
    return _with_balance((loss, {"weight": total}), routing, model.config)


def sequence_classification_loss(model: Any, batch: Mapping[str, jax.Array]) -> Result:
    """Cross-entropy and accuracy of `label` given `tokens`."""
    tokens, labels = _field(batch, "tokens"), _field(batch, "label")
    if not (isinstance(model, DecoderForSequenceClassification) and model.config.num_experts):
        return _classify(model(tokens), labels)
    pad = model.config.pad_token_id
    mask = None if pad is None else _before_padding(tokens != pad)
    features, routing, _ = model.model.decode(tokens, mask=mask)
    return _with_balance(_classify(model.classify(features, tokens), labels), routing, model.config)


def image_classification_loss(model: Any, batch: Mapping[str, jax.Array]) -> Result:
    """Cross-entropy and accuracy of `label` given `image`."""
    return _classify(model(_field(batch, "image")), _field(batch, "label"))


BY_TASK = {
    TaskType.CAUSAL_LM: causal_lm_loss,
    TaskType.SEQUENCE_CLASSIFICATION: sequence_classification_loss,
    TaskType.IMAGE_CLASSIFICATION: image_classification_loss,
}


def _with_balance(result: Result, routing: Routing | None, config: DecoderConfig) -> Result:
    """Add the balancing loss of a mixture of experts, and the metrics of its load."""
    if routing is None:
        return result
    loss, metrics = result
    balance = routing.balancing_loss(per_layer=config.router_aux_loss_per_layer)
    metrics = {**metrics, "cross_entropy": loss, "balancing_loss": balance, **routing.load()}
    return loss + config.router_aux_loss_coef * balance, metrics


def _before_padding(is_used: jax.Array) -> jax.Array:
    """The tokens of each row up to the last that is used."""
    places = jnp.arange(is_used.shape[1])
    return places <= jnp.where(is_used, places, -1).max(1, keepdims=True)


def _classify(logits: jax.Array, labels: jax.Array) -> Result:
    if labels.shape != logits.shape[:-1]:
        raise ConfigError(f"Each example's 'label' must be one integer; got {labels.shape[1:]}.")
    accuracy = (logits.argmax(-1) == labels).mean()
    return _cross_entropy(logits, labels.astype(jnp.int32)).mean(), {"accuracy": accuracy}


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)


def _field(batch: Any, name: str) -> jax.Array:
    if not isinstance(batch, Mapping) or name not in batch:
        found = f"the keys {sorted(batch)}" if isinstance(batch, Mapping) else type(batch).__name__
        raise ConfigError(
            f"The model's default loss needs examples that are dicts with '{name}'; got {found}. "
            "Change the source, or give the job a `loss` of its own."
        )
    return jnp.asarray(batch[name])
