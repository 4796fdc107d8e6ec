"""The checks that run on a host, here in this process."""

import threading
from pathlib import Path

import jax
import numpy as np
import pytest

import raytrain as rt
from raytrain.config.root import data_sections
from raytrain.doctor import host_checks
from raytrain.errors import ConfigError
from raytrain.plan.estimate import make_plan
from tests.clusters import eventually

JOBS = Path(__file__).parents[2] / "jobs"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.setattr(host_checks, "_samples", [])
    return lambda config: monkeypatch.setitem(host_checks._job, "config", config)


def test_held_out_data_is_checked_unless_there_is_no_validation():
    config = rt.load_config(JOBS / "gpt.py")
    assert list(data_sections(config)) == ["dataloader_train", "dataloader_val"]
    without = config.override("trainer.run_validation=false")
    assert list(data_sections(without)) == ["dataloader_train"]


def test_token_ids_beyond_the_vocabulary_are_found(load, tmp_path):
    np.save(tmp_path / "shard.npy", np.arange(256))
    config = rt.load_config(JOBS / "gpt.py", ["model.num_hidden_layers=1"])
    source = rt.lazy(rt.TokenSource, paths=str(tmp_path), length=8)
    load(
        config.replace(
            model=rt.lazy(config.model.target, **{**config.model.kwargs, "vocab_size": 100}),
            dataloader_train=config.dataloader_train.replace(source=source),
            dataloader_val={},
        )
    )
    host_checks.data("dataloader_train")
    with pytest.raises(ConfigError, match="vocab_size"):
        host_checks.state_size(1)


def test_a_batch_that_does_not_suit_the_model_is_found(load):
    config = rt.load_config(Path(__file__).with_name("job.py"))
    source = rt.lazy(rt.ArraySource, words=np.zeros((40, 8), np.int32))
    load(config.replace(dataloader_train=config.dataloader_train.replace(source=source)))
    with pytest.raises(KeyError, match="tokens"):
        host_checks.state_size(1)


def test_a_step_that_asks_for_the_real_devices_is_no_problem_on_them(load):
    def loss(model, batch):
        return model(batch["tokens"]).mean() / len(jax.devices("gpu"))

    config = rt.load_config(Path(__file__).with_name("job.py"))
    source = rt.lazy(rt.ArraySource, tokens=np.zeros((40, 8), np.int32))
    data = config.dataloader_train.replace(source=source)
    load(config := config.replace(dataloader_train=data, loss=loss))
    assert host_checks.state_size(1, "gpu") == make_plan(config)["checkpoint_bytes"]
    with pytest.raises(RuntimeError, match="backend"):
        host_checks.state_size(1, "cpu")


def test_a_hung_check_is_found_among_the_threads(load):
    release = threading.Event()

    def slow_source():
        release.wait()
        return rt.ArraySource(x=np.zeros(1))

    config = rt.load_config(Path(__file__).with_name("job.py"))
    data = config.dataloader_train.replace(source=rt.lazy(slow_source))
    load(config.replace(dataloader_train=data))
    check = threading.Thread(target=host_checks.data, args=["dataloader_train"])
    check.start()
    try:
        eventually(lambda: "in slow_source" in host_checks.stack_of(host_checks.__name__, "data"))
        assert host_checks.stack_of(host_checks.__name__, "storage") == ""
    finally:
        release.set()
        check.join()
