"""`raytrain data`, and the check of a pretrained model's tokenizer."""

import json
from pathlib import Path

import grain
import numpy as np
import pytest
from typer.testing import CliRunner

import raytrain as rt
from raytrain.cli.main import build_app
from raytrain.data.loader import TrainLoader, open_source
from raytrain.export.command import export_checkpoint
from raytrain.models.tokenizer_check import find_mismatch
from raytrain.plan.data_preview import preview
from raytrain.plan.data_text import describe_preview
from tests.data.corpora import json_lines, tokenize, write_tokenizer
from tests.models.helpers import save_byte_tokenizer, save_safetensors, tiny_llama

JOB = Path(__file__).parents[2] / "jobs/chat.py"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Has a pretrained model `base` with its tokenizer, and twenty conversations."""
    monkeypatch.setenv("RAYTRAIN_CACHE", str(tmp_path / "cache"))
    save_safetensors(tiny_llama(vocab_size=256), write_tokenizer(tmp_path / "base"))
    turns = [[("user", f"Q{n:02}"), ("assistant", "A\x1b")] for n in range(20)]
    records = [{"messages": [{"role": r, "content": c} for r, c in each]} for each in turns]
    (tmp_path / "chats.jsonl").write_bytes(json_lines(records))
    return tmp_path


def overrides(folder):
    source = {"paths": folder / "chats.jsonl", "tokenizer": folder / "base", "length": 64}
    return [
        *(f"dataloader_train.source.{name}={value}" for name, value in source.items()),
        *(f"job.root={folder}", f"model.pretrained={folder / 'base'}", "trainer.max_iter=9"),
        *("model_parallel.fsdp=1", "model_parallel.tensor=2", "cluster.devices_per_host=4"),
    ]


def run_data(*arguments):
    return CliRunner().invoke(build_app(), ["data", str(JOB), *arguments], catch_exceptions=False)


def test_the_first_examples_are_shown_as_the_loss_sees_them_with_the_counts(folder):
    config = rt.load_config(JOB, overrides(folder))
    source = open_source(config.dataloader_train, "dataloader_train")
    loader = TrainLoader(source, batch_size=2, rows=range(2), seed=0, prefetch=0)
    first = source.tokenizer.decode(next(loader)[0]["tokens"][0])[5:8]
    loader.close()
    shown = run_data(*overrides(folder), "--examples", "1").stdout
    assert (
        f"example 1\n  <|im_start|>user\n  {first}<|im_end|>\n  <|im_start|>assistant\n"
        "  ⟦A<unk><|im_end|>⟧\n\n  ── segment 2\n"
    ) in shown
    assert "── 12 tokens of padding" in shown and "example 2" not in shown
    train, validation = json.loads(run_data(*overrides(folder), "--json").stdout)["sources"]
    assert (train["examples"], train["tokens"], train["epochs"]) == (9, 468, 2)
    assert (train["padding_share"], train["predicted_share"]) == (12 / 64, 6 / 64)
    assert (validation["name"], validation["examples"]) == ("dataloader_val.source", 1)


def test_any_source_can_be_shown(folder):
    (folder / "a.txt").write_text("ab\x1b[2J" * 9)

    def ids(shard, shards):
        return ({"tokens": np.array([n, 7, 0]), "loss_mask": np.array([1, 1, 0])} for n in range(5))

    def report(source):
        data = rt.DataConfig(source=rt.lazy(lambda: source), batch_size=4, shuffle=False)
        return describe_preview(preview(rt.Config(loop=print, dataloader_train=data), 1))

    text = rt.TextSource(folder / "a.txt", 3)
    mixed = report(rt.Mixture({"a": text, "b": rt.Stream(ids, 1)}, {"a": 3, "b": 1}))
    assert "a⟦b\\x1b⟧" in mixed and "0⟦ 7⟧\n  ── 1 token of padding" in mixed
    assert "share      75.0%" in mixed and "an epoch   6.0 steps of 4 examples" in mixed
    np.arange(600, 664, dtype=np.uint16).tofile(folder / "a.bin")
    assert "Check dtype" in report(rt.TokenSource(folder / "a.bin", 4, dtype="uint32"))
    assert "x: [0 1]" in report(rt.ArraySource(x=np.arange(6).reshape(3, 2)))


def test_only_a_tokenizer_whose_ids_mean_something_else_is_a_mismatch(folder):
    (text := folder / "a.txt").write_text("some text")
    other = write_tokenizer(folder / "other", reverse=True)
    save_safetensors(tiny_llama(vocab_size=256), folder / "of bytes")
    save_safetensors(tiny_llama(vocab_size=2000), folder / "bare")

    def problem(model, tokenizer, wrap=lambda source: source):
        return find_mismatch(
            [str(folder / model)], {"data": wrap(rt.TextSource(text, 2, tokenizer))}
        )

    assert not problem("base", write_tokenizer(folder / "chat", more=["<tool>"]))
    assert "tokenized with bytes" in problem("base", None) and problem("bare", None)
    assert str(other) in problem("base", other, grain.MapDataset.source)
    assert not problem("of bytes", None) and not problem("bare", other)
    save_byte_tokenizer(folder / "of bytes")
    assert not problem("of bytes", None) and problem("of bytes", other)
    wrong = run_data(*overrides(folder), f"dataloader_train.source.tokenizer={other}")
    assert wrong.exit_code == 1 and "Problem: dataloader_train.source is tokenized" in wrong.stdout


@pytest.mark.slow
def test_a_launch_refuses_the_wrong_tokenizer_unless_told_and_exports_the_one_it_used(
    folder, warnings
):
    other = write_tokenizer(folder / "other", reverse=True)
    tokenize(folder / "chats.jsonl", folder / "tokens", other)
    source = rt.lazy(rt.TokenSource, paths=str(folder / "tokens"), length=16, segments=True)
    config = rt.load_config(JOB, [*overrides(folder), "trainer.max_val_iter=1"])
    data = rt.DataConfig(source=source, batch_size=2)
    config = config.replace(dataloader_train=data, dataloader_val={"sources": data})
    with pytest.raises(rt.ConfigError, match=r"set dataloader_train\.check_tokenizer=false"):
        rt.launch(config, local=True)
    unchecked = config.override("dataloader_train.check_tokenizer=false")
    with pytest.raises(rt.ConfigError, match=r"set dataloader_val\.sources\.check_tokenizer"):
        rt.launch(unchecked, local=True)
    rt.launch(unchecked.override("dataloader_val.sources.check_tokenizer=false"), local=True)
    result = rt.launch(config.override("trainer.max_iter=10"), local=True)
    assert result.step == 10 and any("another tokenizer" in warning for warning in warnings)
    export_checkpoint(result.run_dir, folder / "out")
    assert (folder / "out/tokenizer.json").read_bytes() == (other / "tokenizer.json").read_bytes()
