"""A model's forward pass as a serialised `jax.export` function, weights included."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from raytrain.errors import ConfigError, import_extra
from raytrain.models import graph
from raytrain.models.attention import without_kernels

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
_MOST_BYTES = 2**31 - 2**24  # The format's limit, less room for the program.


def input_like(shape: str | Sequence[int], dtype: str) -> jax.ShapeDtypeStruct:
    """The function's input. In a shape given as text, a name stands for any size."""
    try:
        sizes = jax.export.symbolic_shape(shape) if isinstance(shape, str) else tuple(shape)
        return jax.ShapeDtypeStruct(sizes, jnp.dtype(dtype))
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"The input to export with, {shape} of {dtype}, is not valid: {error}"
        ) from None


def check_size(size: int) -> None:
    """Refuse weights of more bytes than the format holds."""
    if size > _MOST_BYTES:
        raise ConfigError(
            f"A jax.export file holds at most 2 GiB, and the weights are {size / 2**30:.1f} GiB. "
            "Export safetensors instead."
        )


def check_exportable(model: nnx.Module, like: jax.ShapeDtypeStruct) -> None:
    """Refuse a model that is too large for the format, or that does not take this input."""
    import_extra("flatbuffers", "export", "Serialising a jax.export function")
    if not callable(model):
        raise ConfigError(
            f"The model is a {type(model).__name__}, which has no forward pass to export. Export "
            "safetensors, or give rt.load_params(...) and your own function to jax.export."
        )
    is_module = isinstance(model, nnx.Module)
    leaves = (value for _, _, value in graph.leaves(model)) if is_module else jax.tree.leaves(model)
    arrays = (value for value in leaves if hasattr(value, "dtype"))
    check_size(sum(array.size * array.dtype.itemsize for array in arrays))

    def forward(x: jax.Array) -> Any:
        return graph.map_arrays(lambda array: jnp.zeros(array.shape, array.dtype), model)(x)

    try:
        with jax.set_mesh(None), without_kernels("sdpa"):
            jax.eval_shape(forward, like)
    except (TypeError, ValueError, IndexError) as error:
        raise ConfigError(
            f"The model cannot be called on one array of {like.dtype}{list(like.shape)}: {error}\n"
            "Set the input's shape and type (int32 for tokens): checkpoint.jit.input_shape and "
            ".dtype in a job, --input-shape and --input-dtype for `raytrain export`."
        ) from error


def serialize(model: nnx.Module, like: jax.ShapeDtypeStruct, platforms: Sequence[str]) -> bytes:
    """What `jax.export.deserialize` turns into `model(x)` for one device. Weights are NumPy's."""
    if unknown := sorted(set(platforms) - set(PLATFORMS)):
        raise ConfigError(f"'{unknown[0]}' is not a platform. Choose from: {', '.join(PLATFORMS)}.")
    check_exportable(model, like)

    def forward(x: jax.Array) -> Any:
        return graph.map_arrays(jnp.asarray, on_host)(x)

    with jax.set_mesh(None), without_kernels("sdpa"):
        on_host = graph.map_arrays(np.asarray, model)
        return bytes(jax.export.export(jax.jit(forward), platforms=platforms)(like).serialize())
