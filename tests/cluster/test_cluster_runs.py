"""Whole runs on nodes that come and go. Their accelerators are declared; they compute on CPU."""

import contextlib
import signal
import subprocess
import sys

import numpy as np
import pytest

import raytrain as rt
from raytrain.cluster.local_cluster import slice_nodes
from raytrain.records.history import read_metrics
from raytrain.run.status import read_status
from tests.clusters import CLUSTER_JOB, Witnessed, eventually, live_groups

pytestmark = pytest.mark.slow

ON_CPU = "+cluster.env.JAX_PLATFORMS=cpu"


@contextlib.contextmanager
def launched(cluster, root, *overrides, end=signal.SIGTERM):
    command = [sys.executable, "-m", "raytrain", "launch", CLUSTER_JOB, f"job.root={root}"]
    with subprocess.Popen([*command, *overrides, "--address", cluster.address]) as driver:
        try:
            yield Witnessed(root, driver)
            driver.send_signal(end)
            assert driver.wait() == (-end if end == signal.SIGKILL else 128 + end)
        finally:
            driver.kill()
    eventually(lambda: not live_groups())


def steps_by_attempt(run):
    attempts = {}
    for step in run.steps():
        if step["rank"] == 0:
            attempts.setdefault(step["pid"], []).append(step["step"])
    return list(attempts.values())


@pytest.mark.long
def test_two_hosts_become_one_and_two_again_on_the_same_batches(cluster, tmp_path):
    cluster.add_nodes([{}, {}])
    sizes = ("cluster.hosts=2", "cluster.min_hosts=1", "model_parallel.fsdp=-1")
    with launched(cluster, tmp_path, *sizes) as run:
        first, _ = run.next_attempt(hosts=2, steps=20)
        cluster.kill_node(first["node"])
        run.next_attempt(hosts=1)
        cluster.add_node()
        run.next_attempt(hosts=2)
    assert [(e["hosts"], e["cause"]) for e in run.events("attempt")] == [
        (2, "launch"),
        (1, "recovery"),
        (2, "resize"),
    ]
    _, shrunk, grown = steps_by_attempt(run)
    assert run.events("restored")[1]["source"] == "neighbour"
    assert grown[0] == shrunk[-1] + 1

    disturbed = list(read_metrics(run.run_dir))
    calm = [f"job.root={tmp_path}/calm", f"trainer.max_iter={disturbed[-1]['step']}"]
    config = rt.load_config(CLUSTER_JOB, [*calm, "~trainer.callbacks.witness"])
    undisturbed = list(read_metrics(rt.launch(config, local=True).run_dir))
    for name, tolerance in [("step", 0), ("ids", 1e-6), ("loss", 1e-3)]:
        actual, expected = ([row[name] for row in rows] for rows in (disturbed, undisturbed))
        np.testing.assert_allclose(actual, expected, rtol=tolerance)


def test_gpu_hosts_that_share_a_node_move_when_it_is_drained(cluster, tmp_path):
    gpus = {"cpus": 2, "gpus": 4, "resources": {"accelerator_type:L4": 1}}
    old = cluster.add_node(**gpus)
    shape = ("cluster.hosts=2", "cluster.devices_per_host=2", ON_CPU)
    with launched(cluster, tmp_path, *shape, "recovery.max_failures=0") as run:
        before = run.next_attempt(hosts=2)
        cluster.drain_node(old, seconds=300)  # Far more than it needs, for a loaded machine.
        new = cluster.add_node(**gpus)
        after = run.next_attempt(hosts=2)
    for ranks, node in [(before, old), (after, new)]:
        assert [rank["node"] for rank in ranks] == [node.id] * 2
        masks = ",".join(rank["env"]["CUDA_VISIBLE_DEVICES"] for rank in ranks)
        assert sorted(masks.split(",")) == ["0", "1", "2", "3"]
        assert np.ravel(ranks[0]["mesh"]).tolist() == [0, 0, 1, 1]
    there, here = steps_by_attempt(run)
    assert here[0] == there[-1] + 1
    (incident,) = read_status(run.run_dir)["incidents"]
    assert (incident["kind"], incident["steps_redone"]) == ("preemption", 0)


@pytest.mark.long
def test_two_slices_lose_one_and_go_on(cluster, tmp_path):
    nodes = [host for name in "ab" for host in reversed(slice_nodes("v4", "2x2x2", name))]
    for node in nodes:
        node["env"] |= {"MEGASCALE_NUM_SLICES": "3", "MEGASCALE_SLICE_ID": "2"}  # Of an old shape.
    cluster.add_nodes(nodes)
    shape = ("cluster.accelerator_type=v4", "cluster.topology=2x2x2", "cluster.slices=2")
    mesh = ("cluster.min_hosts=2", "model_parallel.fsdp=2", "model_parallel.tensor=4")
    with launched(cluster, tmp_path, *shape, *mesh, ON_CPU, end=signal.SIGKILL) as run:
        four = run.next_attempt(hosts=4, steps=10)
        cluster.kill_node(four[1]["node"])
        two = run.next_attempt(hosts=2)

    def values(ranks, name):
        return [rank["env"].get(name) for rank in ranks]

    names = values(four, "TPU_NAME")
    assert names[0] == names[1] != names[2] == names[3]
    assert values(four, "TPU_WORKER_ID") == ["0", "1", "0", "1"]
    assert values(four, "MEGASCALE_SLICE_ID") == ["0", "0", "1", "1"]
    assert values(four, "MEGASCALE_PORT") == ["8081"] * 4
    assert values(four, "MEGASCALE_NUM_SLICES") == ["2"] * 4
    assert values(four, "MEGASCALE_COORDINATOR_ADDRESS") == ["127.0.0.1"] * 4
    # The data axis crosses slices, fsdp their hosts, and tensor stays in a host.
    assert four[0]["mesh"] == [[[[[0] * 4]], [[[1] * 4]]], [[[[2] * 4]], [[[3] * 4]]]]
    assert [rank["node"] for rank in two] == [rank["node"] for rank in four[2:]]
    assert not [name for rank in two for name in rank["env"] if name.startswith("MEGASCALE")]
    assert [event["source"] for event in run.events("restored")] == ["fresh", "neighbour"]
