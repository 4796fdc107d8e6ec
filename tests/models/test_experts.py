"""The mixture of experts, against a dense layer that runs every expert on every token."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import raytrain as rt
from raytrain.models.experts import tiles
from raytrain.models.experts.routing import Routing
from raytrain.optim.roles import Role
from tests.models.helpers import (
    TOKENS,
    abstract_llama,
    assert_close,
    filled,
    loss_and_gradients,
    mesh_of,
    tiny_llama,
)

X = np.random.default_rng(0).normal(size=(3, 50, 8)).astype("f4") + 1
MASK = np.arange(50) < np.array([[50], [20], [0]])


def layer():
    sizes = {"num_experts": 4, "top_k": 2}
    model = filled(nnx.eval_shape(lambda: rt.MixtureOfExperts(8, 6, **sizes, rngs=nnx.Rngs(0))))
    # Nearly every token takes the first expert, which so has several tiles, and none the last.
    model.gate.kernel.set_value(model.gate.kernel[...] + np.array([0.4, 0, 0, -3], "f4"))
    return model


def sparse(model, x):
    y, routing = model(x, MASK)
    return y, routing.balancing_loss(), routing.chosen


def dense(model, x):
    experts = model.experts
    gate, up, down = (
        p.kernel[...] for p in (experts.gate_proj, experts.up_proj, experts.down_proj)
    )
    inner = jax.nn.silu(jnp.einsum("blh,ehi->blei", x, gate)) * jnp.einsum("blh,ehi->blei", x, up)
    probabilities = jax.nn.softmax(x @ model.gate.kernel[...])
    is_chosen = probabilities >= jnp.sort(probabilities)[..., -2:-1]
    gates = probabilities * is_chosen / (probabilities * is_chosen).sum(-1, keepdims=True)
    shares, means = is_chosen[MASK].mean(0), probabilities[MASK].mean(0)
    return jnp.einsum("ble,blei,eih->blh", gates, inner, down), 4 * shares @ means, shares


def results(function):
    graph, state = nnx.split(layer())

    def loss(state, x):
        y, balance, shares = function(nnx.merge(graph, state), x)
        return jnp.sin(y).mean() + balance, (y, shares)

    return jax.device_get(jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))(state, X))


expected = functools.cache(lambda: results(dense))


@pytest.mark.parametrize(
    "axes",
    [
        {},
        {"expert": 2, "tensor": 2},
        pytest.param({"expert": 4}, marks=pytest.mark.external),
        pytest.param({"fsdp": 2, "context": 2}, marks=pytest.mark.external),
    ],
)
def test_outputs_and_gradients_are_the_dense_layers_however_uneven_the_load(axes):
    shares = expected()[0][1][1]
    assert shares[0] > 0.9 and shares[3] == 0
    with jax.set_mesh(mesh_of(**axes)):
        actual = results(sparse)
    assert_close(actual, expected(), 1e-5)


@pytest.mark.parametrize("count", [4, 64])
def test_the_rows_computed_follow_the_choices_and_not_the_experts(count):
    choices = np.random.default_rng(0).random((4096, count)).argsort()[:, :2]
    size = tiles.tile_size(4096, 2 / count, least=32)
    trips = jax.jit(lambda choices: tiles._tiles(choices, count, size)[0])(choices)
    assert 1 <= trips * size / choices.size < 1.3


@pytest.mark.external
def test_a_scanned_decoders_loss_and_gradients_are_the_same_when_sharded():
    def results(**fields):
        model = tiny_llama(type="qwen3_moe", num_experts=4, scan_layers=True, **fields)
        return loss_and_gradients(model, rt.causal_lm_loss, {"tokens": TOKENS})

    alone = results()
    for axes in ({"expert": 2, "fsdp": 2}, {"expert": 2, "tensor": 2}):
        with jax.set_mesh(mesh_of(**axes)):
            assert_close(results(remat="nothing_saveable"), alone)


def test_the_balancing_loss_can_hold_each_layer_to_account():
    opposed = Routing(np.eye(2), np.eye(2))
    assert (opposed.balancing_loss(), opposed.balancing_loss(per_layer=True)) == (1, 2)
    assert opposed.load() == {"expert_load_max": 2, "expert_load_min": 0}


def test_optimizers_see_each_expert_as_a_matrix_and_flops_count_the_chosen_ones():
    few, many = (abstract_llama(type="mixtral", num_experts=n, scan_layers=True) for n in (2, 8))
    assert rt.model_roles(many)["model/layers/mlp/experts/up_proj/kernel"] == Role("matrix", 2, 1)
    more = many.flops_per_example({"tokens": TOKENS}) - few.flops_per_example({"tokens": TOKENS})
    assert more == 8 * 6 * 2 * 16 * (8 - 2)  # Only the routers have grown.


def test_experts_that_the_axis_does_not_divide_are_refused():
    with jax.set_mesh(mesh_of(expert=4)), pytest.raises(rt.ConfigError, match="one of: 1, 2, 3, 6"):
        abstract_llama(type="mixtral", num_experts=6)
