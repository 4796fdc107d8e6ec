"""The private cluster, and joining another."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import raytrain as rt
from raytrain.cluster import connect as connect_module
from raytrain.cluster.connect import (
    check_devices_are_free,
    connect,
    connect_to,
    prepare_environment,
)
from raytrain.cluster.local_cluster import LocalCluster, environment
from raytrain.config.cluster import ClusterConfig
from raytrain.errors import ConfigError
from tests.clusters import CLUSTER_JOB, eventually


def job(**cluster):
    return SimpleNamespace(
        cluster=ClusterConfig(**cluster), recovery=SimpleNamespace(spare_hosts=1)
    )


def runs(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("http://127.0.0.1:8265", "ray job submit"),
        ("ray://127.0.0.1:10001", "ray job submit"),
        ("127.0.0.1", "HOST:PORT"),
        ("127.0.0.1:port", "HOST:PORT"),
    ],
)
def test_addresses_that_cannot_work(address, message):
    with pytest.raises(ConfigError, match=message):
        prepare_environment(address)


def test_an_address_where_nothing_listens_is_refused_by_its_source(monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(ConfigError, match=r"RAY_ADDRESS.*does not answer"):
            prepare_environment(None)


@pytest.mark.parametrize("cluster", [{"accelerator": "gpu"}, {"accelerator_type": "v5e"}])
def test_a_private_cluster_refuses_an_accelerator_that_jax_cannot_use(monkeypatch, cluster):
    monkeypatch.setattr(connect_module, "installed_platform", lambda _: None)
    refused = pytest.raises(ConfigError, match=r"pip install.*cluster.accelerator=cpu")
    with refused, connect(job(**cluster), "local"):
        pass


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_a_script_that_holds_the_accelerators_cannot_launch_workers_beside_it(
    monkeypatch, tmp_path, platform
):
    from jax._src import xla_bridge

    monkeypatch.setattr(xla_bridge, "_backends", {"cpu": object(), platform: object()})
    config = rt.load_config(CLUSTER_JOB, [f"job.root={tmp_path}"])
    with pytest.raises(ConfigError, match=f"on '{platform}'.*JAX_PLATFORMS=cpu.*local=True"):
        rt.launch(config, "local")
    assert not list(tmp_path.iterdir())
    check_devices_are_free(job(accelerator="cpu"), "local")
    check_devices_are_free(job(), "10.0.0.1:6379")


def test_a_script_that_leaves_the_gpus_memory_alone_may_launch(monkeypatch):
    from jax._src import xla_bridge

    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    monkeypatch.setattr(xla_bridge, "_backends", {"cuda": object()})
    check_devices_are_free(job(), "local")
    monkeypatch.setattr(xla_bridge, "_backends", {"tpu": object()})
    with pytest.raises(ConfigError):
        check_devices_are_free(job(), "local")


@pytest.mark.slow
def test_a_private_cluster_leaves_the_process_as_it_was_and_another_can_be_joined():
    import ray

    from raytrain.cluster.placement import Pool

    before, handler = dict(os.environ), signal.getsignal(signal.SIGTERM)
    others = set(psutil.Process().children(recursive=True))
    config = job(hosts=3, cpus_per_host=2, accelerator="cpu")
    with connect(config, None):
        assert signal.getsignal(signal.SIGTERM) == handler
        pool = Pool(config.cluster, spare_hosts=1)
        assert pool.is_private
        eventually(lambda: len(pool.poll().ready) == 4)
        with pytest.raises(ConfigError, match="This machine has room for 0"):
            Pool(ClusterConfig(accelerator="gpu")).poll()
        with connect_to(None, LocalCluster) as is_private:
            assert not is_private
        with pytest.raises(ConfigError, match=r"ray\.shutdown"), connect(config, "127.0.0.1:1"):
            pass
        assert ray.is_initialized()
    assert not ray.is_initialized()
    assert dict(os.environ) == before
    assert set(psutil.Process().children(recursive=True)) <= others

    with LocalCluster(cpus=1) as cluster:
        refused = pytest.raises(ConfigError, match="RAY_AUTH_TOKEN")
        with environment({"RAY_AUTH_TOKEN": "wrong"}), refused, connect(config, cluster.address):
            pass
        with connect_to(cluster.address, LocalCluster) as is_private:
            assert not is_private
            assert ray.cluster_resources()["CPU"] == 1


DRIVER = """
import json, os, signal, sys, time
from types import SimpleNamespace as Section
from raytrain.config.cluster import ClusterConfig
from raytrain.cluster.connect import connect

import ray  # As in a notebook: too early for any switch in the environment.

signal.signal(signal.SIGINT, lambda *_: None)
config = Section(cluster=ClusterConfig(accelerator="cpu"), recovery=Section(spare_hosts=0))
with connect(config, None):
    doomed = ray.remote(max_retries=0)(lambda: os.kill(os.getpid(), signal.SIGKILL))
    ray.wait([doomed.remote()])
    print("up", flush=True)
    sys.stdin.readline()
    print(json.dumps(ray.get(ray.remote(lambda: os.environ["HOME"]).remote())), flush=True)
    time.sleep(600)
"""


@pytest.mark.slow
def test_a_private_cluster_is_quiet_local_survives_ctrl_c_and_dies_with_its_driver(tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    variables = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with subprocess.Popen(
        [sys.executable, "-c", DRIVER],
        env={**variables, "HOME": str(home)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as driver:
        try:
            assert driver.stdout.readline() == "up\n"
            os.killpg(driver.pid, signal.SIGINT)
            print(file=driver.stdin, flush=True)
            assert json.loads(driver.stdout.readline()) == str(home)
            parent = psutil.Process(driver.pid)
            folder = Path(json.loads(parent.children()[0].cmdline()[-1])["folder"])
            processes = list(filter(runs, parent.children(recursive=True)))
            addresses = set()
            for process in [parent, *processes]:
                try:
                    sockets = process.net_connections()
                except psutil.NoSuchProcess:
                    continue
                addresses |= {end.ip for each in sockets for end in (each.laddr, each.raddr) if end}
            assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
            assert (folder / "token").exists()
        finally:
            driver.kill()
        assert driver.stdout.read() == ""
    eventually(lambda: not any(map(runs, processes)))
    assert not folder.exists()
    assert list(home.iterdir()) == []
