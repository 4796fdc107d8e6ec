"""Real launches, watched and steered from outside."""

import contextlib
import gzip
import json
import os
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from typer.testing import CliRunner

from raytrain.cli.main import build_app
from raytrain.errors import ConfigError
from raytrain.records.history import read_events
from raytrain.run.status import read_status
from tests.clusters import eventually

pytestmark = pytest.mark.slow

JOB = Path(__file__).with_name("watched_job.py")


def command(*arguments):
    return CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False).stdout


class Launch:
    def __init__(self, root, *arguments):
        self.run, self.log = root / "tests" / "watched" / "run", root / "log.txt"
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [Path(sys.executable).with_name("raytrain"), "launch", JOB, *arguments],
                env={**os.environ, "RAYTRAIN_ROOT": str(root)},
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def until(self, condition):
        """The first status of the live run that meets `condition`."""

        def look():
            assert self.process.poll() is None, self.log.read_text()
            with contextlib.suppress(ConfigError):  # It has no records yet.
                status = read_status(self.run)
                return status["state"] == "running" and condition(status) and status

        return eventually(look, every=0.2)


def check_one_history(run):
    """The status, the history and TensorBoard agree, and have neither holes nor doubles."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    status = json.loads(command("status", run, "--json"))
    assert status["state"] == "stopped" and status["checkpoints"][-1] == status["step"]
    assert sum(status["seconds"].values()) == pytest.approx(status["wall_seconds"])
    assert 0 < status["goodput"] < 1 and status["seconds"]["recovery"] > 0
    rows = [json.loads(line) for line in command("metrics", run).splitlines()]
    assert [row["step"] for row in rows] == list(range(1, status["step"]))
    assert rows[-1]["perf/examples_per_second"] > 0
    scalars = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [(s.step, s.value) for s in scalars] == [(row["step"], row["loss"]) for row in rows]
    return status


def test_a_killed_driver_and_its_relaunch_make_one_record(tmp_path):
    with Launch(tmp_path, "--local", "+cluster.env.HF_TOKEN=hunter2") as launch:
        run = launch.run
        launch.until(lambda status: status["step"])
        answer = command("save", run)
        (saved,) = read_status(run)["checkpoints"]
        assert answer == f"Saved step {saved}.\n"
        launch.until(lambda status: status["step"] > saved + 10)
    assert read_status(run)["state"] == "dead"
    (record,) = run.glob("job_runs/*/launch.json")
    assert "jax" in json.loads(record.read_text())["packages"]
    assert not [f for f in run.rglob("*.json*") if b"hunter2" in f.read_bytes()]

    with Launch(tmp_path, "--local") as launch:
        launch.until(lambda status: status["attempts"] == 2 and status["step"] > saved + 40)
        assert "stopped at step" in command("stop", run)
        assert launch.process.wait() == 0
    (incident,) = check_one_history(run)["incidents"]
    assert incident["kind"] == "driver_lost" and incident["steps_redone"] > 0


@pytest.mark.long
def test_on_two_hosts_a_blocked_then_slow_loader_is_blamed_and_both_ranks_are_traced(tmp_path):
    with Launch(tmp_path, "cluster.hosts=2", "recovery.deadlines.step=8") as launch:
        run = launch.run
        assert launch.until(lambda status: status["step"] > 40)["stragglers"] == []
        for index, trouble in enumerate(["blocked", "slow"]):
            (tmp_path / trouble).touch()
            launch.until(lambda status, index=index: len(status["incidents"]) > index)
            (tmp_path / trouble).unlink()
            launch.until(lambda status: status["incidents"][-1]["seconds_lost"])
        assert "Wrote traces" in command("profile", run, "--steps", 2)
        command("stop", run)
        assert launch.process.wait() == 0

    status = check_one_history(run)
    (straggler,), (stall, eviction) = status["stragglers"], status["incidents"]
    assert (straggler["rank"], straggler["section"]) == (1, "dataloading")
    assert eviction["rank"] == 1 and "dataloading" in eviction["cause"]
    assert (stall["kind"], stall["rank"], stall["phase"]) == ("stall", 1, "data")
    reports = [event for event in read_events(run) if event["event"] == "rank_timings"]
    slowed = min(r["step"] for r in reports if r["sections"]["dataloading"][1] > 0.05)
    assert straggler["first_step"] <= slowed + 10

    for rank in (0, 1):
        (trace,) = run.glob(f"profiles/*/rank-{rank}/**/*.trace.json.gz")
        events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
        assert {"data", "callback"} <= {event.get("name") for event in events}
        assert sum("step_num" in event.get("args", {}) for event in events) == 2
        programs = next(trace.parent.glob("*.xplane.pb")).read_bytes()
        assert all(f"/{scope}/".encode() in programs for scope in ("backward", "optimizer"))
        assert b"forward" in programs


def test_prometheus_can_scrape_a_runs_metrics(monkeypatch):
    import ray

    from raytrain.cluster.connect import join
    from raytrain.cluster.local_cluster import LocalCluster
    from raytrain.cluster.prometheus import RayMetrics

    monkeypatch.setenv("RAY_metrics_report_interval_ms", "200")
    with LocalCluster(dashboard=True) as cluster, join(cluster.address, private=True):
        metrics = RayMetrics("a/b/c")
        metrics.metrics(7, {"val/loss": 0.25, "sample": "text"})
        for _ in range(2):
            metrics.event("incident", {"id": "x", "kind": "stall"})
        request = urllib.request.Request(
            f"http://127.0.0.1:{ray.nodes()[0]['MetricsExportPort']}/metrics",
            headers={"Authorization": f"Bearer {(cluster.folder / 'token').read_text()}"},
        )

        def scrape():
            with contextlib.suppress(OSError):  # The exporter is still starting.
                opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                lines = opener.open(request).read().decode().splitlines()
                found = {line.partition("{")[0]: line for line in lines if 'run="a/b/c"' in line}
                return len(found) >= 3 and found

        found = eventually(scrape, seconds=90, every=0.5)
    assert found["ray_raytrain_step"].endswith(" 7.0")
    assert 'metric="val/loss"' in found["ray_raytrain_metric"]
    assert found["ray_raytrain_incidents_total"].endswith(" 1.0")
