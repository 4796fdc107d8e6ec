"""What becomes of a LoRA run's adapters: exported alone, merged into a new run, or refused."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import raytrain as rt
from raytrain import paths
from raytrain.export.command import export_checkpoint
from raytrain.run import checkpoints
from raytrain.storage.location import Location
from tests.models.helpers import TOKENS, assert_close, run, save_safetensors, tiny_llama

pytestmark = pytest.mark.slow
LORA = ["model.lora_rank=2", "model.lora_alpha=6", "model.lora_targets=q_proj,v_proj"]
NF4 = [*LORA, "model.quantization=nf4"]
LONGER = "model.rope_theta=5e5"
QUERY = "model/layers/self_attn/q_proj"


def job(folder, name, *overrides, task="causal-language-model"):
    fields = {"pretrained": str(folder / "base"), "scan_layers": True}
    source = rt.lazy(rt.ArraySource, tokens=TOKENS, label=np.arange(4) % 2)
    config = rt.Config(
        job=rt.JobConfig(project="p", group="g", name=name, root=str(folder)),
        model=rt.lazy(rt.build_model, task=task, type="llama", **fields),
        scheduler=rt.SchedulerConfig(learning_rate=0.1),
        dataloader_train=rt.DataConfig(source=source, batch_size=4),
        trainer=rt.TrainerConfig(max_iter=2),
    )
    return config.override(*overrides)


def holding(weights, model):
    flat = paths.flatten(weights)
    for path, variable in nnx.to_flat_state(nnx.state(model)):
        variable.set_raw_value(flat["/".join(map(str, path))])
    return model


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    """The folder, and the run of adapters over four-bit weights."""
    folder = tmp_path_factory.mktemp("adapters")
    save_safetensors(tiny_llama(), folder / "base")
    return folder, rt.launch(job(folder, "lora", *NF4, LONGER), local=True).run_dir


def test_adapters_are_exported_alone(adapted, tmp_path, warnings):
    export_checkpoint(adapted[1], tmp_path, format="peft")
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (2, 6)
    assert config["target_modules"] == ["q_proj", "v_proj"]
    assert config["base_model_name_or_path"] == str(adapted[0] / "base")
    tensors = safetensors.numpy.load_file(tmp_path / "adapter_model.safetensors")
    up = paths.flatten(rt.load_params(adapted[1]))[f"{QUERY}/lora_b"]
    name = "base_model.model.model.layers.1.self_attn.q_proj.lora_B.weight"
    assert len(tensors) == 8 and up.any() and (tensors[name] == up[1].T).all()
    assert "over quantised" in "".join(warnings) and '{"rope_theta": 500000.0}' in "".join(warnings)


@pytest.mark.parametrize(
    "way",
    [
        "checkpoint.load_path={}",
        pytest.param("checkpoint.init={{'': {}}}", marks=pytest.mark.external),
    ],
)
def test_a_full_fine_tune_starts_with_the_adapters_merged(adapted, way):
    folder, source = adapted
    still = ["scheduler.learning_rate=0", "trainer.max_iter=1"]
    mesh = ["cluster.devices_per_host=4", "model_parallel.fsdp=2", "model_parallel.tensor=2"]
    start = way.format(source), *mesh * ("load_path" in way)
    result = rt.launch(
        job(folder, "init" if "init" in way else "loaded", *start, *still), local=True
    )
    fields = {
        "lora_rank": 2,
        "lora_alpha": 6,
        "lora_targets": "q_proj,v_proj",
        "quantization": "nf4",
    }
    before = holding(rt.load_params(source), tiny_llama(scan_layers=True, **fields))
    after = holding(rt.load_params(result.run_dir), tiny_llama(scan_layers=True))
    assert_close(run(after, TOKENS), run(before, TOKENS))
    with pytest.raises(rt.ConfigError, match="this run has none"):
        export_checkpoint(result.run_dir, folder / "none", format="peft")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["model.lora_alpha=2"], r"lora_rank=2 and lora_alpha=6, but .* and lora_alpha=2"),
        (["model.lora_alpha=2", "checkpoint.strict_resume=false"], "lora_alpha=6"),
        (["model.scan_layers=false"], r"are stacked .* Set model\.scan_layers=true"),
        (["model.lora_rank=4"], "has lora_rank=4"),
        (["model.lora_targets=q_proj"], "has an adapter on 'model/layers/self_attn/v_proj'"),
    ],
)
def test_adapters_are_never_rescaled_or_dropped_in_silence(adapted, change, message):
    config = job(adapted[0], "other", *NF4, f"checkpoint.load_path={adapted[1]}").override(*change)
    with pytest.raises(rt.ConfigError, match=message):
        rt.launch(config, local=True)


def test_the_first_releases_alpha_is_read_from_its_config(adapted, tmp_path):
    step = Location(shutil.copytree(f"{adapted[1]}/checkpoints/2", tmp_path / "2"))
    manifest = checkpoints.read_manifest(step)
    del manifest["meta"]["adapter_scalings"]
    checkpoints.write_manifest(step, manifest)
    config = job(adapted[0], "old", *NF4, f"checkpoint.load_path={step}")
    with pytest.raises(rt.ConfigError, match="lora_rank=2 and lora_alpha=6"):
        rt.launch(config.override("model.lora_alpha=1"), local=True)
