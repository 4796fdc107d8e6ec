"""`rt.evaluate` and `rt.load_model`."""

import shutil
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import raytrain as rt
from raytrain.checkpoint.reader import StepReader
from tests.checkpoint.helpers import contents, flip_bit
from tests.trainer.support import Noisy, history, job, numbers, squared

pytestmark = pytest.mark.slow

JOBS = Path(__file__).parents[2] / "jobs"


def counted(model, batch, key, step):
    noise = jax.random.uniform(key) + step
    return squared(model, batch), {"large": rt.Sum((batch[:, 0] > 4).sum()), "noise": noise}


class Judge(rt.Callback):
    """Changes what is validated, logs a score of its own, and writes a file."""

    shift = 0

    def state_dict(self):
        return {"shift": self.shift}

    def on_train_start(self, ctx):
        self.shift = 1

    def on_validation_step_start(self, ctx):
        ctx.batch = ctx.batch + self.shift

    def on_validation_end(self, ctx):
        ctx.log({"val/plain": ctx.model()(jnp.ones((1, 2))).sum()})
        (ctx.storage / "sample.txt").write_bytes(str(ctx.step).encode())


def validated(run, step):
    return {name: value for name, value in history(run)[step].items() if name.startswith("val/")}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    config = job(
        tmp_path_factory.mktemp("scored"),
        model=rt.lazy(Noisy),
        loss=counted,
        optimizer=rt.AdamWConfig(),
        ema={name: rt.EMAConfig(enabled=True, beta=b) for name, b in (("a", 0.9), ("b", 0.0))},
        dataloader_val=rt.DataConfig(source=rt.lazy(numbers, size=10), batch_size=4),
        checkpoint=rt.CheckpointConfig(save_iter=2),
        trainer={
            "max_iter": 4,
            "validation_iter": 2,
            "grad_accum_iter": 2,
            "callbacks": {"judge": rt.lazy(Judge)},
        },
    )
    config = config.override("dataloader_train.shuffle=false")
    rt.launch(config, local=True)
    return config


def test_a_sum_is_added_over_micro_batches_and_validation_batches(config):
    logged = history(config.job.run_dir)
    assert [logged[step]["large"] for step in (1, 2, 3)] == [0, 3, 4]
    assert logged[4]["val/large"] == 6


def test_it_repeats_the_logged_figures_and_reads_only_the_weights(config, monkeypatch):
    read, items = StepReader.read, set()

    def noting(reader, requests):
        items.update(request.item for request in requests)
        read(reader, requests)

    monkeypatch.setattr(StepReader, "read", noting)
    before = contents(Path(config.job.root))
    without_data = config.override("dataloader_train.source.size=-1")
    scores = rt.evaluate(without_data, f"{config.job.run_dir}/checkpoints/2", local=True)
    assert scores == validated(config.job.run_dir, 2) and "val/plain" in scores
    assert items == {"model", "ema"} and contents(Path(config.job.root)) == before


def test_any_mesh_and_any_of_the_weights(config):
    sharded = config.override("cluster.devices_per_host=2", "model_parallel.fsdp=2")
    logged = validated(config.job.run_dir, 4)
    assert rt.evaluate(sharded, local=True) == pytest.approx(logged, rel=1e-5)
    plain = rt.evaluate(config, ema=False, local=True)
    assert plain == pytest.approx(rt.evaluate(config, ema="b", local=True), rel=1e-5)
    assert plain["val/loss"] != pytest.approx(logged["val/loss"], rel=1e-3)


def test_the_loaded_model_is_the_one_that_callbacks_saw(config):
    model, x = rt.load_model(config), jnp.ones((1, 2))
    assert type(model) is Noisy and np.abs(model.norm.mean[...]).min() > 0
    assert model(x).sum() == pytest.approx(validated(config.job.run_dir, 4)["val/plain"])
    averaged = rt.load_model(config, config.job.run_dir, ema=True).head.kernel[...]
    assert np.array_equal(averaged, rt.load_params(config.job.run_dir, ema="a")["head"]["kernel"])


