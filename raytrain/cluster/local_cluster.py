"""A private Ray cluster on this machine, whose nodes can be added, drained and killed.

It listens on loopback only, has its own token and temporary folder, contacts nothing, and ends
with the process that made it, however that ends. This module does not import Ray.
"""

import contextlib
import json
import math
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from loguru import logger

from raytrain.accelerators import tpu_slice
from raytrain.errors import RaytrainError
from raytrain.host.devices import set_environment

PRIVATE_LABEL = "raytrain/private"
"""Marks the head of a cluster that was started for one run, and so will get no more nodes."""

_NODE_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Means loopback only, on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    # A dead node refuses connections, so it is found in 2 s. A slow one has 10 s for each reply.
    "RAY_health_check_initial_delay_ms": "1000",
    "RAY_health_check_period_ms": "250",
    "RAY_health_check_failure_threshold": "8",
}
_WITHOUT_DASHBOARD = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
}
_OF_OTHER_CLUSTERS = (
    "RAY_ADDRESS",
    "RAY_AUTH_TOKEN",
    "RAY_CLOUD_INSTANCE_ID",
    "RAY_GCS_SERVER_PORT",
    "RAY_JOB_CONFIG_JSON_ENV_VAR",
    "RAY_NODE_TYPE_NAME",
    "RAY_OVERRIDE_LABELS",
    "RAY_OVERRIDE_RESOURCES",
    "RAY_REDIS_ADDRESS",
)


@contextlib.contextmanager
def environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Set environment variables for a while. None unsets."""
    before = {name: os.environ.get(name) for name in changes}
    set_environment(changes)
    try:
        yield
    finally:
        set_environment(before)


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _credentials(folder: Path) -> dict[str, str]:
    return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(folder / "token")}


def _private_folder() -> Path:
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    if len(os.fsencode(parent)) > 50 or not os.path.isdir(parent):  # Socket paths must be short.
        parent = "/tmp"
    return Path(tempfile.mkdtemp(prefix="raytrain-", dir=parent)).absolute()


class LocalNode:
    """One node's processes. They start in the background; reading `id` waits for them."""

    def __init__(
        self,
        folder: Path,
        address: str | None,
        *,
        cpus: float = 1,
        gpus: int | None = 0,
        tpus: int | None = 0,
        resources: Mapping[str, float] | None = None,
        labels: Mapping[str, str] | None = None,
        env: Mapping[str, str] | None = None,
        prestart: int = 0,
        dashboard: bool = False,
        autoscaling: str | None = None,
    ) -> None:
        """`gpus` and `tpus` are declared to Ray, real or not. None finds the machine's own."""
        spec = {
            "parent": os.getpid(),
            "folder": str(folder),
            "address": address,
            "cpus": math.ceil(cpus),
            "gpus": gpus,
            "resources": {**({} if tpus is None else {"TPU": tpus}), **(resources or {})},
            "labels": dict(labels or {}),
            "prestart": prestart,
            "dashboard": dashboard,
            "autoscaling": autoscaling,
        }
        variables = {k: v for k, v in os.environ.items() if k not in _OF_OTHER_CLUSTERS}
        variables |= _NODE_SETTINGS | _credentials(folder)
        if prestart:  # Start them with the raylet, and keep them until they are needed.
            variables["RAY_enable_worker_prestart"] = "1"
            variables["RAY_num_workers_soft_limit"] = str(prestart)
        variables |= ({} if dashboard else _WITHOUT_DASHBOARD) | dict(env or {})
        self._log = folder / "nodes.log"
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "raytrain.cluster.local_node", json.dumps(spec)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=variables,
                bufsize=0,
                start_new_session=True,  # Ctrl-C is for the driver, which saves first.
            )

    @cached_property
    def details(self) -> dict[str, Any]:
        assert self._process.stdout is not None
        line = self._process.stdout.readline()
        reply = json.loads(line) if line else {"error": self._log_tail()}
        if "error" in reply:
            self.kill()
            raise RaytrainError(f"Ray did not start on this machine. {reply['error']}")
        for warning in reply["warnings"]:
            logger.warning(warning)
        return reply

    def _log_tail(self) -> str:
        return self._log.read_text()[-2000:] if self._log.exists() else "It was ended."

    @property
    def id(self) -> str:
        """Ray's id of the node."""
        return self.details["id"]

    @property
    def pid(self) -> int:
        """The process that all of the node's processes descend from."""
        return self._process.pid

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def _send(self, command: object) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError, ValueError):  # It has ended already.
            self._process.stdin.write(f"{command}\n".encode())

    def drain(self, seconds: float) -> None:
        self._send(seconds)

    def kill(self, *, wait: bool = True, spare_rescuers: bool = False) -> None:
        self._send("close" if spare_rescuers else "kill")
        if wait:
            self._process.wait()
            for pipe in (self._process.stdin, self._process.stdout):
                assert pipe is not None
                pipe.close()


