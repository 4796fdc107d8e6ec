"""One real fine-tune of a sharded mixture of experts, whose pretrained model is then deleted."""

import json
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from typer.testing import CliRunner

import raytrain as rt
from raytrain import paths
from raytrain.cli.main import build_app
from raytrain.errors import StorageError
from raytrain.export.command import export_checkpoint
from raytrain.records.history import read_metrics
from raytrain.storage.location import Location
from tests.data.corpora import json_lines, write_tokenizer
from tests.export.test_serving import CHAT, END_OF_TURN
from tests.models.helpers import save_safetensors, tiny_llama

pytestmark = pytest.mark.slow
DOWN = "model.layers.1.block_sparse_moe.experts.2.w2.weight"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    base = write_tokenizer(folder / "base")
    save_safetensors(tiny_llama(type="mixtral", vocab_size=128, num_experts=4), base)
    (base / "generation_config.json").write_text('{"eos_token_id": [2, 11], "top_p": 0.9}')
    (folder / "chats.jsonl").write_bytes(json_lines([CHAT] * 8))
    source = rt.lazy(
        rt.RecordSource, paths=str(folder / "chats.jsonl"), length=32, tokenizer=str(base)
    )
    fields = {"pretrained": str(base), "scan_layers": True, "router_aux_loss_coef": 0.1}
    config = rt.Config(
        job=rt.JobConfig(project="p", group="g", name="n", root=str(folder)),
        model=rt.lazy(rt.build_model, task="causal-language-model", type="mixtral", **fields),
        dataloader_train=rt.DataConfig(source=source, batch_size=8),
        model_parallel=rt.ModelParallelConfig(fsdp=2, expert=2),
        cluster=rt.ClusterConfig(devices_per_host=4),
        trainer=rt.TrainerConfig(max_iter=3, grad_accum_iter=2, logging_iter=1),
        checkpoint=rt.CheckpointConfig(save_iter=1, keep_last=2),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYTRAIN_CACHE", str(folder / "cache"))
        run = Path(rt.launch(config, local=True).run_dir)
        again = config.override("job.name=again")
        rt.launch(again, local=True, resume=str(run / "checkpoints" / "2"))
        shutil.rmtree(base)
        yield run


def stored_down(step):
    return paths.flatten(rt.load_params(step))["model/layers/mlp/experts/down_proj/kernel"][1, 2].T


def test_the_balancing_loss_is_trained_and_the_load_logged(tuned):
    last = list(read_metrics(str(tuned)))[-1]
    assert last["loss"] == pytest.approx(last["cross_entropy"] + 0.1 * last["balancing_loss"])
    assert 0 <= last["expert_load_min"] < 1 < last["expert_load_max"] <= 2
    assert sorted(os.listdir(tuned / "checkpoints")) == ["2", "3"]


def test_a_resumed_mixture_reaches_the_same_bits(tuned):
    np.testing.assert_equal(rt.load_params(tuned.with_name("again")), rt.load_params(tuned))


def test_a_step_alone_gives_a_folder_that_can_be_served(tuned, tmp_path):
    step, out = shutil.copytree(tuned / "checkpoints" / "2", tmp_path / "2"), tmp_path / "out"
    before = os.umask(0o022)
    try:
        said = CliRunner().invoke(
            build_app(), ["export", str(step), "-o", str(out), "--dtype", "bfloat16"]
        )
    finally:
        os.umask(before)
    assert "It holds step 2." in said.output
    assert json.loads((out / "raytrain-export.json").read_text()) == {
        "run": "p/g/n",
        "step": 2,
        "ema": None,
    }
    assert {stat.S_IMODE(path.stat().st_mode) for path in (out, *out.iterdir())} == {0o755, 0o644}
    generation = json.loads((out / "generation_config.json").read_text())
    assert generation == {"eos_token_id": [2, 11, END_OF_TURN], "top_p": 0.9}
    config = json.loads((out / "config.json").read_text())
    assert (config["architectures"], config["dtype"]) == (["MixtralForCausalLM"], "bfloat16")
    assert "chat_template" in json.loads((out / "tokenizer_config.json").read_text())
    with safetensors.safe_open(out / "model.safetensors", "numpy") as file:
        assert file.metadata()["raytrain_step"] == "2"
        np.testing.assert_array_equal(file.get_tensor(DOWN), stored_down(step).astype("bfloat16"))


def test_shards_go_to_a_disk_or_a_bucket(tuned, root):
    out = Location(root) / "out"
    assert sorted(export_checkpoint(tuned, out.url, file_bytes=20_000).files) == out.list()
    homes = (out / "model.safetensors.index.json").read_json()["weight_map"]
    files = {
        name: safetensors.numpy.load((out / name).read_bytes()) for name in set(homes.values())
    }
    assert len(files) > 2 and homes == {tensor: name for name in files for tensor in files[name]}
    np.testing.assert_array_equal(files[homes[DOWN]][DOWN], stored_down(tuned))
    with pytest.raises(rt.ConfigError, match="already exists"):
        export_checkpoint(tuned, out.url)


def test_an_upload_that_fails_leaves_nothing(tuned, bucket, monkeypatch):
    def upload(self, local, real=Location.upload_file):
        if self.name == "config.json":
            raise StorageError("The bucket is full.")
        real(self, local)

    monkeypatch.setattr(Location, "upload_file", upload)
    with pytest.raises(StorageError, match="full"):
        export_checkpoint(tuned, f"{bucket}/out")
    assert not Location(bucket).files()


@pytest.mark.parametrize("damaged", ["model/ocdbt_data/*", "model-files.zip"])
def test_a_damaged_step_gives_way_to_the_one_before(tuned, tmp_path, damaged):
    steps = shutil.copytree(tuned / "checkpoints", tmp_path / "checkpoints")
    file = max((steps / "3").glob(damaged), key=os.path.getsize)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    assert export_checkpoint(steps, tmp_path / "out").step == 2
    exported = safetensors.numpy.load_file(tmp_path / "out" / "model.safetensors")
    np.testing.assert_array_equal(exported[DOWN], stored_down(steps / "2"))
