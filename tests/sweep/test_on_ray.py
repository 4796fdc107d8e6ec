"""A sweep, an early end and an evaluation on real Ray, through real kills."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import raytrain as rt
from raytrain.records.history import read_events
from raytrain.run.checkpoint_paths import find_checkpoint
from raytrain.run.checkpoints import read_manifest
from raytrain.run.status import read_status
from tests.clusters import eventually
from tests.stores import s3  # noqa: F401
from tests.trainer.support import history

pytestmark = pytest.mark.slow

VALLEY, COUNTER = (Path(__file__).parents[1] / "commands" / n for n in ("valley.py", "counter.py"))
TALK = "trainer.callbacks.talker"


def start(folder, *words):
    command = [sys.executable, "-m", "raytrain", *map(str, words)]
    with (folder / "said").open("a") as said:
        return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=said, text=True)


def output_of(folder, *words):
    process = start(folder, *words)
    output = process.communicate()[0]
    assert process.returncode == 0, output + (folder / "said").read_text()
    return output


def what_it_trained(run):
    return read_manifest(find_checkpoint(run))["arrays"], history(run)


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.endurance)])
def root(request, tmp_path):
    if request.param == "disk":
        yield str(tmp_path / "runs")
    else:
        with (server := request.getfixturevalue("s3")).environment():
            yield server.bucket()


def test_a_sweep_survives_a_killed_worker_and_its_own_death(tmp_path, root):
    fixed = [f"job.root={root}", "checkpoint.save_iter=4", "recovery.standbys=false"]
    faults = [f"{TALK}.what=crash", f"{TALK}.at=5", f"{TALK}.hold_after=9"]
    rates = ["0.5", "2", "0.25", "1"]
    over = ["--over", f"scheduler.learning_rate={','.join(rates)}", "--parallel", 2, "--json"]
    runs = {rate: f"{root}/p/g/valley-learning_rate={rate}" for rate in rates}
    (tmp_path / "hold-valley-learning_rate=0.25").touch()

    first = start(tmp_path, "sweep", VALLEY, *over, *fixed, *faults)
    try:
        eventually(lambda: (tmp_path / "held").exists() or first.poll() is not None, seconds=400)
        assert first.poll() is None, (tmp_path / "said").read_text()
    finally:
        first.send_signal(signal.SIGKILL)
        first.communicate()
    eventually(
        lambda: all(
            e["state"] != "running" for e in json.loads(output_of(tmp_path, "runs", root, "--json"))
        )
    )
    finished = [run for run in list(runs.values())[:2] if read_status(run)["state"] == "finished"]
    assert finished and read_status(runs["0.25"])["state"] == "dead"
    os.remove(tmp_path / "hold-valley-learning_rate=0.25")

    table = json.loads(output_of(tmp_path, "sweep", VALLEY, *over, *fixed, *faults))
    assert [row["settings"]["scheduler.learning_rate"] for row in table] == [2, 1, 0.5, 0.25]
    assert all(read_status(run)["launches"] == 1 for run in finished)
    kinds = [each["kind"] for run in runs.values() for each in read_status(run)["incidents"]]
    assert "crash" in kinds and "driver_lost" in kinds
    assert max(e["step"] for e in read_events(runs["0.25"]) if e["event"] == "restored") >= 4
    for rate, run in runs.items():
        alone = [
            f"job.root={tmp_path}/alone",
            f"job.name={rate}",
            f"scheduler.learning_rate={rate}",
        ]
        result = rt.launch(rt.load_config(VALLEY, alone), local=True)
        assert what_it_trained(run) == what_it_trained(result.run_dir)


def test_two_hosts_end_early_through_a_crash_and_are_scored_and_read(tmp_path, root):
    job = [VALLEY, f"job.root={root}", "cluster.hosts=2", "model_parallel.fsdp=2"]
    job += ["+trainer.callbacks.early={_target_: raytrain.EarlyStopping, patience: 2}"]
    job += [
        f"{TALK}.what=crash",
        f"{TALK}.at=9",
        "checkpoint.keep_best=1",
        "recovery.standbys=false",
    ]
    # The crash is sure to cut the save of the best step short.
    output_of(tmp_path, "launch", *job, "checkpoint.type=valley.SlowAtSix")
    status = read_status(run := f"{root}/p/g/valley")
    assert (status["state"], status["step"], status["checkpoints"]) == ("finished", 10, [6, 10])
    assert [each["kind"] for each in status["incidents"]] == ["crash"]
    assert [e["step"] for e in read_events(run) if e["event"] == "restored"] == [0, 6]

    own = output_of(tmp_path, "logs", run, "--rank", 1)
    order = ["rank 1 did step 1\n", "native last words", "Segmentation fault", "rank 1 did step 10"]
    assert sorted(order, key=own.index) == order and "rank 0 did" not in own
    assert "[driver] Incident: crash" in output_of(tmp_path, "logs", run)

    scores = output_of(tmp_path, "eval", *job, "--checkpoint", f"{run}/checkpoints/best", "--json")
    assert json.loads(scores) == {k: v for k, v in history(run)[6].items() if k.startswith("val/")}


@pytest.mark.endurance
def test_what_rank_0_alone_knows_finishes_a_loop_on_both(tmp_path):
    job = [COUNTER, f"job.root={tmp_path}", "cluster.hosts=2", "~checkpoint.save_iter"]
    job += ["trainer.max_iter=100000", "trainer.logging_iter=1000"]
    early = "+trainer.callbacks.early={_target_: raytrain.EarlyStopping, patience: 2}"
    output_of(tmp_path, "launch", *job, early, "loop.logs_itself=true", "checkpoint.keep_best=1")
    status = read_status(f"{tmp_path}/p/loops/counter")
    assert "of step 6" in status["finish_reason"] and status["checkpoints"] == [6, 8]

    output_of(tmp_path, "launch", *job, "job.name=alone", "loop.finishes_at=5")
    status = read_status(f"{tmp_path}/p/loops/alone")
    assert status["finish_reason"] == "rank 0 has had enough" and not status["incidents"]
    assert 5 <= status["step"] == rt.load_state(status["run"]) < 100000
