"""Checkpoints as users meet them: through whole launches."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest

import raytrain as rt
from raytrain.checkpoint.listing import list_checkpoints
from raytrain.errors import StorageError
from raytrain.records.history import read_metrics
from raytrain.run.checkpoints import Damaged, committed_steps
from raytrain.run.status import read_status
from raytrain.storage.location import Location
from tests import servers
from tests.checkpoint.helpers import assert_same, contents, flip_bit, values_file

pytestmark = pytest.mark.slow

JOB = Path(__file__).with_name("job.py")


def job(root, *overrides):
    return rt.load_config(JOB, [f"job.root={root}", *overrides])


def launch(root, *overrides, **options):
    return rt.launch(job(root, *overrides), local=True, **options)


def losses(run):
    return {row["step"]: row["loss"] for row in read_metrics(Location(run))}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("undisturbed"), "trainer.max_iter=8")


def test_a_damaged_step_is_trained_again_to_the_same_bits(undisturbed, tmp_path):
    run = Location(shutil.copytree(undisturbed.run_dir, tmp_path / "p/g/run"))
    flip_bit(Path(values_file(run / "checkpoints/8").url))
    result = launch(tmp_path, "trainer.max_iter=8")
    for ema in (False, True):
        assert_same(
            rt.load_params(result.checkpoint, ema), rt.load_params(undisturbed.run_dir, ema)
        )
    assert losses(run) == losses(undisturbed.run_dir)
    assert "checkpoint_damaged" in [warning["kind"] for warning in read_status(run)["warnings"]]
    rows = list_checkpoints(run, verify=True)
    assert [row["state"] for row in rows] == ["verified"] * 4 + ["set aside"]
    assert all("val/loss" in row["metrics"] for row in rows[:4])


@pytest.mark.parametrize("harm", [flip_bit, Path.unlink])
def test_with_every_step_damaged_nothing_is_trained(undisturbed, tmp_path, harm):
    run = Location(shutil.copytree(undisturbed.run_dir, tmp_path / "p/g/run"))
    for step in (2, 4, 6, 8):
        harm(Path(values_file(run / "checkpoints" / step).url))
    before = contents((run / "checkpoints").url)
    with pytest.raises(Damaged, match="No whole checkpoint"):
        launch(tmp_path, "trainer.max_iter=10")
    assert contents((run / "checkpoints").url) == before
    assert losses(run) == losses(undisturbed.run_dir)


def test_resume_from_elsewhere_and_then_with_another_optimizer(undisturbed, tmp_path):
    origin = f"{undisturbed.run_dir}/checkpoints/4"
    result = launch(tmp_path, "trainer.max_iter=8", "checkpoint.keep_last=1", resume=origin)
    assert_same(rt.load_params(result.run_dir), rt.load_params(undisturbed.run_dir))
    assert read_status(result.run_dir)["checkpoints"] == [8]

    changed = job(tmp_path, "trainer.max_iter=9").replace(optimizer=rt.RMSPropConfig())
    with pytest.raises(rt.ConfigError, match="--allow-changes"):
        rt.launch(changed, local=True, resume=origin)
    assert rt.launch(changed, local=True, resume=origin, allow_changes=True).step == 9


def test_an_optimizer_that_remembers_its_first_weights_gets_the_loaded_ones(undisturbed, tmp_path):
    config = job(
        tmp_path,
        f"checkpoint.load_path={undisturbed.run_dir}",
        "scheduler.learning_rate=1e-6",
        "trainer.max_iter=2",
    ).replace(optimizer=rt.lazy("optax.contrib.schedule_free_sgd"))
    result = rt.launch(config, local=True)
    tuned, base = (rt.load_params(run.run_dir)["body"]["kernel"] for run in (result, undisturbed))
    np.testing.assert_allclose(tuned, base, atol=1e-4)
    assert list(losses(result.run_dir)) == [1, 2]


def test_a_bucket_that_rejects_saves_ends_the_run(proxy, bucket, tmp_path):
    store = "checkpoint.save_to_object_store"
    overrides = (f"{store}.enabled=true", f"{store}.bucket={bucket}", "trainer.max_iter=1000")
    proxy.inject(403, "PUT")
    with pytest.raises(rt.ConfigError, match="access was denied"):
        launch(tmp_path, *overrides)
    assert not list(tmp_path.iterdir())

    proxy.heal()
    proxy.inject(403, "PUT", r"/checkpoints/(?!2/)\d+/")
    with pytest.raises(StorageError, match="3 failed save"):
        launch(tmp_path, *overrides)
    status = read_status(str(tmp_path / "p/g/run"))
    assert (status["state"], status["checkpoints"]) == ("failed", [2]) and status["step"] <= 10
    assert "save_failed" in [warning["kind"] for warning in status["warnings"]]


def test_a_whole_run_in_google_storage(gcs, undisturbed):
    with gcs.environment():
        result = launch(gcs.bucket(), "checkpoint.save_iter=none")
        assert read_status(result.run_dir)["checkpoints"] == [4]
        assert_same(
            rt.load_params(result.run_dir), rt.load_params(f"{undisturbed.run_dir}/checkpoints/4")
        )


@pytest.mark.long
def test_two_hosts_in_s3_are_killed_in_a_save_and_resume(proxy, bucket, undisturbed):
    run = Location(bucket) / "p/g/run"
    command = [sys.executable, "-m", "raytrain", "launch", JOB, f"job.root={bucket}"]
    command += ["cluster.hosts=2", "trainer.max_iter=6", "checkpoint.keep_last=1"]
    stall = proxy.inject("stall", "PUT", "/checkpoints/4/model/ocdbt.process_1/")
    with subprocess.Popen(command) as first:
        try:
            while not stall.hit.wait(0.1):
                assert first.poll() is None
            with pytest.raises(rt.ConfigError, match=f"being written by process {first.pid} "):
                launch(bucket)
        finally:
            driver = psutil.Process(first.pid)
            for process in [driver, *driver.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
    proxy.heal()
    assert committed_steps(run / "checkpoints") == [2]

    subprocess.run(command, check=True)
    assert (run / "checkpoints").list() == ["6"]
    assert losses(run) == pytest.approx(
        {step: loss for step, loss in losses(undisturbed.run_dir).items() if step <= 6}, rel=1e-3
    )
    shapes = jax.tree.map(np.shape, [rt.load_params(run), rt.load_params(undisturbed.run_dir)])
    assert shapes[0] == shapes[1]
    assert not any(servers.SECRET.encode() in (run / name).read_bytes() for name in run.files())
