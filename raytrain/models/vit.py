"""A vision transformer."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from pydantic import PositiveFloat, PositiveInt, model_validator

from raytrain.config.registrations import ModuleRegistration, TaskType, add_config, add_module
from raytrain.errors import ConfigError
from raytrain.models import layers
from raytrain.models.attention import attention
from raytrain.models.layers import BATCH, TransformerConfig, constrain
from raytrain.models.stacks import run_layers, stack_layers
from raytrain.models.token_ids import check_ids

Array = jax.Array


class ViTConfig(TransformerConfig):
    """A vision transformer that averages over its patches. The defaults fit Fashion-MNIST."""

    image_size: PositiveInt | tuple[PositiveInt, PositiveInt] = 28
    """The side of the images, or their height and width."""
    num_channels: PositiveInt = 1
    """Colour channels."""
    patch_size: PositiveInt = 7
    """The side of a patch. It must divide the image's sides."""
    hidden_size: PositiveInt = 64
    """The width of the residual stream."""
    intermediate_size: PositiveInt | None = None
    """The width of the feed-forward layers; by default four times `hidden_size`."""
    num_hidden_layers: PositiveInt = 4
    """The number of layers."""
    num_attention_heads: PositiveInt = 4
    """Heads. They must divide `hidden_size`."""
    layer_norm_eps: PositiveFloat = 1e-6
    """Added to the variance in each norm."""
    num_labels: PositiveInt = 10
    """Classes, for image classification."""

    @model_validator(mode="after")
    def _check(self) -> "ViTConfig":
        if any(side % self.patch_size for side in self.sides):
            raise ConfigError(
                f"patch_size={self.patch_size} must divide image_size={self.image_size}."
            )
        if self.hidden_size % self.num_attention_heads:
            raise ConfigError(
                f"num_attention_heads={self.num_attention_heads} must divide "
                f"hidden_size={self.hidden_size}."
            )
        return self

    @property
    def sides(self) -> tuple[int, int]:
        """The images' height and width."""
        size = self.image_size
        return (size, size) if isinstance(size, int) else size

    @property
    def patches(self) -> int:
        """Patches in an image."""
        return self.sides[0] * self.sides[1] // self.patch_size**2

    @property
    def mlp_size(self) -> int:
        """`intermediate_size`, or its default."""
        return self.intermediate_size or 4 * self.hidden_size


def _linear(inputs: int, outputs: int, axes: Any, rngs: nnx.Rngs, **metadata: Any) -> nnx.Linear:
    stddev = inputs**-0.5
    return layers.linear(inputs, outputs, axes, bias=True, stddev=stddev, rngs=rngs, **metadata)


def _norm(config: ViTConfig, rngs: nnx.Rngs) -> nnx.LayerNorm:
    width, epsilon, whole = config.hidden_size, config.layer_norm_eps, layers.sharded(None)
    return nnx.LayerNorm(
        width, epsilon=epsilon, scale_metadata=whole, bias_metadata=whole, rngs=rngs
    )


