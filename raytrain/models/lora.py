"""Frozen linear layers, stored compactly if wished, under trainable low-rank adapters."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from raytrain import paths
from raytrain.checkpoint.lora_names import ADAPTER_PARTS
from raytrain.errors import ConfigError
from raytrain.models import graph
from raytrain.models.codecs import codec_of, make_codec
from raytrain.models.graph import Frozen
from raytrain.models.layers import sharded


class FrozenLinear(nnx.Module):
    """A frozen linear layer: `x @ kernel + bias + (alpha / rank) * x @ lora_a @ lora_b`.

    `storage` is None, "8bit", "nf4", or a sparse format that keeps `density` of the kernel. With
    a `rank` of 0 there is no adapter. `alpha` defaults to the rank.
    """

    def __init__(
        self,
        linear: nnx.Linear,
        *,
        storage: str | None = None,
        density: float = 0.25,
        rank: int = 0,
        alpha: float | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        if rank < 0 or (rank and rngs is None):
            raise ConfigError(f"An adapter needs `rngs` and a positive rank; got the rank {rank}.")
        self.shape = (linear.in_features, linear.out_features)
        self.dtype = linear.dtype
        self.codec = make_codec(storage, density)
        self.rank = rank
        self.scaling = (rank if alpha is None else alpha) / rank if rank else 0.0
        axes = linear.kernel.get_metadata().get("out_sharding")
        inputs, outputs = (*(axes or ()), None, None)[:2]

        def like(*names: Any) -> dict[str, Any]:
            return sharded(*names) if axes and names else {}

        parts = self.codec.encode(linear.kernel[...])
        part_axes = self.codec.axes(inputs, outputs)
        self.part_names = tuple(parts)
        for name, value in parts.items():
            setattr(self, name, Frozen(value, **like(*part_axes.get(name, ()))))
        self.bias = nnx.data(None if linear.bias is None else _frozen(linear.bias))
        if rank and rngs is not None:
            down = nnx.initializers.lecun_uniform()(rngs.params(), (self.shape[0], rank))
            self.lora_a = nnx.LoRAParam(down, **like(inputs, None))
            self.lora_b = nnx.LoRAParam(jnp.zeros((rank, self.shape[1])), **like(None, outputs))

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.astype(self.dtype or jnp.result_type(x, float))
        y = self.codec.multiply(x, self._parts(), self.shape)
        if self.bias is not None:
            y += self.bias[...].astype(x.dtype)
        if self.rank:
            down, up = self.lora_a[...].astype(x.dtype), self.lora_b[...].astype(x.dtype)
            y += self.scaling * (x @ down) @ up
        return y

    def merged_kernel(self) -> Any:
        """The kernel of a plain layer that computes the same."""
        parts = {name: getattr(self, name)[...] for name in kernel_parts(self)}
        return merge_kernel(parts, self.shape, self.scaling)

    def _parts(self) -> dict[str, Any]:
        return {name: getattr(self, name)[...] for name in self.part_names}


def kernel_parts(layer: FrozenLinear) -> tuple[str, ...]:
    """The names of the arrays that `merge_kernel` takes."""
    return layer.part_names + ADAPTER_PARTS * bool(layer.rank)


def stacked_shape(layer: FrozenLinear, first_part: Any) -> tuple[int, ...]:
    """The leading axes that count layers, given a value of the first of its `part_names`."""
    one = jax.eval_shape(layer.codec.encode, jax.ShapeDtypeStruct(layer.shape, jnp.float32))
    return tuple(first_part.shape[: -one[layer.part_names[0]].ndim])


def merge_kernel(parts: Mapping[str, Any], shape: tuple[int, int], scaling: float) -> Any:
    """The plain kernel for the arrays of one `FrozenLinear`, be they NumPy's or JAX's."""
    kernel = codec_of(parts).decode(parts, shape)
    if "lora_a" not in parts:
        return kernel
    with jax.default_matmul_precision("highest"):
        return kernel + scaling * parts["lora_a"] @ parts["lora_b"]


def frozen_layers(model: Any) -> dict[str, FrozenLinear]:
    """A model's frozen layers, by the beginning that the paths of their arrays have: `a/b/`."""
    modules = nnx.iter_modules(model) if isinstance(model, nnx.Module) else ()
    return {graph.join([*at, ""]): each for at, each in modules if isinstance(each, FrozenLinear)}


def adapter_scalings(model: Any) -> dict[str, float]:
    """Alpha over the rank, by the path of each layer that has an adapter."""
    layers = frozen_layers(model).items()
    return {start.removesuffix("/"): layer.scaling for start, layer in layers if layer.rank}


def split_targets(targets: Any) -> Any:
    """A text such as `q_proj,v_proj` as a tuple. Anything else is returned as it is."""
    return tuple(map(str.strip, targets.split(","))) if isinstance(targets, str) else targets


def add_lora(
    model: nnx.Module,
    *,
    rank: int,
    alpha: float | None = None,
    targets: Iterable[str] = ("*",),
    storage: str | None = None,
    density: float = 0.25,
    rngs: nnx.Rngs,
) -> None:
    """Freeze `model` in place, and put adapters on the `nnx.Linear`s whose paths match `targets`.

    A target that matches no path from the model's top is looked for at any depth, so `q_proj` is
    enough. Every linear layer, with an adapter or not, is then stored as `storage`.
    """
    layers = {
        graph.join(path): module
        for path, module in nnx.iter_modules(model)
        if path and type(module) is nnx.Linear
    }
    names = graph.all_paths(model, layers)
    every = sorted(set().union(*names.values()))
    targets = [_pattern_for(target, every) for target in split_targets(targets)]
    replacements = {}
    for path, layer in layers.items():
        adapted = rank if any(paths.matches(name, targets) for name in names[path]) else 0
        replacements[id(layer)] = FrozenLinear(
            layer, storage=storage, density=density, rank=adapted, alpha=alpha, rngs=rngs
        )
    graph.replace(model, replacements)
    freeze(model)


def _pattern_for(target: str, layers: list[str]) -> str:
    for pattern in (target, f"*/{target}"):
        if any(paths.matches(name, [pattern]) for name in layers):
            return pattern
    raise ConfigError(
        f"The LoRA target '{target}' matches no linear layer. They are: "
        f"{', '.join(layers[:12])}. A pattern may use '*', as in '*_proj'."
    )


def freeze(model: nnx.Module) -> None:
    """Turn every parameter but the adapters into a `Frozen` variable, in place."""
    replacements = {
        id(node): _frozen(node)
        for _, node in nnx.iter_graph(model)
        if isinstance(node, nnx.Param) and not isinstance(node, nnx.LoRAParam)
    }
    graph.replace(model, replacements)


def _frozen(variable: nnx.Variable) -> Frozen:
    return Frozen(variable.get_raw_value(), **variable.get_metadata())
