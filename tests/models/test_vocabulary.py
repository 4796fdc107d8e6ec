"""The chunked loss and the sharded embedding, against their definitions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import raytrain as rt
from raytrain.engine.hlo import find_collectives
from raytrain.models.vocabulary.embedding import look_up
from raytrain.models.vocabulary.teams import team_size
from tests.models.helpers import abstract_llama, assert_close, mesh_of

rng = np.random.default_rng(0)
# No axis divides the vocabulary, the rows or the length.
FEATURES, KERNEL, BIAS = (rng.normal(size=s).astype("f4") for s in [(3, 7, 8), (8, 37), (37,)])
LABELS, WEIGHTS = rng.integers(0, 37, (3, 7)), rng.integers(0, 3, (3, 7)).astype("f4")
INPUTS = FEATURES, KERNEL, BIAS, WEIGHTS


def defined(features, kernel, bias, weights, per_token=False):
    logits = 5 * jnp.tanh((features @ kernel + bias) / 5)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, LABELS) * weights
    return jnp.sin(losses).sum() if per_token else losses.sum() / weights.sum()


def chunked(features, kernel, bias, weights, per_token=False):
    options = {"bias": bias, "softcap": 5, "per_token": per_token, "chunk_size": 4}
    loss = rt.linear_cross_entropy(features, kernel, LABELS, weights, **options)
    return jnp.sin(loss).sum() if per_token else loss


def with_gradients(loss, per_token, inputs=INPUTS):
    loss = functools.partial(loss, per_token=per_token)
    return jax.device_get(jax.jit(jax.value_and_grad(loss, range(4)))(*inputs))


expected = functools.cache(lambda per_token: with_gradients(defined, per_token))


@pytest.mark.parametrize(
    ("axes", "per_token"),
    [
        ({}, False),
        ({"fsdp": 4}, False),  # Two teams of two.
        ({"expert": 2, "tensor": 2}, True),
        ({"data": 2, "context": 2}, False),
    ],
)
def test_chunks_give_the_defined_loss_and_gradients_on_any_mesh(axes, per_token):
    with jax.set_mesh(mesh_of(**axes)):
        actual = with_gradients(chunked, per_token)
    assert_close(actual, expected(per_token), 1e-5)


@pytest.mark.external
def test_chunks_allow_second_derivatives_and_scaled_float16():
    def curvature(loss):
        gradient = jax.grad(lambda kernel: loss(FEATURES, kernel, BIAS, WEIGHTS))
        return jax.jit(lambda: jax.jvp(gradient, (KERNEL,), (KERNEL,))[1])()

    assert_close(curvature(chunked), curvature(defined), 1e-5)
    # Each unlikely token's share of the gradient is far below float16's smallest number.
    tiny = FEATURES.astype("f2"), KERNEL.astype("f2"), BIAS, WEIGHTS * 1e-9
    assert_close(with_gradients(chunked, False, tiny)[1][:2], expected(False)[1][:2], 2e-3)


def test_a_label_outside_the_vocabulary_counts_only_if_it_has_weight():
    @jax.jit
    def loss(label, weight):
        labels, weights = jnp.array([1, label]), jnp.array([1, weight])
        return rt.linear_cross_entropy(FEATURES[0, :2], KERNEL, labels, weights, chunk_size=1)

    assert loss(-100, 0) == loss(5, 0) > 0
    assert np.isnan(loss(-100, 1)) and np.isnan(loss(37, 1))
    with pytest.raises(rt.ConfigError, match="Transpose a tied embedding"):
        rt.linear_cross_entropy(FEATURES, KERNEL.T, LABELS)


def test_teams_gather_less_than_the_kernel_at_any_size():
    sizes = [team_size(devices, 128_256, 4096) for devices in (1, 2, 32, 256)]
    assert sizes == [1, 2, 4, 4]
    assert team_size(32, 256, 4096) == 1


def test_a_sharded_embedding_gives_its_rows_and_their_gradients():
    table, tokens = rng.normal(size=(36, 8)).astype("f4"), np.array([[0, 35, 35], [36, 17, -1]])

    @jax.jit
    def rows_and_gradient(table):
        rows, pull_back = jax.vjp(lambda table: look_up(table, jnp.array(tokens), "fsdp"), table)
        return rows, pull_back(jnp.ones_like(rows))[0]

    with jax.set_mesh(mesh_of(fsdp=2, tensor=2)):
        rows, gradient = jax.device_get(rows_and_gradient(table))
    is_known = (tokens >= 0) & (tokens < 36)
    np.testing.assert_array_equal(rows[is_known], table[tokens[is_known]])
    assert np.isnan(rows[~is_known]).all()
    np.testing.assert_array_equal(gradient[:, 0], np.bincount(tokens[is_known]))


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_a_step_holds_neither_all_logits_nor_a_whole_embedding(tied):
    vocabulary, width, mesh = 2**17, 16, mesh_of(fsdp=4)
    with jax.set_mesh(mesh):
        model = abstract_llama(vocab_size=vocabulary, num_hidden_layers=1, tie_word_embeddings=tied)
        graph, state = nnx.split(model)
        layout = jax.tree.map(
            lambda each: each.replace(NamedSharding(mesh, P(*each.out_sharding))),
            state,
            is_leaf=lambda node: isinstance(node, nnx.Variable),
        )
        step = jax.grad(lambda state, x: rt.causal_lm_loss(nnx.merge(graph, state), x)[0])
        rows = jax.ShapeDtypeStruct((16, 512), np.int32, sharding=NamedSharding(mesh, P("fsdp")))
        lowered = jax.jit(step, in_shardings=(layout, None), out_shardings=layout)
        compiled = lowered.lower(state, {"tokens": rows}).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 512 * vocabulary * 4 / 4
    assert find_collectives(compiled.as_text()).largest_bytes <= vocabulary * width * 4 / 4


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("axes", [{}, {"fsdp": 2}, {"data": 2, "tensor": 2}], ids=str)
def test_a_frequent_tokens_gradient_counts_every_use_in_half_precision(axes, dtype):
    tokens, table = jnp.zeros((4, 2048), jnp.int32), jnp.zeros((8, 4), dtype)
    with jax.set_mesh(mesh_of(**axes)):
        total = jax.grad(lambda table: look_up(table, tokens, "fsdp").astype(jnp.float32).sum())
        np.testing.assert_array_equal(jax.jit(total)(table)[0].astype(jnp.float32), tokens.size)