class EncoderLayer(nnx.Module):
    """Attention and a GELU feed-forward layer, each behind a norm and around a residual."""

    def __init__(self, config: ViTConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        width, widens, narrows = config.hidden_size, ("fsdp", "tensor"), ("tensor", "fsdp")
        self.attention_norm = _norm(config, rngs)
        self.q_proj = _linear(width, width, widens, rngs)
        self.k_proj = _linear(width, width, widens, rngs)
        self.v_proj = _linear(width, width, widens, rngs)
        self.o_proj = _linear(width, width, narrows, rngs)
        self.mlp_norm = _norm(config, rngs)
        self.up_proj = _linear(width, config.mlp_size, widens, rngs)
        self.down_proj = _linear(config.mlp_size, width, narrows, rngs)

    def __call__(self, x: Array) -> Array:
        config, normed = self.config, self.attention_norm(x)

        def heads(projection: nnx.Linear) -> Array:
            split = projection(normed).reshape(*x.shape[:2], config.num_attention_heads, -1)
            return constrain(split, BATCH, "context", "tensor", None)

        q, k, v = map(heads, (self.q_proj, self.k_proj, self.v_proj))
        mixed = attention(q, k, v, **config.attention_options)
        x = constrain(x + self.o_proj(mixed.reshape(x.shape)), BATCH, "context", None)
        inner = constrain(jax.nn.gelu(self.up_proj(self.mlp_norm(x))), BATCH, "context", "tensor")
        return constrain(x + self.down_proj(inner), BATCH, "context", None)


class ViTModel(nnx.Module):
    """Images of (batch, height, width[, channels]) to features of (batch, patches, hidden_size).

    Bytes are scaled to [-1, 1]; floats are taken as they are.
    """

    def __init__(self, config: ViTConfig, *, rngs: nnx.Rngs) -> None:
        layers.check_axis(
            "tensor",
            num_attention_heads=config.num_attention_heads,
            intermediate_size=config.mlp_size,
        )
        self.config = config
        pixels, width = config.patch_size**2 * config.num_channels, config.hidden_size
        self.patch_proj = _linear(pixels, width, (None, "fsdp"), rngs, role="embedding")
        self.position_embedding = nnx.Param(
            0.5 * jax.random.normal(rngs.params(), (config.patches, width)),
            **layers.sharded(None, "fsdp", role="embedding"),
        )
        self.layers = stack_layers(
            lambda _, rngs: EncoderLayer(config, rngs=rngs),
            config.num_hidden_layers,
            scan=config.scan_layers,
            rngs=rngs,
        )
        self.norm = _norm(config, rngs)

    def __call__(self, images: Array) -> Array:
        x = self.patch_proj(self._patches(images))
        x = constrain(x + self.position_embedding[...].astype(x.dtype), BATCH, "context", None)
        x, _ = run_layers(
            self.layers, lambda layer, _, x: (layer(x), None), x, remat=self.config.remat
        )
        return self.norm(x)

    def _patches(self, images: Array) -> Array:
        config = self.config
        (height, width), side, channels = config.sides, config.patch_size, config.num_channels
        if (*images.shape[1:], *(1,) * (images.ndim == 3)) != (height, width, channels):
            raise ConfigError(
                f"The model takes images of {height} x {width} x {channels}, but the data's are "
                f"{' x '.join(map(str, images.shape[1:]))}. Set model.image_size and "
                "model.num_channels."
            )
        if images.dtype == jnp.uint8:
            images = images.astype(jnp.float32) / 127.5 - 1
        grid = images.reshape(-1, height // side, side, width // side, side * channels)
        return grid.swapaxes(2, 3).reshape(-1, config.patches, side * side * channels)


class ViTForImageClassification(nnx.Module):
    """Images to logits of (batch, num_labels)."""

    def __init__(self, config: ViTConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.vit = ViTModel(config, rngs=rngs)
        width, labels = config.hidden_size, config.num_labels
        self.classifier = _linear(width, labels, ("fsdp", None), rngs, role="head")

    def __call__(self, images: Array) -> Array:
        return self.classifier(self.vit(images).mean(1))

    def check_batch(self, batch: Any) -> None:
        """Refuse labels outside the classes."""
        check_ids(batch, "label", "num_labels", self.config.num_labels)

    def flops_per_example(self, batch_shapes: Mapping[str, Any]) -> float:
        """Operations of the matrix products, forward and backward, with no rematerialisation."""
        config = self.config
        width, patches = config.hidden_size, config.patches
        layer = 6 * width * (4 * width + 2 * config.mlp_size) + 12 * patches * width
        embedding = 4 * config.patch_size**2 * config.num_channels * width
        return float(patches * (config.num_hidden_layers * layer + embedding))


add_config(ViTConfig, "vit")
_EMBEDDINGS, _NORMS = ("position_embedding",), ("norm",)
for _task, _model in {
    TaskType.BASE_VISION: ViTModel,
    TaskType.IMAGE_CLASSIFICATION: ViTForImageClassification,
}.items():
    add_module(ModuleRegistration(_model, ViTConfig, _task, "vit", _EMBEDDINGS, _NORMS))
