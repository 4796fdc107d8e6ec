"""Tiny models, meshes and comparisons that the model tests share."""

import math

import jax
import numpy as np
from flax import nnx

from raytrain.distributed.shards import is_key
from raytrain.engine.mesh import make_mesh
from raytrain.export.output import open_output
from raytrain.export.safetensors_files import FILE_BYTES, write_shards
from raytrain.export.tensors import model_tensors
from raytrain.models.graph import leaves
from raytrain.models.registry import build_model
from raytrain.models.serving import byte_tokenizer_files, serving_files
from raytrain.storage.location import Location

TINY = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
TOKENS = np.random.default_rng(0).integers(1, 32, (4, 8), dtype=np.int32)


def abstract_llama(task="causal-language-model", type="llama", **fields):
    return nnx.eval_shape(lambda: build_model(task, type, rngs=nnx.Rngs(0), **{**TINY, **fields}))


def filled(abstract, seed=0):
    """The model with NumPy's random weights, since compiling an initialiser is slow."""
    rng = np.random.default_rng(seed)
    graph, streams, state = nnx.split(abstract, nnx.RngState, ...)
    streams = jax.tree.map(lambda x: jax.random.key(seed) if is_key(x) else np.uint32(0), streams)
    state = jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape).astype(x.dtype), state)
    return nnx.merge(graph, streams, state)


def tiny_llama(task="causal-language-model", **fields):
    return filled(abstract_llama(task, **fields))


def save_safetensors(model, folder, *, dtype="float32", file_bytes=FILE_BYTES):
    """Write a model in this process as a Hugging Face folder, with no tokenizer of its own."""
    weights = {path: np.asarray(x) for path, _, x in leaves(model) if "/rngs/" not in f"/{path}"}
    with open_output(Location(folder)) as output:
        write_shards(output, model_tensors(model, weights), dtype, {}, file_bytes)
        for name, content in serving_files(model, []).contents.items():
            output.write(name, [content])


def save_byte_tokenizer(folder):
    for name, content in byte_tokenizer_files().items():
        (folder / name).write_bytes(content)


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
