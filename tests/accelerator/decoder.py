"""The experts and the chunked loss on the device, against the same in float32 on the CPU."""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import raytrain as rt
from tests.accelerator.attention import relative_error
from tests.accelerator.describe import first_device

# Tokens in a row, width, experts and vocabulary.
SIZE, CPU_SIZE = (1024, 512, 8, 32_000), (96, 32, 4, 300)


def main(result):
    device = first_device()
    length, width, experts, vocabulary = CPU_SIZE if device.platform == "cpu" else SIZE
    sizes = {"num_experts": experts, "top_k": 2}
    layer = nnx.eval_shape(lambda: rt.MixtureOfExperts(width, width, **sizes, rngs=nnx.Rngs(0)))
    (graph, shapes), rng = nnx.split(layer), np.random.default_rng(0)
    labels = rng.integers(0, vocabulary, (2, length))

    def drawn(shape, scale=width**-0.5):
        return rng.normal(0, scale, shape).astype(jnp.bfloat16)

    state = jax.tree.map(lambda like: drawn(like.shape), shapes)
    inputs = state, drawn((2, length, width), 1), drawn((width, vocabulary))

    @jax.jit
    @jax.value_and_grad
    def gradients(inputs):
        state, x, head = inputs
        y, routing = nnx.merge(graph, state)(x)
        loss = rt.linear_cross_entropy(x + y, head, labels, chunk_size=length // 2)
        return loss + routing.balancing_loss()

    def on(device, inputs):
        leaves = jax.tree.leaves(gradients(jax.device_put(inputs, device)))
        return [np.asarray(leaf, np.float32).ravel() for leaf in leaves]

    expected = on(jax.devices("cpu")[0], jax.tree.map(lambda x: x.astype(np.float32), inputs))
    errors = map(relative_error, on(device, inputs), expected)
    Path(result).write_text(json.dumps({"error": max(errors)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
