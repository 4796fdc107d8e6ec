"""`rt.MixtureOfExperts`: its weights, and how the devices of a mesh divide its work."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P

from raytrain.axes import AXES, WEIGHT_AXES
from raytrain.errors import ConfigError
from raytrain.models import hardware, layers
from raytrain.models.experts.routing import Routing, route
from raytrain.models.experts.tiles import Activation, Kernels, run_experts, tile_size
from raytrain.models.layers import BATCH, Axis, pad_to_mesh, split_axes

Array = jax.Array


class Router(nnx.Linear):
    """Gives each token a logit for each expert. They are float32, since near ties are common."""

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        return jnp.matmul(inputs, self.kernel[...], preferred_element_type=jnp.float32)


class ExpertLinear(nnx.Linear):
    """Holds one projection of all experts, as a kernel of (experts, inputs, outputs)."""

    def __init__(
        self, shape: tuple[int, int, int], axes: tuple[Axis, Axis], stddev: float, rngs: nnx.Rngs
    ) -> None:
        super().__init__(
            *shape[1:],
            use_bias=False,
            kernel_init=nnx.initializers.normal(stddev),
            kernel_metadata=layers.sharded("expert", *axes),
            rngs=rngs,
        )
        self.kernel.set_raw_value(nnx.initializers.normal(stddev)(rngs.params(), shape))


class Experts(nnx.Module):
    """The experts: gated feed-forward layers with stacked weights."""

    def __init__(
        self, count: int, width: int, inner: int, stddev: float, *, rngs: nnx.Rngs
    ) -> None:
        self.gate_proj = ExpertLinear((count, width, inner), ("fsdp", "tensor"), stddev, rngs)
        self.up_proj = ExpertLinear((count, width, inner), ("fsdp", "tensor"), stddev, rngs)
        self.down_proj = ExpertLinear((count, inner, width), ("tensor", "fsdp"), stddev, rngs)

    def __call__(self, x: Array, choices: Array, gates: Array, activation: Activation) -> Array:
        """Along the expert axis, devices pool their tokens, and each runs its own experts."""
        projections = self.gate_proj, self.up_proj, self.down_proj
        dtype = jnp.result_type(x, self.up_proj.kernel.dtype)
        kernels: Any = tuple(jnp.asarray(each.kernel[...], dtype) for each in projections)
        count, expert, tensor = len(kernels[0]), split_axes("expert"), split_axes("tensor")
        least = 32 if hardware.backend() == "cpu" else 256

        def on_device(x: Array, choices: Array, gates: Array, kernels: Kernels) -> Array:
            shape = x.shape
            x, choices, gates = (a.reshape(-1, a.shape[-1]) for a in (x, choices, gates))
            if expert:
                x, choices, gates = jax.lax.all_gather((x, choices, gates), expert, tiled=True)
                choices -= jax.lax.axis_index(expert) * len(kernels[0])
            size = tile_size(x.shape[0], choices.shape[1] / count, least=least)
            y = run_experts(activation, size, x, choices, gates, kernels)
            if expert:
                y = jax.lax.psum_scatter(y, expert, tiled=True)
            return y.reshape(1, *shape)

        x = x.astype(dtype)
        if not split_axes(AXES):
            return on_device(x, choices, gates, kernels)[0]
        places = P(split_axes(BATCH), split_axes("context"))
        widens, narrows = P(expert, None, tensor), P(expert, tensor)
        x_padded, choices, gates = map(pad_to_mesh, (x, choices, gates))
        parts = jax.shard_map(
            on_device,
            in_specs=(places, places, places, (widens, widens, narrows)),
            out_specs=P(tensor, *places),
            check_vma=False,
        )(x_padded, choices, gates, kernels)
        return parts.sum(0)[: len(x), : x.shape[1]]


class MixtureOfExperts(nnx.Module):
    """A feed-forward layer in which each token takes `top_k` of `num_experts` gated layers.

    It drops no token, and computes only the chosen experts. With `normalize`, a token's gates add
    up to 1. Its weights are annotated for the expert, fsdp and tensor axes.
    """

    depends_on_micro_batches = True
    """The balancing loss is not a mean over examples."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        num_experts: int,
        top_k: int,
        normalize: bool = True,
        activation: Activation = jax.nn.silu,
        stddev: float = 0.02,
        rngs: nnx.Rngs,
    ) -> None:
        if not 1 <= top_k <= num_experts:
            raise ConfigError(f"A token cannot choose {top_k} of {num_experts} experts.")
        if not callable(activation):
            raise ConfigError(
                f"activation must be a function, such as jax.nn.gelu: {activation!r}."
            )
        layers.check_axis("expert", num_experts=num_experts)
        layers.check_axis("tensor", intermediate_size=intermediate_size)
        self.top_k, self.normalize, self.activation = top_k, normalize, activation
        self.gate = Router(
            hidden_size,
            num_experts,
            use_bias=False,
            kernel_init=nnx.initializers.normal(stddev),
            kernel_metadata=layers.sharded(WEIGHT_AXES, None, role="matrix"),
            rngs=rngs,
        )
        self.experts = Experts(num_experts, hidden_size, intermediate_size, stddev, rngs=rngs)

    def __call__(self, x: Array, mask: Array | None = None) -> tuple[Array, Routing]:
        """The output for `x` of (batch, ..., hidden_size), and what the router did.

        The statistics leave out the tokens where `mask` is false, such as padding.
        """
        if x.ndim < 2 or x.shape[-1] != self.gate.in_features:
            raise ConfigError(
                f"These experts take (batch, ..., {self.gate.in_features}); got {x.shape}."
            )
        tokens = x.reshape(x.shape[0], -1, x.shape[-1])
        mask = None if mask is None else mask.reshape(tokens.shape[:2])
        logits = layers.constrain(self.gate(tokens), BATCH, "context", None)
        choices, gates, routing = route(logits, self.top_k, normalize=self.normalize, mask=mask)
        return self.experts(tokens, choices, gates, self.activation).reshape(x.shape), routing
