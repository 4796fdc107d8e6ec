"""The commands around a run, from the command line, on a disk and in S3."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import raytrain as rt
from raytrain.storage.location import Location
from tests.webhooks import webhook  # noqa: F401

VALLEY, COUNTER = (Path(__file__).with_name(name) for name in ("valley.py", "counter.py"))
PATIENCE = "+trainer.callbacks.early={_target_: raytrain.EarlyStopping, patience: 2}"


def stored(root):
    return {name: (Location(root) / name).read_bytes() for name in Location(root).files()}


def test_a_run_that_ends_early_is_scored_read_and_reported(cli, root, webhook):  # noqa: F811
    run, words = "p/g/valley", (PATIENCE, "checkpoint.keep_best=1", f"notify.webhook={webhook.url}")
    cli("launch", VALLEY, "--local", *words, "upload_reproducible_setup=true")
    why = "val/loss has not improved on 0 of step 6"
    status = json.loads(cli("status", run, "--json"))
    assert (status["state"], status["step"], status["finish_reason"]) == ("finished", 10, why)
    assert why in (shown := cli("status", run)) and f"raytrain logs {root}/{run}" in shown
    assert webhook.texts == [
        f"{run}: Finished at step 10: {why}.\nloss -9, val/loss 16, val/w 10, val/rows 4"
    ]

    rows = json.loads(cli("checkpoints", run, "--json"))
    assert [(row["step"], row["best"]) for row in rows] == [(6, True), (10, False)]
    assert "committed, best" in cli("checkpoints", run)
    best = f"{run}/checkpoints/best"
    assert rt.load_params(best)["w"].tolist() == [6, 6]
    assert "step 6" in cli("export", best, "-o", "exported", "--job", VALLEY)

    before = stored(root)
    assert not any(webhook.secret.encode() in content for content in before.values())
    assert why in cli("launch", VALLEY, "--local", *words, "trainer.max_iter=20")
    scores = json.loads(cli("eval", VALLEY, "--local", "--json"))
    assert scores == {name: v for name, v in status["metrics"].items() if name.startswith("val/")}
    other = "dataloader_val.source.value=8", "dataloader_val.source.size=7"
    table = cli(
        "eval", VALLEY, *other, "cluster.devices_per_host=3", "--checkpoint", best, "--local"
    )
    assert table.split()[2:] == ["val/loss", "4", "val/w", "6", "val/rows", "7"]
    assert "checkpoints/6" in cli.said and "7 examples" in cli.said
    assert stored(root) == before and len(webhook.texts) == 1

    output = cli("logs", run, "--follow")
    assert output.index("[rank 0] rank 0 did step 10") < output.index("[driver] Finished at step")
    assert "Finished" not in (own := cli("logs", run, "--rank", 0)) and "did step 1\n" in own
    assert "last rank is 0" in cli("logs", run, "--rank", 1, status=2)

    cli("launch", VALLEY, "--local", "job.name=further", "--resume", best, "trainer.max_iter=7")
    lines = cli("runs", "p/g", "--sort", "val/loss").splitlines()
    assert lines[1].split()[:9] == ["valley", "finished", "10", "of", "12", "-9", "0", "6", "16"]
    assert "max_iter=7" in lines[2]
    cli("report", "p/g", "-o", "page.html")
    assert "further" in Path("page.html").read_text("utf-8")


def test_a_loop_of_ones_own_ends_early_too(cli, root):
    run = "p/loops/counter"
    words = "loop.logs_itself=true", "trainer.logging_iter=100", "~checkpoint.save_iter"
    words += PATIENCE, "checkpoint.keep_best=1"
    assert "warning" not in cli("launch", COUNTER, "--local", *words)
    assert "val_loss has not improved on 0 of step 6" in cli("launch", COUNTER, "--local", *words)
    assert "counted to 8" in (output := cli("logs", run)) and "counted to 9" not in output
    assert rt.load_state(f"{run}/checkpoints/best") == 6
    (entry,) = json.loads(cli("runs", "--json"))
    assert entry["loss"] == -8
    assert entry["best"] == {"val_loss": {"mode": "min", "step": 6, "value": 0}}
    assert "rt.load_state" in cli("eval", COUNTER, status=2)


@pytest.mark.slow
def test_the_log_of_a_local_launch_has_its_traceback_and_its_last_words(cli, root):
    talk = "trainer.callbacks.talker"
    command = [sys.executable, "-m", "raytrain", "launch", VALLEY, "--local"]
    crashed = subprocess.run([*command, f"{talk}.what=crash", f"{talk}.at=3"], capture_output=True)
    assert crashed.returncode == -11, crashed.stderr
    last_words = cli("logs", "p/g/valley", "--rank", 0)
    assert last_words.count("did step 3") == last_words.count("did step 1") == 1
    assert "Segmentation fault" in last_words and "on_training_step_end" in last_words

    cli("launch", VALLEY, "--local", f"{talk}.what=raise!", f"{talk}.at=5", status=1)
    Location("cache").delete()
    both = cli("logs", "p/g/valley", "--rank", 0)
    assert both.startswith(last_words) and "ArithmeticError: a bug of the user's" in both


@pytest.mark.slow
def test_a_sweep_without_ray_goes_on_past_a_failure(cli, root):
    words = "sweep", COUNTER, "--local", "--over", "loop.stride=4,3", "--parallel", 2, "--json"
    rows = json.loads(cli(*words))
    assert [(row["name"], row["best"]["val_loss"]["value"]) for row in rows] == [
        ("counter-stride=3", 0),
        ("counter-stride=4", 4),
    ]
    words = *words[:4], "loop.stride=4,[],2,3", "--sort", "loss"
    assert "1 of 4 runs failed.\n  counter-stride=-" in cli(*words, status=1)
    assert "of which 2 unfinished" in cli.said
    assert rt.load_state("p/loops/counter-stride=2") == 24


def test_a_path_that_is_here_wins_over_the_default_root(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYTRAIN_ROOT", str(tmp_path / "runs"))
    monkeypatch.chdir(tmp_path)
    for folder in ("runs/p/g/n", "runs/p/g/other", "p/g/n"):
        (tmp_path / folder).mkdir(parents=True)
    assert f"{tmp_path}/p/g/n is not a run" in cli("status", "p/g/n", status=2)
    assert f"{tmp_path}/runs/p/g/other is not a run" in cli("status", "p/g/other", status=2)
    assert f"{tmp_path}/p/g/other is not a run" in cli("status", "./p/g/other", status=2)