def slice_nodes(accelerator_type: str, topology: str, name: str) -> list[dict[str, Any]]:
    """Options for nodes to which Ray gives the resources and labels of one TPU slice's hosts."""
    shape = tpu_slice(accelerator_type, topology)
    identity = {
        "TPU_NAME": name,
        "TPU_ACCELERATOR_TYPE": shape.pod_type,
        "TPU_TOPOLOGY": shape.topology,
    }
    return [
        {"tpus": shape.chips_per_host, "env": {**identity, "TPU_WORKER_ID": str(index)}}
        for index in range(shape.hosts)
    ]


class LocalCluster:
    """A head node, by default with no CPUs, and the nodes that are added to it.

    Inside `with`, this process and its children have the cluster's token, so
    `launch(config, address=cluster.address)` works. `dashboard=True` adds what `ray job submit`
    and Ray's metrics need. Other options are those of `LocalNode`, for the head.
    """

    def __init__(self, *, cpus: float = 0, dashboard: bool = False, **head: Any) -> None:
        self.folder = _private_folder()
        (self.folder / "token").write_text(secrets.token_hex(32))
        self.credentials = _credentials(self.folder)
        """Environment variables that let another process join."""
        self._dashboard = dashboard
        self._exit = contextlib.ExitStack()
        self.head = LocalNode(self.folder, None, cpus=cpus, dashboard=dashboard, **head)
        self.nodes: list[LocalNode] = []
        """The nodes that were added and not killed."""

    @property
    def address(self) -> str:
        return self.head.details["address"]

    def add_nodes(self, options: list[dict[str, Any]]) -> list[LocalNode]:
        """Start nodes side by side, each with the options of `LocalNode`, and wait for them."""
        nodes = [
            LocalNode(self.folder, self.address, dashboard=self._dashboard, **each)
            for each in options
        ]
        self.nodes += nodes
        for node in nodes:
            assert node.id
        return nodes

    def add_node(self, **options: Any) -> LocalNode:
        """Add a node, by default with one CPU."""
        return self.add_nodes([options])[0]

    def kill_node(self, node: LocalNode | str) -> None:
        """Kill every process of a node (or node id) at once, as when its machine loses power."""
        found = self._find(node)
        found.kill()
        self.nodes.remove(found)

    def drain_node(self, node: LocalNode | str, seconds: float = 30) -> None:
        """Give notice as a cloud does, and kill the node when the time is up."""
        self._find(node).drain(seconds)

    def _find(self, node: LocalNode | str) -> LocalNode:
        return {each.id: each for each in self.nodes}[node] if isinstance(node, str) else node

    def close(self) -> None:
        for node in self.nodes:
            node.kill(wait=False, spare_rescuers=True)
        for node in [*self.nodes, self.head]:
            node.kill(spare_rescuers=True)
        self.nodes = []
        self._exit.close()

    def __enter__(self) -> Self:
        changes = {**dict.fromkeys(_OF_OTHER_CLUSTERS), **self.credentials}
        self._exit.enter_context(environment(changes))
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
