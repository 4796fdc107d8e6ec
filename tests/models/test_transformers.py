"""Agreement with `transformers`, which needs PyTorch and, for SmolLM2, a download."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from flax import nnx

import raytrain as rt
from raytrain import paths
from raytrain.models.hf_import import load_hf_weights
from tests.models.helpers import TOKENS, run, save_byte_tokenizer, save_safetensors, tiny_llama

pytestmark = pytest.mark.external
JOBS = Path(__file__).parents[2] / "jobs"
SMOL = "HuggingFaceTB/SmolLM2-135M"
TEXT = "The capital of France is Paris, and def add(a, b): return a + b"


def their_logits(name, tokens, kind="AutoModelForCausalLM"):
    import torch
    import transformers

    model, report = getattr(transformers, kind).from_pretrained(
        name, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    with torch.no_grad():
        return model(torch.tensor(tokens)).logits.numpy()


def their_tokens(name):
    import transformers

    return np.array([transformers.AutoTokenizer.from_pretrained(name)(TEXT).input_ids])


def smol_with(fill, **fields):
    fields = {"pretrained": SMOL, "scan_layers": True, **fields}
    graph, state = nnx.split(
        nnx.eval_shape(
            lambda: rt.build_model("causal-language-model", "llama", rngs=nnx.Rngs(0), **fields)
        )
    )
    return nnx.merge(graph, fill(nnx.to_pure_dict(state)))


def test_smollm2_has_the_same_logits():
    def read(shapes):
        arrays = paths.flatten(rt.hf_weights(SMOL)(shapes))
        return paths.nest({path: array[...] for path, array in arrays.items()})

    tokens = their_tokens(SMOL)
    error = abs(run(smol_with(read), tokens) - their_logits(SMOL, tokens)).max()
    print(f"Largest difference: {error:.2g}")
    assert error < 1e-3


@pytest.mark.parametrize(
    "fields",
    [
        {"attention_bias": True, "mlp_bias": True, "head_dim": 8, "tie_word_embeddings": True},
        {"rope_scaling": {"rope_type": "linear", "factor": 4}},
        {
            "head_dim": 16,
            "rope_theta": 100,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8,
                "original_max_position_embeddings": 32,
            },
        },
    ],
)
def test_variants_go_out_and_come_back(tmp_path, fields):
    import transformers

    model = tiny_llama(scan_layers=True, **fields)
    save_safetensors(model, tmp_path / "ours", file_bytes=8000)
    expected = their_logits(tmp_path / "ours", TOKENS)
    np.testing.assert_allclose(run(model, TOKENS), expected, atol=1e-4)

    theirs = str(tmp_path / "theirs")
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours").save_pretrained(theirs)
    again = tiny_llama(pretrained=theirs)
    load_hf_weights(again, theirs)
    np.testing.assert_allclose(run(again, TOKENS), expected, atol=1e-4)


def test_a_classifier_and_the_byte_tokenizer_load(tmp_path):
    model = tiny_llama("sequence-classification", num_labels=3, pad_token_id=0)
    save_safetensors(model, tmp_path)
    save_byte_tokenizer(tmp_path)
    padded = np.pad(TOKENS, ((0, 0), (0, 2)))
    expected = their_logits(tmp_path, padded, "AutoModelForSequenceClassification")
    np.testing.assert_allclose(run(model, padded), expected, atol=1e-4)
    assert their_tokens(tmp_path)[0].tolist() == list(TEXT.encode())


def test_a_two_host_fine_tune_learns_and_its_export_gives_the_same_logits(tmp_path):
    def raytrain(*arguments):
        command = [sys.executable, "-m", "raytrain", *map(str, arguments)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    text = tmp_path / "text.py"
    text.write_text(Path(json.decoder.__file__).read_text())
    raytrain(
        "launch",
        JOBS / "finetune.py",
        f"job.root={tmp_path}",
        f"dataloader_train.source.paths={text}",
        "dataloader_train.source.length=32",
        "dataloader_train.source.validation_fraction=0.1",
        "dataloader_train.batch_size=4",
        "model.lora_rank=4",
        "scheduler.learning_rate=2e-3",
        "scheduler.warmup_steps=1",
        "trainer.max_iter=5",
        "trainer.max_val_iter=2",
        "recovery.standbys=false",
    )
    run_dir = tmp_path / "examples" / "finetune" / "smollm2"
    records = map(json.loads, raytrain("metrics", run_dir).splitlines())
    before, after = (record["val/loss"] for record in records if "val/loss" in record)
    raytrain("export", run_dir, "-o", tmp_path / "tuned")
    tokens = their_tokens(tmp_path / "tuned")
    ours = run(smol_with(lambda _: rt.load_params(run_dir), lora_rank=4), tokens)
    error = abs(ours - their_logits(tmp_path / "tuned", tokens)).max()
    print(f"Held-out loss: {before:.3f} to {after:.3f}. Largest difference: {error:.2g}")
    assert after < before
    assert error < 1e-3
    np.testing.assert_array_equal(tokens, their_tokens(SMOL))
