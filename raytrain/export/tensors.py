"""Lists the tensors of an export: their names, and how each is made from the stored weights."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from raytrain.checkpoint.lazy_weights import Index, LazyWeight
from raytrain.export.safetensors_files import Tensor
from raytrain.models import hf_names
from raytrain.models.decoder.models import Decoder
from raytrain.models.lora import (
    FrozenLinear,
    frozen_layers,
    kernel_parts,
    merge_kernel,
    stacked_shape,
)

Weights = Mapping[str, Any]
"""Arrays or `LazyWeight`s, by path."""


def model_tensors(model: Any, weights: Weights) -> list[Tensor]:
    """The tensors to export: named as in `transformers` for a built-in decoder, else by path."""
    weights = _merged(model, weights)
    if isinstance(model, Decoder):
        names = model.config.traits.tensor_names
        tensors = (tensor for path in weights for tensor in torch_tensors(path, weights[path]))
        return [each._replace(name=hf_names.in_family(each.name, names)) for each in tensors]
    return [
        Tensor(path.replace("/", "."), x.shape, x.dtype, functools.partial(x.__getitem__, ()))
        for path, x in weights.items()
    ]


def torch_tensors(path: str, weight: Any, *, is_kernel: bool = False) -> Iterator[Tensor]:
    """A tensor for each layer and expert in `weight`. PyTorch's kernels are transposed."""
    leaf = path.rpartition("/")[2]
    is_kernel |= leaf == "kernel"

    def read(index: Index) -> np.ndarray:
        return np.asarray(weight[index]).T if is_kernel else weight[index]

    for index, module in hf_names.module_names(path, weight.shape):
        shape = weight.shape[len(index) :][:: -1 if is_kernel else 1]
        name = hf_names.tensor_name(module, leaf)
        yield Tensor(name, shape, weight.dtype, functools.partial(read, index))


def _merged(model: Any, weights: Weights) -> dict[str, Any]:
    """The weights with a plain kernel in place of each frozen layer's arrays."""
    weights = dict(weights)
    for start, layer in frozen_layers(model).items():
        parts = {name: weights.pop(start + name) for name in kernel_parts(layer)}
        weights[f"{start}kernel"] = _kernel(layer, parts)
    return weights


def _kernel(layer: FrozenLinear, parts: Weights) -> LazyWeight:
    """A frozen layer's kernel, dequantised and merged with its adapter when it is read."""
    stacked = stacked_shape(layer, parts[layer.part_names[0]])

    def read(index: Index) -> np.ndarray:
        if len(index) < len(stacked):
            return np.stack([read((*index, number)) for number in range(stacked[len(index)])])
        arrays = {name: part[index] for name, part in parts.items()}
        return np.asarray(merge_kernel(arrays, layer.shape, layer.scaling))

    return LazyWeight((*stacked, *layer.shape), np.dtype(np.float32), read)
