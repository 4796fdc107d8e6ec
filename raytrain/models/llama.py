"""Llama's classes. Those of the other families are made in `decoder.registered`."""

from raytrain.models.decoder.models import (
    DecoderForCausalLM,
    DecoderForSequenceClassification,
    DecoderModel,
)
from raytrain.models.decoder.registered import register_family
from raytrain.models.llama_config import LlamaConfig


class LlamaModel(DecoderModel):
    """Token ids to features."""


class LlamaForCausalLM(DecoderForCausalLM):
    """Token ids to the next token's logits."""

    base_class = LlamaModel


class LlamaForSequenceClassification(DecoderForSequenceClassification):
    """Token ids to the logits of classes."""

    base_class = LlamaModel


register_family("llama", LlamaConfig, LlamaModel, LlamaForCausalLM, LlamaForSequenceClassification)
