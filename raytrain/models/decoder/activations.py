"""The activations of the feed-forward layers, by their names in `transformers`."""

import functools
from collections.abc import Callable
from typing import Literal

import jax

ActivationName = Literal["silu", "gelu_pytorch_tanh", "gelu", "relu"]

ACTIVATIONS: dict[ActivationName, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
}
