"""One real run of a LoRA fine-tune, in this process, and all that can be made from it."""

import collections
import json
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import raytrain as rt
from raytrain import paths
from raytrain.config import registrations
from raytrain.errors import ConfigError
from raytrain.export.command import export_checkpoint
from raytrain.jobfile.bundle import CodeBundle, dump_config
from raytrain.models import registry
from raytrain.models.hf_import import load_hf_weights
from raytrain.plan.estimate import make_plan
from tests.models.helpers import TOKENS, assert_close, run, save_safetensors, tiny_llama

pytestmark = pytest.mark.slow
JOBS = Path(__file__).parents[2] / "jobs"
seen = {}


class Witness(rt.Callback):
    def on_train_end(self, ctx):
        seen["bytes"] = collections.Counter()
        for shard in (shard for leaf in ctx.engine.state for shard in leaf.addressable_shards):
            seen["bytes"][shard.device] += shard.data.nbytes
        seen["logits"] = run(ctx.model(ema=True), TOKENS)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    save_safetensors(tiny_llama(vocab_size=256), folder / "base")
    (folder / "text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 20)
    config = rt.load_config(
        JOBS / "finetune.py",
        [
            f"job.root={folder}",
            f"model.pretrained={folder / 'base'}",
            "model.lora_rank=2",
            "model.quantization=8bit",
            f"dataloader_train.source.paths={folder / 'text.txt'}",
            "dataloader_train.source.tokenizer=none",
            "dataloader_train.source.length=8",
            "trainer.run_validation=false",
            "trainer.max_iter=4",
            f"+trainer.callbacks.witness._target_={__name__}.Witness",
            "scheduler.learning_rate=0.1",
            "model_parallel.tensor=2",
            "cluster.hosts=1",
            "cluster.devices_per_host=4",
            "ema.enabled=true",
            "ema.beta=0.5",
            "checkpoint.save_iter=2",
            "checkpoint.keep_last=1",
            "checkpoint.jit={enabled: true, input_shape: [4, 8], dtype: int32}",
        ],
    )
    return folder, config, Path(rt.launch(config, local=True).run_dir)


def test_a_run_starts_from_the_pretrained_weights_and_trains_only_the_adapters(trained):
    folder, _, run_dir = trained
    base = safetensors.numpy.load_file(folder / "base" / "model.safetensors")
    weights = paths.flatten(rt.load_params(run_dir))
    np.testing.assert_array_equal(weights["lm_head/kernel"].T, base["lm_head.weight"])
    up = "model/layers/mlp/up_proj"
    decoded = weights[f"{up}/int8_codes"] * weights[f"{up}/int8_scales"]
    assert_close(decoded[1].T, base["model.layers.1.mlp.up_proj.weight"], 0.01)
    assert weights[f"{up}/lora_b"].any()


def test_the_plans_state_figures_are_those_of_the_run(trained):
    plan = make_plan(trained[1])
    exact = [n for name, n in plan["bytes_per_device"].items() if name not in plan["estimates"]]
    assert list(seen["bytes"].values()) == [sum(exact)] * 4


def test_an_export_has_the_average_with_its_adapters_merged(trained, tmp_path):
    export_checkpoint(trained[2], tmp_path, ema=True)
    model = tiny_llama(vocab_size=256, scan_layers=True)
    load_hf_weights(model, str(tmp_path))
    assert_close(run(model, TOKENS), seen["logits"])
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == [
        "LlamaForCausalLM"
    ]
    assert (tmp_path / "tokenizer.json").exists()


def test_saves_write_a_jax_function_that_is_kept_as_long_as_its_checkpoint(trained):
    (file,) = (trained[2] / "exports").iterdir()
    assert file.name == "4.jaxexport"
    assert_close(jax.export.deserialize(bytearray(file.read_bytes())).call(TOKENS), seen["logits"])


def test_an_exported_function_takes_any_batch_size(trained, tmp_path):
    export_checkpoint(trained[2], tmp_path, ema=True, format="jax", input_shape="batch,8")
    function = jax.export.deserialize(bytearray((tmp_path / "model.jaxexport").read_bytes()))
    assert_close(function.call(TOKENS[:3]), seen["logits"][:3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "onnx"}, "Choose from: jax, peft, safetensors"),
        ({"format": "jax"}, "needs --input-shape"),
        ({"format": "jax", "input_shape": "1,8", "input_dtype": "float32"}, "int32 for tokens"),
        ({"ema": "slow"}, "slow"),
    ],
)
def test_a_refused_export_leaves_nothing(trained, tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        export_checkpoint(trained[2], tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_an_export_overwrites_nothing(trained):
    with pytest.raises(ConfigError, match="already exists"):
        export_checkpoint(trained[2], trained[0] / "base")


OWN_JOB = """
import dataclasses
import numpy as np
from flax import nnx
import raytrain as rt

@dataclasses.dataclass
class Sizes:
    classes: int

@rt.register_module("image-classification", Sizes, "own")
class Own(nnx.Linear):
    def __init__(self, config, *, rngs):
        super().__init__(3, config.classes, rngs=rngs)

def dropped(classes, *, rngs):
    return nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), Own(Sizes(classes), rngs=rngs))

def make_config():
    data = rt.lazy(rt.ArraySource, image=np.ones((4, 3), "f4"), label=np.zeros(4, "i4"))
    return rt.Config(
        job=rt.JobConfig(project="p", group="g", name="n"),
        model=rt.lazy(dropped, classes=2),
        loss=lambda model, batch: model(batch["image"]).mean(),
        dataloader_train=rt.DataConfig(source=data, batch_size=4),
        trainer=rt.TrainerConfig(max_iter=1),
    )
"""


@pytest.fixture
def own_job(tmp_path, monkeypatch):
    registry.registered_modules()
    monkeypatch.setattr(registrations, "modules", dict(registrations.modules))
    (tmp_path / "own_job.py").write_text(OWN_JOB)
    return tmp_path / "own_job.py"


def test_a_model_from_a_job_file_is_exported_with_the_runs_overrides(own_job, tmp_path):
    config = rt.load_config(own_job, [f"job.root={tmp_path}", "model.classes=5"])
    run_dir = rt.launch(config, local=True).run_dir
    export_checkpoint(run_dir, tmp_path / "plain")
    weights = safetensors.numpy.load_file(tmp_path / "plain" / "model.safetensors")
    options = {"format": "jax", "input_shape": "1,3"}
    with pytest.raises(ConfigError, match="--job"):
        export_checkpoint(run_dir, tmp_path / "jax", **options)
    export_checkpoint(run_dir, tmp_path / "jax", job=str(own_job), **options)
    data = bytearray((tmp_path / "jax" / "model.jaxexport").read_bytes())
    output = jax.export.deserialize(data).call(np.ones((1, 3), "f4"))
    assert_close(output[0], weights["layers.1.kernel"].sum(0) + weights["layers.1.bias"])


def test_yaml_and_workers_find_a_model_that_the_user_registered(own_job, tmp_path):
    (tmp_path / "job.yaml").write_text(
        "job: {project: p, group: g, name: n}\n"
        "model: {task: image-classification, type: 'own_job:own', classes: 2}\n"
        "dataloader_train: {batch_size: 1, source: {_target_: builtins.list}}\n"
    )
    config = rt.load_config(tmp_path / "job.yaml")
    assert nnx.eval_shape(lambda: config.model.build(rngs=nnx.Rngs(0))).out_features == 2
    worker = (
        "import pickle, sys; bundle, config = pickle.load(sys.stdin.buffer); bundle.install();"
        "pickle.loads(config); import raytrain as rt;"
        "rt.get_module_registration('image-classification', 'own')"
    )
    sent = pickle.dumps((CodeBundle.collect(config), dump_config(config)))
    subprocess.run([sys.executable, "-c", worker], input=sent, check=True)
