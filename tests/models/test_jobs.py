from pathlib import Path

import pytest
from typer.testing import CliRunner

import raytrain as rt
from raytrain.cli.main import build_app
from raytrain.errors import ConfigError

JOBS = Path(__file__).parents[2] / "jobs"


@pytest.mark.parametrize(
    "job", ["gpt.py", "finetune.py", "chat.py", "llama_8b.py", "mixtral_8x7b.py", "tiny_llama.yaml"]
)
def test_one_override_moves_training_and_validation_to_the_users_files(job):
    config = rt.load_config(JOBS / job, ["dataloader_train.source.paths=my books/*.txt"])
    train, validation = config.dataloader_train.source, config.validation_sets["val"].source
    assert train.paths == validation.paths == "my books/*.txt"
    assert (train.split, validation.split) == ("train", "validation")


def test_validating_on_the_training_data_is_refused():
    with pytest.raises(ConfigError, match="split must be 'train'"):
        _ = rt.load_config(JOBS / "gpt.py", ["~dataloader_train.source.split"]).validation_sets


def test_the_models_command_lists_the_built_in_ones():
    output = CliRunner().invoke(build_app(), ["models"], catch_exceptions=False).output
    rows = [line.split()[:2] for line in output.splitlines()]
    assert ["causal-language-model", "llama"] in rows
    assert ["image-classification", "vit"] in rows


@pytest.mark.slow
def test_gpt_learns_the_users_text_and_prints_a_sample(tmp_path, capfd):
    (tmp_path / "song.txt").write_text("la di da\n" * 400)
    overrides = [
        f"job.root={tmp_path}",
        f"dataloader_train.source.paths={tmp_path / 'song.txt'}",
        "dataloader_train.source.length=16",
        "cluster.hosts=1",
        "model.hidden_size=32",
        "model.num_hidden_layers=1",
        "scheduler.learning_rate=0.02",
        "trainer.max_iter=80",
        "trainer.callbacks.sample.length=40",
    ]
    result = rt.launch(rt.load_config(JOBS / "gpt.py", overrides), local=True)
    assert result.metrics["val/loss"] < 0.5
    assert "la di da" in capfd.readouterr().out.partition("Sample:")[2]


@pytest.mark.slow
@pytest.mark.endurance
def test_vision_passes_85_percent_on_fashion_mnist(tmp_path):
    config = rt.load_config(JOBS / "vision.py", [f"job.root={tmp_path}"])
    assert rt.launch(config, local=True).metrics["val/accuracy"] > 0.85
