"""Ray's real autoscaler, with processes on this machine for nodes."""

import contextlib
import shutil
import subprocess
import sys

import numpy as np
import psutil
import pytest
import yaml

from raytrain import ray_internals
from raytrain.cluster import placement
from raytrain.cluster.connect import join
from raytrain.cluster.local_provider import autoscaling_cluster
from raytrain.cluster.placement import Pool
from raytrain.config.cluster import ClusterConfig
from raytrain.run.status import read_status
from tests.clusters import (
    CLUSTER_FILES,
    CLUSTER_JOB,
    Witnessed,
    eventually,
    live_groups,
    worker_nodes,
)

pytestmark = pytest.mark.slow


def kill_node(cluster, node_id):
    """End a node that the autoscaler launched. Its parent process kills all that is below it."""
    for process in psutil.Process(cluster.head.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if f"--node_id={node_id}" in process.cmdline():
                return process.parent().terminate()
    raise AssertionError(f"No process runs node {node_id}")


@pytest.fixture(scope="module")
def scaling(tmp_path_factory):
    """The laptop cluster, quicker to scale down, and with GPU nodes."""
    config = yaml.safe_load((CLUSTER_FILES / "local.yaml").read_text())
    config["idle_timeout_minutes"] = 0.05
    config["available_node_types"]["gpu"] = {
        "resources": {"CPU": 1, "GPU": 2, "fast-disk": 1},
        "node_config": {},
        "max_workers": 1,
    }
    path = tmp_path_factory.mktemp("cluster") / "local.yaml"
    path.write_text(yaml.safe_dump(config))
    with autoscaling_cluster(path, dashboard=True) as cluster, join(cluster.address, private=True):
        yield cluster


@contextlib.contextmanager
def submitted(cluster, folder, job_text, *overrides):
    """`ray job submit -- raytrain launch`, on a cluster that has scaled to zero."""
    (folder / "code").mkdir()
    shutil.copy(CLUSTER_JOB, folder / "code")
    (folder / "code/job.py").write_text(job_text)
    submit = [sys.executable, "-m", "ray.scripts.scripts", "job", "submit"]
    submit += [
        "--address",
        f"http://{cluster.head.details['dashboard']}",
        "--working-dir",
        folder / "code",
    ]
    launch = [sys.executable, "-m", "raytrain", "launch", "job.py", f"job.root={folder}"]
    eventually(lambda: not worker_nodes())
    with subprocess.Popen([*submit, "--", *launch, *overrides]) as job:
        try:
            yield Witnessed(folder, job)
            (folder / "go").touch()
            assert job.wait() == 0
        finally:
            job.kill()


@pytest.mark.long
def test_a_submitted_job_scales_up_replaces_a_lost_node_and_scales_down(scaling, tmp_path):
    overrides = ["cluster.hosts=2", "cluster.accelerator=cpu", "trainer.max_iter=10"]
    overrides += ["+trainer.callbacks.witness.wait_at=5"]
    with submitted(scaling, tmp_path, CLUSTER_JOB.read_text(), *overrides) as run:
        before = run.next_attempt(hosts=2, steps=5)
        kill_node(scaling, before[1]["node"])
        eventually(lambda: run.events("incident"))
    assert len({step["node"] for step in run.steps()}) == 3
    status = read_status(run.run_dir)
    assert (status["state"], status["step"]) == ("finished", 10)
    assert [incident["kind"] for incident in status["incidents"]] == ["node_lost"]
    assert "0 of 2" in run.events("waiting")[0]["message"]
    eventually(lambda: not worker_nodes() and not live_groups())


@pytest.mark.endurance
def test_a_transformer_learns_text_on_a_slice_from_zero_through_the_slices_loss(scaling, tmp_path):
    """The notice is too short for a save, and the slice holds every copy of the snapshot."""
    overrides = ["job.project=p", "job.group=g", "job.name=run", "model.num_hidden_layers=1"]
    overrides += ["cluster.accelerator=tpu", "cluster.accelerator_type=v4"]
    overrides += ["cluster.topology=2x2x2", "+cluster.env.JAX_PLATFORMS=cpu"]
    # Only one node is killed here, and the other would have time for a rescue that a cloud denies.
    overrides += ["recovery.standbys=false", "recovery.rescue_timeout=0"]
    overrides += ["trainer.max_iter=30", "checkpoint.save_iter=10", "~trainer.callbacks.sample"]
    overrides += ["+trainer.callbacks.witness={_target_: cluster_job.Witness, wait_at: 16}"]
    job = (CLUSTER_FILES.parent / "jobs/gpt.py").read_text()
    with submitted(scaling, tmp_path, job, *overrides) as run:
        before = run.next_attempt(hosts=2, steps=16)
        eventually(lambda: read_status(run.run_dir)["checkpoints"] == [10])
        for host in before:
            ray_internals.drain_node(scaling.address, host["node"], 1, "a test")
        eventually(lambda: run.events("waiting")[1:] or len(worker_nodes()) > 2)
        kill_node(scaling, before[0]["node"])  # The cloud takes the other host with it.
        eventually(lambda: run.events("incident"))
    status = read_status(run.run_dir)
    assert (status["state"], status["step"]) == ("finished", 30)
    assert "0 of 2" in run.events("waiting")[0]["message"]
    restored = [(event["source"], event["step"]) for event in run.events("restored")]
    assert restored == [("fresh", 0), ("checkpoint", 10)]
    (incident,) = status["incidents"]
    assert incident["verified"] is True
    steps = [step for step in run.steps() if step["rank"] == 0]
    assert len({step["env"]["TPU_NAME"] for step in steps}) == 2
    assert np.size(steps[0]["mesh"]) == 8
    assert steps[-1]["loss"] < 0.7 * steps[0]["loss"]
    eventually(lambda: not worker_nodes() and not live_groups())


def test_a_slice_comes_up_from_zero_and_is_replaced(scaling):
    assert ray_internals.has_autoscaler()
    pool = Pool(ClusterConfig(accelerator_type="v4", topology="2x2x2"))
    assert "0 of 2" in pool.poll().waiting
    first = eventually(lambda: pool.poll().ready)
    assert [host.index for host in first] == [0, 1]
    kill_node(scaling, first[1].node_id)
    second = eventually(lambda: (hosts := pool.poll().ready) != first and hosts)
    assert len({host.node_id for host in first + second}) == 4
    pool.close()


def test_auto_finds_the_gpus_of_a_cluster_that_had_no_nodes(scaling):
    pool = Pool(ClusterConfig(resources={"fast-disk": 1}))
    (host,) = eventually(lambda: pool.poll().ready)
    assert (host.accelerator, host.devices) == ("gpu", 2)
    pool.close()


def test_a_wait_that_the_autoscaler_cannot_end_says_so(scaling, monkeypatch):
    monkeypatch.setattr(placement, "JOIN_SECONDS", 0)
    pool = Pool(ClusterConfig(accelerator_type="H100"))
    eventually(lambda: "no such node type" in pool.poll().waiting)
    assert "type H100" in pool.poll().waiting
    pool.close()
