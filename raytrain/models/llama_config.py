"""Llama's config, and the other names that programs import from here."""

from raytrain.models.decoder.config import DecoderConfig
from raytrain.models.decoder.rotary import RopeScaling

__all__ = ["LlamaConfig", "RopeScaling"]


class LlamaConfig(DecoderConfig):
    """A Llama decoder or, with `pretrained`, a decoder of any family."""
