import functools

import jax
import numpy as np
import pytest
from flax import nnx

from raytrain.errors import ConfigError
from raytrain.models.layers import REMAT_POLICIES
from raytrain.models.llama import LlamaForCausalLM
from raytrain.models.llama_config import LlamaConfig
from raytrain.models.losses import causal_lm_loss, image_classification_loss
from raytrain.models.registry import build_model
from raytrain.models.sampling import generate
from tests.models.helpers import (
    TINY,
    TOKENS,
    abstract_llama,
    assert_close,
    filled,
    loss_and_gradients,
    mesh_of,
    run,
    tiny_llama,
)

SEGMENTS = np.array([[1, 1, 1, 2, 2, 2, 2, 2]] * 4, np.int32)
BATCH = {"tokens": TOKENS, "segment_ids": SEGMENTS}


@functools.cache
def reference():
    return loss_and_gradients(tiny_llama(scan_layers=True), causal_lm_loss, BATCH)


def test_a_token_sees_only_the_earlier_ones_of_its_segment():
    model = tiny_llama(scan_layers=True)
    packed = run(model, TOKENS, SEGMENTS)
    assert_close(packed[:, 3:6], run(model, TOKENS[:, 3:6]))


def test_the_loss_predicts_the_masked_tokens_within_segments():
    logits = np.random.default_rng(0).normal(size=(4, 8, 32)).astype("f4")
    mask = np.zeros((4, 8), bool)
    mask[1, [0, 3, 5]] = True  # The first two begin a row and a segment.
    loss = jax.jit(lambda batch: causal_lm_loss(lambda *_, **__: logits, batch))
    value, metrics = loss({**BATCH, "loss_mask": mask})
    assert metrics["weight"] == 1
    assert_close(value, np.log(np.exp(logits[1, 4]).sum()) - logits[1, 4, TOKENS[1, 5]])
    assert loss({**BATCH, "loss_mask": mask & False}) == (0, {"weight": 0})
    with pytest.raises(ConfigError, match=r"'tokens'.*input_ids"):
        causal_lm_loss(None, {"input_ids": TOKENS})


