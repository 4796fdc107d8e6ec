"""Tiny models, meshes and comparisons that the model tests share."""

import math

import jax
import numpy as np
from flax import nnx

from raytrain.engine.mesh import make_mesh
from raytrain.models.registry import build_model

TINY = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
TOKENS = np.random.default_rng(0).integers(1, 32, (4, 8), dtype=np.int32)


def abstract_llama(task="causal-language-model", **fields):
    return nnx.eval_shape(
        lambda: build_model(task, "llama", rngs=nnx.Rngs(0), **{**TINY, **fields})
    )


def filled(abstract, seed=0):
    """The model with NumPy's random weights, since compiling an initialiser is slow."""
    rng = np.random.default_rng(seed)
    graph, state = nnx.split(abstract)
    return nnx.merge(
        graph, jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape).astype(x.dtype), state)
    )


def tiny_llama(task="causal-language-model", **fields):
    return filled(abstract_llama(task, **fields))


def run(model, *args):
    graph, state = nnx.split(model)
    return np.asarray(jax.jit(lambda state, *args: nnx.merge(graph, state)(*args))(state, *args))


def loss_and_gradients(model, loss, batch):
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def value(params, rest):
        return loss(nnx.merge(graph, params, rest, copy=True), batch)[0]

    return jax.device_get(jax.jit(jax.value_and_grad(value))(params, rest))


def mesh_of(**axes):
    return make_mesh(axes, jax.devices()[: math.prod(axes.values())])


def assert_close(actual, expected, tolerance=1e-4):
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    for left, right in pairs:
        np.testing.assert_allclose(left, right, atol=tolerance, rtol=tolerance, equal_nan=False)
