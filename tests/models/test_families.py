"""Each family against `transformers`, on tiny random models that it builds. Needs PyTorch."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import raytrain as rt
from raytrain import paths
from raytrain.export.command import export_checkpoint
from raytrain.export.tensors import model_tensors
from raytrain.models.hf_import import load_hf_weights
from tests.export.test_adapters import LORA, job
from tests.models.helpers import TINY, assert_close, filled, run, save_safetensors, tiny_llama

pytestmark = pytest.mark.external
TOKENS = np.random.default_rng(0).integers(0, 32, (3, 12))
PROMPTS = [[5, 6, 7, 8, 9], [11, 12]]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.3}
CASES = {
    "llama": ("llama", {"hidden_act": "gelu", "pad_token_id": 3, "attention_dropout": 0.5}),
    "mistral": ("mistral", {"sliding_window": 4, "head_dim": 8}),
    "qwen2": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    ),
    "qwen3": (
        "qwen3",
        {
            "head_dim": 16,
            "tie_word_embeddings": True,
            "rope_parameters": {**YARN, "rope_theta": 100.0},
        },
    ),
    "gemma3_text": (
        "gemma3_text",
        {
            "num_hidden_layers": 3,
            "head_dim": 8,
            "query_pre_attn_scalar": 5,
            "sliding_window": 4,
            "sliding_window_pattern": 2,
            "final_logit_softcapping": 3.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 5, **BALANCED}),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 12, **BALANCED},
    ),
    "qwen3_moe, with a dense layer and no balancing": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
        | {"mlp_only_layers": [0], "norm_topk_prob": True, "attention_bias": True},
    ),
}


def randomized(model):
    import torch

    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model.eval()


def made_by_transformers(kind, **fields):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **{**TINY, "eos_token_id": None, **fields})
    return randomized(transformers.AutoModelForCausalLM.from_config(config))


def theirs_from(folder, kind="AutoModelForCausalLM"):
    import transformers

    model, report = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def logits_of(model, tokens=TOKENS):
    import torch

    with torch.no_grad():
        return model(torch.tensor(tokens)).logits.numpy()


def ours_from(folder, type="llama", **fields):
    def build():
        task, name = "causal-language-model", str(folder)
        return rt.build_model(task, type, pretrained=name, rngs=nnx.Rngs(0), **fields)

    model = filled(nnx.eval_shape(build))
    load_hf_weights(model, str(folder))
    return model


@pytest.mark.parametrize("case", CASES)
def test_logits_loss_gradients_generation_and_export_agree(case, tmp_path):
    import torch

    kind, fields = CASES[case]
    theirs = made_by_transformers(kind, **fields)
    theirs.save_pretrained(tmp_path / "base")
    ours, logits = ours_from(tmp_path / "base", kind, scan_layers=True), logits_of(theirs)
    graph, params, rest = nnx.split(ours, nnx.Param, ...)

    def loss(params):
        model = nnx.merge(graph, params, rest, copy=True)
        return rt.causal_lm_loss(model, {"tokens": TOKENS})[0], model(TOKENS)

    (value, our_logits), gradients = jax.jit(jax.value_and_grad(loss, has_aux=True))(params)
    assert_close(our_logits, logits, 2e-5)

    save_safetensors(ours, tmp_path / "out", file_bytes=8000)
    assert_close(logits_of(theirs_from(tmp_path / "out")), logits, 1e-6)
    before, after = (
        json.loads((tmp_path / f / "config.json").read_text()) for f in ("base", "out")
    )
    assert after == before

    their_loss = theirs(torch.tensor(TOKENS), labels=torch.tensor(TOKENS)).loss
    their_loss.backward()
    assert_close(value, their_loss.item(), 1e-5)

    theirs.config.output_router_logits = False
    for prompt, tokens in zip(PROMPTS, rt.generate(ours, PROMPTS, 10, temperature=0), strict=True):
        given = torch.tensor([prompt])
        options = {"attention_mask": torch.ones_like(given), "max_new_tokens": 10}
        assert (
            tokens == theirs.generate(given, do_sample=False, **options)[0, len(prompt) :].tolist()
        )

    # Saving gives their gradients the names and the layout of the files.
    for parameter in theirs.parameters():
        parameter.data = parameter.grad
    theirs.save_pretrained(tmp_path / "gradients")
    expected = safetensors.numpy.load_file(tmp_path / "gradients" / "model.safetensors")
    flat = paths.flatten(jax.device_get(nnx.to_pure_dict(gradients)))
    actual = {tensor.name: tensor.read() for tensor in model_tensors(ours, flat)}
    assert actual.keys() == expected.keys()
    assert_close(actual, expected, 2e-5)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 3}),
        ("qwen2", {"sliding_window": 3}),
        ("qwen3", {"rope_scaling": {**YARN, "mscale": 2, "mscale_all_dim": 1, "truncate": False}}),
        (
            "gemma3_text",
            {"sliding_window": 3, "sliding_window_pattern": 2, "rope_local_scaling": YARN},
        ),
        ("mixtral", {"num_local_experts": 3}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "sliding_window": 3}),
    ],
)
def test_a_model_that_raytrain_began_loads_in_transformers(kind, fields, tmp_path):
    model = tiny_llama(type=kind, **fields)
    save_safetensors(model, tmp_path)
    assert_close(logits_of(theirs_from(tmp_path)), run(model, TOKENS))


@pytest.mark.parametrize("stored", ["embedding", "head", "both", "both, and they differ"])
def test_tied_weights_load_however_they_are_stored(stored, tmp_path):
    made_by_transformers("qwen3", tie_word_embeddings=True, head_dim=4).save_pretrained(tmp_path)
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    if stored != "embedding":
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
        tensors["lm_head.weight"][-1] += "differ" in stored
    if stored == "head":
        del tensors["model.embed_tokens.weight"]
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    ours, expected = ours_from(tmp_path), logits_of(theirs_from(tmp_path))
    assert ours.config.tie_word_embeddings == ("differ" not in stored)
    assert_close(run(ours, TOKENS), expected)
    save_safetensors(ours, tmp_path / "out")
    assert_close(logits_of(theirs_from(tmp_path / "out")), expected)


def test_fused_experts_load_from_a_pickle(tmp_path):
    import torch

    theirs = made_by_transformers("mixtral", num_local_experts=3)
    theirs.config.save_pretrained(tmp_path)
    assert "model.layers.0.mlp.experts.gate_up_proj" in theirs.state_dict()
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    assert_close(run(ours_from(tmp_path), TOKENS), logits_of(theirs))


def test_a_gemma_with_images_gives_its_text_decoder(tmp_path):
    import transformers

    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 4, "patch_size": 2}
    text = {**TINY, "head_dim": 4, "sliding_window": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    theirs = randomized(transformers.Gemma3ForConditionalGeneration(config))
    theirs.save_pretrained(tmp_path / "base")
    ours, expected = ours_from(tmp_path / "base"), logits_of(theirs)
    assert_close(run(ours, TOKENS), expected)
    save_safetensors(ours, tmp_path / "out")
    assert_close(logits_of(theirs_from(tmp_path / "out")), expected)


@pytest.mark.parametrize("kind", ["CausalLM", "SequenceClassification"])
def test_peft_loads_exported_adapters(kind, tmp_path):
    import peft

    made_by_transformers("qwen2", pad_token_id=0).save_pretrained(tmp_path / "base")
    task = "causal-language-model" if kind == "CausalLM" else "sequence-classification"
    result = rt.launch(job(tmp_path, "lora", *LORA, task=task), local=True)
    export_checkpoint(result.run_dir, tmp_path / "adapters", format="peft")
    export_checkpoint(result.run_dir, tmp_path / "merged")
    adapted = getattr(peft, f"AutoPeftModelFor{kind}").from_pretrained(tmp_path / "adapters")
    merged = logits_of(theirs_from(tmp_path / "merged", f"AutoModelFor{kind}"))
    assert_close(logits_of(adapted), merged)
    with adapted.disable_adapter():
        assert abs(logits_of(adapted) - merged).max() > 0.01
