"""The ways to launch on Ray, and to stop."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import raytrain as rt
from tests.clusters import eventually
from tests.recovery.runs import END, is_gone

pytestmark = pytest.mark.slow
SPIRALS = Path(__file__).parents[2] / "jobs/spirals.py"


def command(*arguments, **options):
    command = [sys.executable, "-m", "raytrain", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_the_example_needs_no_set_up(tmp_path):
    env = {k: v for k, v in os.environ.items() if not k.startswith("RAY_AUTH")}
    done = command("launch", SPIRALS, env={**env, "RAYTRAIN_ROOT": str(tmp_path)})
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stderr == ""
    assert "of the held-out points are right" in done.stdout
    assert not any(word in done.stdout for word in ("Gloo", "absl", "raylet", "pid="))
    run = tmp_path / "examples/spirals/classifier"
    records = [json.loads(line) for line in command("metrics", run).stdout.splitlines()]
    assert [record["step"] for record in records] == list(range(50, 401, 50))
    assert records[-1]["val/accuracy"] > 0.95
    status = json.loads(command("status", run, "--json").stdout)
    assert (status["state"], status["checkpoints"]) == ("finished", [100, 200, 300, 400])
    assert rt.load_params(run, ema=True)["second"]["kernel"].shape == (128, 128)


def test_ctrl_c_saves_and_leaves_nothing_and_the_run_goes_on_elsewhere(new_run, nodes, reference):
    run = new_run([END, 3, 0, "dawdle"], address=None).start()
    run.fired(0)
    family = psutil.Process(run.process.pid).children(recursive=True)
    listening = {
        link.laddr.ip
        for link in psutil.net_connections("tcp")
        if link.status == "LISTEN" and link.pid in {process.pid for process in family}
    }
    assert listening and listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    os.killpg(run.process.pid, signal.SIGINT)  # As a terminal does.
    run.finish(status=130)
    eventually(lambda: all(map(is_gone, family)))
    status = run.status
    assert (status["state"], status["checkpoints"][-1]) == ("stopped", status["step"])
    assert status["step"] < 40

    run.address = nodes.address
    run.start().finish().assert_identical(reference)
    assert run.status["incidents"] == []


def test_a_second_ctrl_c_does_not_wait_for_the_save(new_run):
    run = new_run([END, 3, 1, "wait"]).start()
    worker = run.fired(0)
    eventually(lambda: run.process.send_signal(signal.SIGINT) or run.process.poll(), every=0.5)
    # A third may arrive while Python exits. A shell shows 130 either way.
    assert run.process.returncode in (130, -signal.SIGINT)
    assert "Stopped without saving" in run.output
    assert run.status["checkpoints"] == []
    eventually(lambda: is_gone(worker))


@pytest.mark.long
def test_two_launches_share_a_cluster_and_any_mesh_gives_the_same_losses(new_run, reference):
    rules = "+model_parallel.rules.layers/0/kernel=fsdp,tensor"
    wide = new_run([END, 1, 0, "wait"], like=None)
    wide.start("cluster.devices_per_host=2", "model_parallel.tensor=2", rules).fired(0)
    single = new_run(like=None).start("cluster.hosts=1").finish()
    wide.release(0)
    wide.finish()
    assert "4 cpu devices of 2 hosts (fsdp=2, tensor=2)" in wide.output
    for run in (wide, single):
        assert [r["batch"] for r in run.history] == [r["batch"] for r in reference.history]
        for name in ("loss", "val/loss"):
            ours, theirs = ([r.get(name, 0) for r in each.history] for each in (run, reference))
            np.testing.assert_allclose(ours, theirs, rtol=1e-3)


def test_a_pinned_port_that_is_busy_is_named(new_run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        run = new_run(like=None).start(f"cluster.coordinator_port={port}").finish(status=2)
    assert f"cluster.coordinator_port: port {port}" in run.output
    assert "Traceback" not in run.output
    assert not run.dir.exists()


def test_a_script_launches_its_own_classes_and_a_mistake_found_on_the_hosts_leaves_no_run(
    nodes, tmp_path
):
    (tmp_path / "script.py").write_text(f"""
import numpy as np, raytrain as rt
from flax import nnx

class Rows:
    def __init__(self, size): self.size = size
    def __len__(self): return self.size
    def __getitem__(self, i): return np.float32([i, 1])

config = rt.Config(
    job=rt.JobConfig(project="p", group="g", name="n", root="runs"),
    model=rt.lazy(nnx.Linear, in_features=2, out_features=1),
    loss=lambda model, batch: (model(batch) ** 2).mean(),
    dataloader_train=rt.DataConfig(source=rt.lazy(Rows, size=0), batch_size=2),
    trainer=rt.TrainerConfig(max_iter=3),
)
try:
    rt.launch(config, address="{nodes.address}")
except rt.ConfigError as error:
    import os
    print("refused:", error, os.path.exists("runs"))
result = rt.launch(config.override("dataloader_train.source.size=8"), address="{nodes.address}")
print("result:", result.step, sorted(result.metrics), sorted(rt.load_params(result.checkpoint)))
""")
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    refusal = next(line for line in done.stdout.splitlines() if line.startswith("refused:"))
    assert "dataloader_train.source" in refusal and refusal.endswith("False")
    assert "result: 3 ['grad_norm', 'loss', 'lr'] ['bias', 'kernel']" in done.stdout