def test_what_does_not_fit_is_refused_whatever_the_job_allows_at_a_launch(config, warnings):
    other = job(checkpoint=rt.CheckpointConfig(strict_resume=False))
    with pytest.raises(rt.ConfigError, match=r"Nothing in .* matches"):
        rt.load_model(other, config.job.run_dir)
    with pytest.raises(rt.ConfigError, match="has no checkpoint"):
        rt.load_model(other)
    with pytest.raises(rt.ConfigError, match="no dataloader_val"):
        rt.evaluate(other, config.job.run_dir)
    with pytest.raises(rt.ConfigError, match="no EMA named 'c'"):
        rt.load_model(config, ema="c")
    rt.load_model(config.replace(loss=squared))
    assert len(warnings) == 1 and "loss: " in warnings[0]


@pytest.mark.parametrize("fate", ["damaged", "replaced"])
def test_a_step_that_goes_away_gives_way_to_another(config, tmp_path, monkeypatch, warnings, fate):
    steps = shutil.copytree(f"{config.job.run_dir}/checkpoints", tmp_path / "steps")
    if fate == "damaged":
        flip_bit(steps / "4/model/_METADATA")
    else:  # As a live run does: it commits a newer step, and deletes the one that is being read.
        (steps / "4").rename(tmp_path / "4")
        read = StepReader.read

        def late(reader, requests):
            if (tmp_path / "4").exists():
                (tmp_path / "4").rename(steps / "4")
                shutil.rmtree(steps / "2")
            read(reader, requests)

        monkeypatch.setattr(StepReader, "read", late)
    found = rt.load_model(config, steps).head.kernel[...]
    expected = rt.load_params(f"{config.job.run_dir}/checkpoints/{2 if fate == 'damaged' else 4}")
    assert np.array_equal(found, expected["head"]["kernel"])
    assert len(warnings) == (fate == "damaged")


def network(key):
    return eqx.nn.Sequential([eqx.nn.Linear(2, 2, key=key), eqx.nn.Dropout(0.5)])


def through(model, batch, key):
    return jax.vmap(lambda x: model(x, key=key))(batch / 8).var()


def test_an_equinox_model_under_a_schedule_free_optimizer(tmp_path):
    config = job(
        tmp_path,
        model=rt.lazy(network),
        loss=through,
        optimizer=rt.lazy(optax.contrib.schedule_free_sgd),
        dataloader_val=rt.DataConfig(source=rt.lazy(numbers, size=4), batch_size=4),
    )
    logged = rt.launch(config, local=True).metrics["val/loss"]
    assert rt.evaluate(config, local=True) == {"val/loss": pytest.approx(logged, rel=1e-6)}
    model = rt.load_model(config)
    assert type(model) is eqx.nn.Sequential and model.layers[1].inference
    assert through(model, np.stack(numbers(4)), None) == pytest.approx(logged, rel=1e-5)


def test_an_example_with_adapters_is_scored_on_all_of_other_files(tmp_path):
    (tmp_path / "train.txt").write_text("a few words to train on. " * 400)
    (tmp_path / "other.txt").write_text("x" * 64 * 5)
    small = ["model.num_hidden_layers=1", "model.hidden_size=16", "+model.lora_rank=2"]
    small += [
        f"job.root={tmp_path}",
        "cluster.hosts=1",
        "trainer.max_iter=2",
        "scheduler.warmup_steps=0",
    ]
    small += [f"dataloader_train.source.paths={tmp_path}/train.txt", "~trainer.callbacks.sample"]
    config = rt.load_config(JOBS / "gpt.py", small)
    rt.launch(config, local=True)
    other = config.override(f"dataloader_val.source.paths={tmp_path}/other.txt")
    scores = rt.evaluate(other, local=True)
    model = rt.load_model(config)
    loss, metrics = rt.causal_lm_loss(model, {"tokens": jnp.full((5, 64), ord("x"))})
    assert scores["val/weight"] == metrics["weight"] and scores["val/loss"] == pytest.approx(loss)
    assert len(rt.generate(model, b"a few", 3)) == 3
    assert any(np.any(x) for path, x in jax.tree.leaves_with_path(model) if "lora_b" in str(path))
