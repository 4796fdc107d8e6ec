import json

import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from raytrain import paths
from raytrain.data.tokenizer import Tokenizer
from raytrain.errors import ConfigError
from raytrain.models import codecs, hf_files
from raytrain.models.hf_import import hf_weights, load_hf_weights
from raytrain.models.llama_config import LlamaConfig
from tests.models.helpers import (
    TOKENS,
    abstract_llama,
    assert_close,
    run,
    save_byte_tokenizer,
    save_safetensors,
    tiny_llama,
)

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    save_safetensors(tiny_llama(), tmp_path)
    return tmp_path


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **fields}))


def tensors(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


def load(folder, model):
    return paths.flatten(hf_weights(str(folder))(nnx.to_pure_dict(nnx.state(model))))


def test_weights_survive_several_files_and_stacking(tmp_path):
    fields = {"attention_bias": True, "rope_scaling": {"rope_type": "llama3", "factor": 8}}
    original = tiny_llama(**fields)
    save_safetensors(original, tmp_path, file_bytes=8000)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    stacked = tiny_llama(pretrained=str(tmp_path), scan_layers=True)
    load_hf_weights(stacked, str(tmp_path))
    assert_close(run(stacked, TOKENS), run(original, TOKENS))


def test_only_the_slice_asked_for_is_read(folder, monkeypatch):
    sizes, open_file = [], hf_files._open

    def counting(array):
        def read(index):
            sizes.append(array[index].size)
            return array[index]

        return hf_files.LazyArray(array.shape, read)

    monkeypatch.setattr(hf_files, "_open", lambda p: [(n, counting(a)) for n, a in open_file(p)])
    loaded = load(folder, abstract_llama(scan_layers=True))
    assert sizes == []
    shard = loaded["model/layers/mlp/up_proj/kernel"][1:, 8:, :12]
    assert sizes == [8 * 12]
    np.testing.assert_array_equal(shard[0], tensors(folder)[UP].T[8:, :12])


def test_bfloat16_files_are_written_and_read(tmp_path):
    model = tiny_llama()
    save_safetensors(model, tmp_path, dtype="bfloat16")
    loaded = load(tmp_path, model)["lm_head/kernel"][:8]
    np.testing.assert_array_equal(loaded, model.lm_head.kernel[:8].astype("bfloat16"))


@pytest.mark.parametrize("storage", ["8bit", "nf4", "bcoo", "csr"])
def test_frozen_layers_are_encoded_shard_by_shard(folder, storage):
    field = "sparse_format" if storage in codecs.SPARSE_FORMATS else "quantization"
    loaded = load(folder, abstract_llama(lora_rank=2, scan_layers=True, **{field: storage}))
    assert not any("lora" in path for path in loaded)
    for part, whole in codecs.make_codec(storage).encode(tensors(folder)[UP].T).items():
        half = tuple(slice(size // 2, None) for size in whole.shape)
        shard = loaded[f"model/layers/mlp/up_proj/{part}"][(slice(1, 2), *half)]
        np.testing.assert_array_equal(shard[0], whole[half])


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{"quantization": "nf4"}, {"sparse_format": "csr"}])
def test_an_export_merges_adapters_into_decoded_weights(folder, fields):
    adapted = tiny_llama(lora_rank=2, lora_alpha=1, scan_layers=True, **fields)
    load_hf_weights(adapted, str(folder))
    save_safetensors(adapted, folder / "merged")
    plain = tiny_llama(scan_layers=True)
    load_hf_weights(plain, str(folder / "merged"))
    assert_close(run(plain, TOKENS), run(adapted, TOKENS))


def test_other_heads_take_a_language_models_decoder(folder):
    loaded = load(folder, abstract_llama("sequence-classification"))
    assert "model/norm/scale" in loaded
    assert "score/kernel" not in loaded
    assert "norm/scale" in load(folder, abstract_llama("base-module"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "architecture 'gpt2'"),
        ({"sliding_window": 8}, "sliding-window attention in a Llama"),
        ({"rope_scaling": {"type": "longrope", "factor": 2}}, "RoPE variant 'longrope'"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "qwen2", "use_sliding_window": "false"}, "must be true or false"),
        ({"model_type": "mistral", "sliding_window": True}, "not a flag"),
        ({"model_type": "gemma3_text", "rope_parameters": {"full_attention": 3}}, "JSON objects"),
        ({"is_causal": False}, "bidirectional"),
        ({"model_type": "mixtral", "layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, "needs a sliding_w"),
        ({"model_type": "qwen3", "layer_types": ["full_attention"]}, "1 entries, for 2 layers"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "RoPE variant 'dynamic'"),
        ({"partial_rotary_factor": 0.5}, "RoPE variant 'partial'"),
        ({"hidden_act": "mish"}, "activation 'mish'"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(folder, change, message):
    edit_config(folder, **change)
    with pytest.raises(ConfigError, match=message):
        LlamaConfig(pretrained=str(folder))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_hidden_layers": 3}, r"lacks the tensor 'model\.layers\.2"),
        ({"num_hidden_layers": 1}, r"no place, such as 'model\.layers\.1"),
        ({"tie_word_embeddings": True}, r"no place, such as 'lm_head\.weight'"),
        ({"vocab_size": 40}, r"is \[32, 16\], which does not fit"),
    ],
)
def test_tensors_that_do_not_match_the_model_are_refused(folder, fields, message):
    with pytest.raises(ConfigError, match=message):
        load(folder, abstract_llama(**fields))


def test_a_head_that_differs_from_its_tied_embedding_is_kept(folder):
    edit_config(folder, tie_word_embeddings=True)
    assert not LlamaConfig(pretrained=str(folder)).tie_word_embeddings
    tied = abstract_llama(pretrained=str(folder), tie_word_embeddings=True)
    with pytest.raises(ConfigError, match=r"no place, such as 'lm_head\.weight'"):
        load(folder, tied)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"sliding_window": 4}, "A llama has no sliding_window. These types have it: mistral"),
        ({"type": "qwen2", "router_aux_loss_per_layer": True}, "have it: mixtral, qwen3_moe"),
        ({"type": "mixtral", "num_experts_per_tok": 9}, "more than num_experts=8"),
        ({"type": "mixtral", "lora_rank": 2, "quantization": "nf4"}, "not implemented for experts"),
        ({"type": "qwen3", "pretrained": True}, "type=qwen3 contradicts .* which has llama"),
    ],
)
def test_a_field_that_the_family_cannot_honour_is_refused(folder, fields, message):
    with pytest.raises(ConfigError, match=message):
        abstract_llama(**fields | ({"pretrained": str(folder)} if "pretrained" in fields else {}))


def test_lora_settings_without_a_rank_are_said_to_do_nothing(warnings):
    abstract_llama(lora_targets="q_proj", num_hidden_layers=1)
    assert "model.lora_targets has no effect" in warnings[0]


def test_bad_folders_are_refused(folder):
    with pytest.raises(ConfigError, match="hidden_size=32 contradicts"):
        LlamaConfig(pretrained=str(folder), hidden_size=32)
    with pytest.raises(ConfigError, match="neither a folder"):
        LlamaConfig(pretrained=str(folder / "absent"))
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(ConfigError, match="damaged or incomplete"):
        hf_weights(str(folder))({})
    weights.unlink()
    with pytest.raises(ConfigError, match=r"has no model\.safetensors"):
        hf_weights(str(folder))({})


def test_the_byte_tokenizer_gives_the_bytes(tmp_path):
    save_byte_tokenizer(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    text = " def naïve():\n\treturn '<0x41> 世'"
    assert tokenizer.encode(text).tolist() == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text