@pytest.mark.slow
@pytest.mark.parametrize("axes", [{"fsdp": 2, "tensor": 2}, {"data": 2, "context": 2}])
def test_sharding_changes_neither_loss_nor_gradients(axes):
    expected = reference()
    with jax.set_mesh(mesh_of(**axes)):
        actual = loss_and_gradients(tiny_llama(scan_layers=True), causal_lm_loss, BATCH)
    assert_close(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("policy", REMAT_POLICIES)
def test_rematerialisation_leaves_gradients_unchanged(policy):
    model = tiny_llama(scan_layers=True, remat=policy)
    assert_close(loss_and_gradients(model, causal_lm_loss, BATCH), reference(), 1e-5)


@pytest.mark.slow
def test_rematerialisation_lowers_compiled_temporary_memory():
    def temporary_bytes(policy):
        graph, state = nnx.split(
            abstract_llama(num_hidden_layers=8, scan_layers=True, remat=policy)
        )
        batch = {"tokens": jax.ShapeDtypeStruct((8, 128), np.int32)}
        step = jax.grad(lambda state, batch: causal_lm_loss(nnx.merge(graph, state), batch)[0])
        return jax.jit(step).lower(state, batch).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes("nothing_saveable") < temporary_bytes("") / 2


@pytest.mark.slow
def test_dropout_and_jitter_act_in_training_alone():
    def logits(train, **noise):
        model = tiny_llama(type="mixtral", scan_layers=True, sliding_window=3, **noise)
        model.train() if train else model.eval()
        graph, state = nnx.split(model)
        return jax.jit(lambda state: nnx.merge(graph, state)(TOKENS, SEGMENTS))(state)

    plain = logits(False, attention_dropout=0.5, router_jitter_noise=0.5)
    assert_close(logits(True, attention_dropout=1e-9), plain)
    for noise in ("attention_dropout", "router_jitter_noise"):
        assert abs(logits(True, **{noise: 0.5}) - plain).max() > 0.1


def test_a_subclass_that_changes_the_logits_is_trained_on_its_own():
    class Flat(LlamaForCausalLM):
        def __call__(self, tokens):
            return 0 * super().__call__(tokens)

    model = filled(nnx.eval_shape(lambda: Flat(LlamaConfig(**TINY), rngs=nnx.Rngs(0))))
    assert_close(
        jax.jit(lambda: causal_lm_loss(nnx.clone(model), {"tokens": TOKENS})[0])(), np.log(32)
    )


def test_classification_reads_the_last_token_before_the_padding():
    model = tiny_llama("sequence-classification", num_labels=3, pad_token_id=0, scan_layers=True)
    padded = np.pad(TOKENS[:, :5], ((0, 0), (0, 3)))
    assert_close(run(model, padded), run(model, TOKENS[:, :5]))
    with pytest.raises(ConfigError, match="num_labels=3"):
        model.check_batch({"tokens": TOKENS, "label": np.array([0, 3])})


def test_a_token_past_the_vocabulary_is_never_quietly_another():
    model = tiny_llama(num_hidden_layers=1)
    model.check_batch(BATCH)
    for token in (32, -1):
        with pytest.raises(ConfigError, match=f"id {token}, but the model's vocab_size=32"):
            model.check_batch({"tokens": np.array([[1, token]])})
    assert np.isnan(run(model, np.array([[32], [-1]]))).all()


def test_heads_that_the_tensor_axis_does_not_divide_are_refused():
    with (
        jax.set_mesh(mesh_of(tensor=4)),
        pytest.raises(ConfigError, match=r"num_key_value_heads=2.*one of: 1, 2\."),
    ):
        abstract_llama()


def test_stacked_weights_keep_their_annotations_and_an_odd_vocabulary_is_left_whole():
    with jax.set_mesh(mesh_of(tensor=2)):
        model = abstract_llama(scan_layers=True, vocab_size=33)
    kernel = model.model.layers.mlp.up_proj.kernel
    assert (kernel.shape, kernel.out_sharding) == ((2, 16, 24), (None, "fsdp", "tensor"))
    assert model.model.embed_tokens.embedding.out_sharding == (None, "fsdp")
    assert model.lm_head.kernel.role == "head"


def test_flops_count_six_for_each_weight_and_token_plus_attention():
    model = abstract_llama()
    state = nnx.to_flat_state(nnx.state(model))
    weights = sum(variable.size for path, variable in state if path[-1] == "kernel")
    assert model.flops_per_example(BATCH) == 8 * (6 * weights + 12 * 2 * 8 * 16)


@pytest.mark.slow
def test_greedy_generation_takes_the_likeliest_token_within_the_window():
    model = tiny_llama(scan_layers=True)
    tokens = [3, 4, *generate(model, [3, 4], 5, temperature=0, window=4)]
    likeliest = run(model, np.array([tokens[:4], tokens[2:6]])).argmax(-1)
    assert tokens[2:5] == likeliest[0, 1:].tolist()
    assert tokens[6] == likeliest[1, 3]


@pytest.mark.slow
def test_the_vision_transformer_is_the_same_when_sharded():
    sizes = {"image_size": (8, 4), "patch_size": 2, "hidden_size": 8, "num_hidden_layers": 1}
    model = filled(
        nnx.eval_shape(
            lambda: build_model("image-classification", "vit", rngs=nnx.Rngs(0), **sizes)
        )
    )
    images = np.random.default_rng(0).integers(0, 256, (2, 8, 4), dtype=np.uint8)
    batch = {"image": images, "label": np.array([1, 9])}
    expected = loss_and_gradients(model, image_classification_loss, batch)
    with jax.set_mesh(mesh_of(context=2, tensor=2)):
        assert_close(loss_and_gradients(model, image_classification_loss, batch), expected)
    with pytest.raises(ConfigError, match="8 x 4 x 1, but the data's are 4 x 8"):
        model(images.swapaxes(1, 2))
