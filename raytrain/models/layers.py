"""What the built-in models share: sharding annotations and constraints, and their config."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from pydantic import BeforeValidator, PositiveInt, model_validator

from raytrain.axes import BATCH_AXES, axis_names
from raytrain.config.section import Section
from raytrain.errors import ConfigError, did_you_mean

Axis = str | tuple[str, ...] | None
BATCH = BATCH_AXES
REMAT_POLICIES = (
    "everything_saveable",
    "nothing_saveable",
    "checkpoint_dots",
    "checkpoint_dots_with_no_batch_dims",
)
Switchable = BeforeValidator(lambda value: None if value in ("", "none", "None") else value)
"""Marks an option for which "", "none", "None" and null all mean off."""


class TransformerConfig(Section):
    """How a transformer is computed. None of this changes the function that it computes."""

    attention: Literal[
        "auto", "vanilla", "sdpa", "cudnn", "flash_attn2", "splash", "blockwise", "ring"
    ] = "auto"
    """The attention mechanism. `auto` picks one by backend and mesh."""
    attention_platform: Annotated[Literal["jax", "pallas", "triton"] | None, Switchable] = None
    """The kernel platform, for a mechanism that has several."""
    attention_block_size: PositiveInt = 512
    """Keys that `blockwise`, `ring` and the TPU kernels take at a time."""
    remat: Annotated[str | None, Switchable] = None
    """The rematerialisation policy of each layer, from `jax.checkpoint_policies`; off if empty."""
    scan_layers: bool = False
    """Stack the layers' weights and scan over them, so that only one layer is compiled."""

    @model_validator(mode="after")
    def _check_remat(self) -> "TransformerConfig":
        remat_policy(self.remat)
        return self

    @property
    def attention_options(self) -> dict[str, Any]:
        """The keywords of `attention` that this config sets."""
        platform, block_size = self.attention_platform, self.attention_block_size
        return {"mechanism": self.attention, "platform": platform, "block_size": block_size}


def axis_size(axis: Axis) -> int:
    """Devices along these axes of the current mesh; 1 where there is no such axis, or no mesh."""
    return math.prod(map(jax.sharding.get_abstract_mesh().shape.get, split_axes(axis)))


def fit(shape: tuple[int, ...], *axes: Axis) -> PartitionSpec:
    """A partition spec without the axes that the mesh lacks or that do not divide `shape`.

    A short validation batch, or a single prompt, is thereby replicated instead of refused.
    """
    kept = (
        split_axes(axis) if size % axis_size(axis) == 0 else ()
        for size, axis in zip(shape, axes, strict=True)
    )
    return PartitionSpec(*(names or None for names in kept))


def split_axes(axis: Axis) -> tuple[str, ...]:
    """Those of these axes that the current mesh has, with more than one device."""
    mesh = jax.sharding.get_abstract_mesh()
    return tuple(n for n in axis_names(axis) if n in mesh.auto_axes and mesh.shape[n] > 1)


def constrain(x: jax.Array, *axes: Axis) -> jax.Array:
    """Shard an activation over the current mesh. Without one, this does nothing."""
    if axis_size(jax.sharding.get_abstract_mesh().axis_names) == 1:
        return x
    return jax.lax.with_sharding_constraint(x, fit(x.shape, *axes))


def pad_to_mesh(x: jax.Array) -> jax.Array:
    """Pad (batch, length, ...) with zeros, until every device gets an equal part of both."""
    missing = -x.shape[0] % axis_size(BATCH), -x.shape[1] % axis_size("context")
    return jnp.pad(x, [(0, n) for n in missing] + [(0, 0)] * (x.ndim - 2)) if any(missing) else x


def sharded(*axes: Axis, **more: Any) -> dict[str, Any]:
    """Variable metadata that names mesh axes. The trainer applies it, so no mesh is needed yet."""
    return {"out_sharding": axes, "eager_sharding": False, **more}


def tensor_axis_for(size: int) -> Axis:
    """The tensor axis, unless it does not divide `size`: vocabularies come in odd sizes."""
    return "tensor" if size % axis_size("tensor") == 0 else None


def check_axis(axis: str, **sizes: int) -> None:
    """Refuse a mesh that would divide heads, experts or a feed-forward layer unevenly."""
    ways = axis_size(axis)
    for field, size in sizes.items():
        if size % ways:
            common = math.gcd(*sizes.values())
            choices = ", ".join(str(n) for n in range(1, common + 1) if common % n == 0)
            raise ConfigError(
                f"model_parallel.{axis}={ways} does not divide the model's {field}={size}. "
                f"Set model_parallel.{axis} to one of: {choices}."
            )


def linear(
    inputs: int,
    outputs: int,
    axes: tuple[Axis, Axis],
    *,
    bias: bool,
    stddev: float,
    rngs: nnx.Rngs,
    **metadata: Any,
) -> nnx.Linear:
    """An `nnx.Linear` whose kernel is sharded over `axes`."""
    return nnx.Linear(
        inputs,
        outputs,
        use_bias=bias,
        kernel_init=nnx.initializers.normal(stddev),
        kernel_metadata=sharded(*axes, **metadata),
        bias_metadata=sharded("tensor" if axes[1] == "tensor" else None),
        rngs=rngs,
    )


def remat_policy(name: str | None) -> Callable[..., bool] | None:
    """The `jax.checkpoint` policy of this name, or None for no rematerialisation."""
    if not name:
        return None
    if name not in REMAT_POLICIES:
        advice = did_you_mean(name, REMAT_POLICIES)
        raise ConfigError(f"remat: '{name}' is not a rematerialisation policy. {advice}")
    return getattr(jax.checkpoint_policies, name)
