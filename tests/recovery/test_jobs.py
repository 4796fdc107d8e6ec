"""Under a real `ray start --head` and `ray job submit`."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from raytrain.run.comparison import list_runs
from tests.clusters import eventually
from tests.recovery.runs import END, is_gone

pytestmark = pytest.mark.slow

FORK_SERVER = "raytrain.host.fork_server"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


@pytest.fixture
def ray_job():
    """Runs `ray job ...` against a head that has just the CPUs for one run."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        # Without this file, a head asks the clouds' metadata addresses where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("cluster_name: test\n")
        gcs, dashboard, agent, client = free_ports(4)
        env = {k: v for k, v in os.environ.items() if not k.startswith("RAY_AUTH")}
        env |= {"HOME": home, "RAY_TMPDIR": home, "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
        options = (
            f"--head --block --num-cpus=2 --port={gcs} --dashboard-port={dashboard} "
            f"--dashboard-agent-listen-port={agent} --ray-client-server-port={client} "
            "--min-worker-port=0 --max-worker-port=0"
        )
        with Path(home, "log").open("w") as log:
            head = psutil.Popen(["ray", "start", *options.split()], env=env, stdout=log, stderr=log)

        def run(verb, *arguments):
            command = ["ray", "job", verb, f"--address=http://127.0.0.1:{dashboard}", *arguments]
            done = subprocess.run(command, env=env, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout

        try:
            eventually(lambda: "Ray runtime started" in Path(home, "log").read_text())
            yield run
        finally:
            for process in [head, *head.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            head.wait()


@pytest.mark.long
def test_a_stopped_job_saves_and_frees_its_hosts_for_the_next(
    ray_job, new_run, reference, tmp_path
):
    run = new_run([END, 3, 0, "dawdle"])
    (code := tmp_path / "code").mkdir()
    for name in ("job.py", "toy.py"):
        (run.folder / name).rename(code / name)
    setting = json.dumps({"env_vars": {**run.env, "RAY_JOB_STOP_WAIT_TIME_S": "120"}})
    job = [f"--working-dir={code}", f"--runtime-env-json={setting}", "--", "raytrain", "launch"]

    ray_job("submit", "--no-wait", "--submission-id=first", *job, "job.py")
    eventually((run.folder / "fired-0").exists)
    worker = psutil.Process(int((run.folder / "fired-0").read_text()))
    ray_job("stop", "first")
    eventually(lambda: is_gone(worker) and run.status["state"] != "running")
    status = run.status
    assert (status["state"], status["checkpoints"][-1]) == ("stopped", status["step"])

    assert "Finished at step 40" in ray_job("submit", *job, "job.py")
    run.assert_identical(reference)


@pytest.mark.endurance
def test_a_submitted_sweep_fills_the_cluster_stops_and_resumes(ray_job, tmp_path):
    (code := tmp_path / "code").mkdir()
    shutil.copy(Path(__file__).parents[1] / "commands/valley.py", code)
    setting = json.dumps({"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "120"}})
    job = [f"--working-dir={code}", f"--runtime-env-json={setting}", "--", "raytrain", "sweep"]
    job += ["valley.py", f"job.root={tmp_path}/runs", "--over", "trainer.seed=1,2,3"]
    (tmp_path / "runs").mkdir()

    def states():
        return sorted((run["state"], run["step"] > 0) for run in list_runs(f"{tmp_path}/runs"))

    endless = ["~trainer.max_iter", "~trainer.validation_iter", "trainer.logging_iter=100"]
    ray_job("submit", "--no-wait", "--submission-id=first", *job, *endless)
    eventually(lambda: states() == [("running", True)] * 2, every=1)
    everyone = psutil.process_iter(["cmdline", "environ"], ad_value=[])
    forking = (each for each in everyone if FORK_SERVER in each.info["cmdline"])
    (server,) = (each for each in forking if "RAY_JOB_STOP_WAIT_TIME_S" in each.info["environ"])
    assert len(server.children()) >= 2, "The workers of both runs are its forks."
    ray_job("stop", "first")
    eventually(lambda: states() == [("stopped", True)] * 2, every=1)
    eventually(lambda: is_gone(server))

    last = max(run["step"] for run in list_runs(f"{tmp_path}/runs")) + 2
    output = ray_job("submit", *job, *endless[1:], f"trainer.max_iter={last}")
    assert states() == [("finished", True)] * 3 and output.count("from a checkpoint") == 2
