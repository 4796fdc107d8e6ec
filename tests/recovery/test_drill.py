import json
import shutil
from pathlib import Path

import jax
import pytest

from raytrain.drill.callback import FINGERPRINT
from raytrain.drill.job import DrillJob
from raytrain.drill.runner import CLOSE, DIVERGED, IDENTICAL, History, compare
from tests.recovery.test_launch import SPIRALS, command

JOBS = SPIRALS.parent


def history(losses=(3.0, 2.0, float("nan"), 1.0), batches=(7, 8, 9, 10), checksum=1):
    pairs = enumerate(zip(losses, batches, strict=True), 1)
    records = [{"step": step, "loss": loss, FINGERPRINT: batch} for step, (loss, batch) in pairs]
    return History(records, {"model/kernel": checksum})


@pytest.mark.parametrize(
    ("run", "resized", "expected"),
    [
        (history(), False, (IDENTICAL, None, None)),
        (history(batches=(7, 8, 0, 0)), False, (DIVERGED, 3, "batch")),
        (history(batches=(7, 8, 0, 0)), True, (DIVERGED, 3, "batch")),
        (history(losses=(3.0, 2.000001, float("nan"), 1.0)), False, (DIVERGED, 2, "state")),
        (history(losses=(3.0, 2.000001, float("nan"), 1.0)), True, (CLOSE, None, None)),
        (history(losses=(3.0, 2.0, float("nan"), 1.5)), True, (DIVERGED, 4, "state")),
        (history(checksum=2), False, (DIVERGED, 4, "state")),
    ],
)
def test_verdicts(run, resized, expected):
    verdict = compare(history(), run, fault_step=2, resized=resized)
    assert (verdict.verdict, verdict.first_step, verdict.differs) == expected


def test_a_drill_keeps_away_from_the_jobs_hardware_storage_and_trackers(tmp_path):
    theirs = [
        *("job.root=s3://theirs", "job.wandb_mode=online", "trainer.trackers.tensorboard=true"),
        "checkpoint.save_to_object_store.enabled=true",
        "checkpoint.save_to_object_store.bucket=theirs",
    ]
    config = DrillJob(str(JOBS / "llama_8b.py"), theirs, 40, str(tmp_path)).config()
    assert config.job.run_dir.startswith(str(tmp_path))
    assert (config.cluster.accelerator, config.cluster.hosts) == ("cpu", 2)
    assert config.job.wandb_mode == "disabled"
    assert not config.trainer.trackers.tensorboard
    assert not config.checkpoint.save_to_object_store.enabled


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["--only", "wroker"], ["--steps", "3"], ["trainer.sed=1"]])
def test_bad_input_is_refused(arguments):
    done = command("drill", SPIRALS, *arguments)
    assert done.returncode == 2
    assert "Traceback" not in done.stderr


def drill_toy(folder, edits, *arguments):
    for name in ("job.py", "toy.py"):
        shutil.copy(Path(__file__).with_name(name), folder)
    for name, old, new in edits:
        source = (folder / name).read_text()
        assert old in source
        (folder / name).write_text(source.replace(old, new))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SCRIPT", "[]")
        patch.setenv("CUES", str(folder))
        return command("drill", folder / "job.py", "--steps=20", "--only=worker", *arguments)


@pytest.mark.slow
@pytest.mark.long
def test_an_unseeded_source_is_caught(tmp_path):
    noisy = "self.x[index] + np.random.default_rng().normal()"
    done = drill_toy(tmp_path, [("toy.py", "self.x[index]", noisy)], "--json")
    assert done.returncode == 1, done.stderr
    (row,) = json.loads(done.stdout)["faults"]
    assert (row["verdict"], row["first_step"], row["differs"]) == (DIVERGED, 1, "batch")
    assert "unseeded generator" in row["explanation"]


@pytest.mark.slow
@pytest.mark.endurance
def test_a_model_that_reads_the_clock_is_caught(tmp_path):
    """The driver reads it, so the ranks of one run agree."""
    scaled = "lambda x: x * scale,\n        nnx.Dropout("
    edits = [
        ("toy.py", "nnx.Dropout(", scaled),
        ("toy.py", "def net(*, ", "def net(*, scale, "),
        ("job.py", "toy.net", "toy.net, scale=1 + time.time() % 1"),
    ]
    done = drill_toy(tmp_path, edits)
    assert done.returncode == 1, done.stderr
    assert "diverged at step 1: the state" in done.stdout
    assert "the clock" in done.stdout


@pytest.mark.slow
@pytest.mark.external
@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="Unlike programs still meet.")
def test_ranks_that_each_read_the_clock_are_refused_and_do_not_hang(tmp_path):
    clock = "lambda x: x * (1 + __import__('time').time() % 1),\n        nnx.Dropout("
    done = drill_toy(tmp_path, [("toy.py", "nnx.Dropout(", clock)])
    assert done.returncode == 2, done.stderr
    assert "or the rank. Use `rngs`, `key` and `step` instead" in done.stderr
    assert "the clock" in done.stderr


@pytest.mark.slow
@pytest.mark.endurance
@pytest.mark.parametrize("overrides", [[], ["model.type=mixtral", "model_parallel.expert=2"]])
def test_the_demo_comes_through_every_fault(overrides):
    done = command("drill", JOBS / "gpt.py", *overrides, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    rows = {row["fault"]: row for row in json.loads(done.stdout)["faults"]}
    assert {fault: row["verdict"] for fault, row in rows.items()} == {
        **dict.fromkeys(["worker", "freeze", "node", "drain", "driver"], IDENTICAL),
        "resize": CLOSE,
    }
    assert rows["drain"]["steps_redone"] == 0
