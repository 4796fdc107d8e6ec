"""The process behind one node of a LocalCluster.

It starts Ray's processes, prints one line of JSON, and reads commands from stdin. When that closes,
or its parent dies, it kills everything below it but a rescuer at work. It is also the adapter for
Ray's private `Node`: `ray start` cannot leave out the processes that a private cluster has no use
for, which take longer to start than all the rest, and of which one asks the cloud's metadata server
where it runs.
"""

import contextlib
import ctypes
import json
import os
import random
import select
import shutil
import signal
import site
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from raytrain.host import rescuer
from raytrain.host.vitals import is_gone

_PR_SET_CHILD_SUBREAPER = 36
_RESCUER_SECONDS = 2.0
"""How long an ending node waits for its rescuers. One that takes longer ends by itself."""
_AGENT_PORTS = (
    "metrics_agent_port",
    "metrics_export_port",
    "dashboard_agent_listen_port",
    "runtime_env_agent_port",
)


def _free_ports(count: int) -> list[int]:
    """Ports below the range that the kernel hands out, so that nothing takes them by chance."""
    ports: list[int] = []
    for port in random.sample(range(20000, 32000), 500):
        with socket.socket() as trial, contextlib.suppress(OSError):
            trial.bind(("127.0.0.1", port))
            ports.append(port)
        if len(ports) == count:
            break
    return ports


def _trim_raylet(*, prestart: int, agent: bool) -> Callable[..., None]:
    """Patch Ray to skip its idle worker for every CPU, and the agent that only a dashboard needs.

    Returns the function with which an agent tells the raylet its port.
    """
    from ray._private import services
    from ray._raylet import persist_port  # type: ignore[attr-defined]

    flags = {"--num_prestart_python_workers": str(prestart)}
    if not agent:  # The raylet insists on a process, and adds arguments to it.
        flags["--dashboard_agent_command"] = f'sh -c "exec sleep {2**31 - 1}" agent'
    start = services.start_ray_process

    def start_trimmed(command: list[str], *args: Any, **kwargs: Any) -> Any:
        names = [word.partition("=")[0] for word in command]
        pairs = zip(names, command, strict=True)
        return start([f"{n}={flags[n]}" if n in flags else w for n, w in pairs], *args, **kwargs)

    services.start_ray_process = start_trimmed
    return persist_port


def _start(spec: dict[str, Any], warnings: list[str]) -> Any:
    from ray._private.accelerators import tpu
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    folder, head, dashboard = Path(spec["folder"]), spec["address"] is None, spec["dashboard"]
    try:
        persist_port = _trim_raylet(prestart=spec["prestart"], agent=dashboard)
    except (ImportError, AttributeError) as error:
        persist_port = None
        warnings.append(f"With this Ray, a private cluster starts more slowly ({error}).")

    class PrivateNode(Node):
        def start_api_server(self, **options: Any) -> None:
            if not dashboard:
                return
            # The dashboard asks the metadata server, unless its home says how it was launched.
            (folder / "ray_bootstrap_config.yaml").write_text("cluster_name: local\n")
            before = dict(os.environ)
            os.environ.update(HOME=str(folder), PYTHONUSERBASE=site.getuserbase())
            super().start_api_server(**options)
            os.environ.clear()
            os.environ.update(before)

        def start_raylet(self, *args: Any, **kwargs: Any) -> None:
            # The raylet waits until its agents have written their ports. Only the head's agent,
            # to which jobs are sent, is worth the wait.
            if persist_port and not (head and dashboard):
                for name, port in agent_ports.items():
                    persist_port(self.get_session_dir_path(), self.node_id, name, port)
            super().start_raylet(*args, **kwargs)

    tpu._get_tpu_metadata = lambda key: None
    gcs_port, dashboard_port, *ports = _free_ports(2 + len(_AGENT_PORTS))
    agent_ports = dict(zip(_AGENT_PORTS, ports, strict=True))
    if persist_port and not dashboard:
        agent_ports["metrics_agent_port"] = -1  # Ray's own sign that there is no agent.
    options: dict[str, Any] = dict(agent_ports)
    if head:
        options.update(
            include_dashboard=dashboard,
            dashboard_port=dashboard_port,
            no_monitor=spec["autoscaling"] is None,
            autoscaling_config=spec["autoscaling"],
            session_name="session",
        )
        if spec["autoscaling"]:
            options["gcs_server_port"] = gcs_port
            address = f"127.0.0.1:{gcs_port}"
            os.environ["RAYTRAIN_LOCAL_CLUSTER"] = json.dumps([spec["folder"], address])
    parameters = RayParams(
        gcs_address=spec["address"],
        node_ip_address="127.0.0.1",
        num_cpus=spec["cpus"],
        num_gpus=spec["gpus"],
        resources=spec["resources"],
        labels=spec["labels"],
        temp_dir=str(folder),
        raylet_socket_name=str(folder / f"raylet.{os.getpid()}"),
        plasma_store_socket_name=str(folder / f"store.{os.getpid()}"),
        include_log_monitor=False,  # type: ignore[arg-type]
        **options,
    )
    return PrivateNode(parameters, head=head, shutdown_at_exit=False, ray_init_cluster=head)


def _living() -> list[psutil.Process]:
    return [each for each in psutil.Process().children(recursive=True) if not is_gone(each)]


def _is_rescuer(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return rescuer.MODULE in process.cmdline()
    return False


def _end(spec: dict[str, Any], loses_power: bool) -> None:
    """Kill the node, and unless it `loses_power`, spare its rescuers.

    Every process is stopped before any is killed, so that none reports another's death.
    """
    while processes := [each for each in _living() if loses_power or not _is_rescuer(each)]:
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)
        time.sleep(0.01)
    deadline = time.monotonic() + _RESCUER_SECONDS
    while _living() and time.monotonic() < deadline:
        time.sleep(0.01)
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    if spec["address"] is None and not os.environ.get("RAYTRAIN_KEEP_RAY_LOGS"):
        shutil.rmtree(spec["folder"], ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)  # With whatever the main thread has just started.


def _read_commands(spec: dict[str, Any], started: list[Any], deadline: list[float]) -> None:
    """A number on stdin drains the node for that many seconds. Anything else ends it."""
    command = b""
    try:
        # A fork of the parent may keep the pipe open, so the parent is watched as well.
        while os.getppid() == spec["parent"] and time.monotonic() < deadline[0]:
            if select.select([0], [], [], 0.2)[0]:
                seconds = float(command := os.read(0, 64))
                from raytrain.ray_internals import drain_node

                node = started[0]
                drain_node(node.gcs_address, node.node_id, seconds, "a simulated preemption")
                deadline[0] = min(deadline[0], time.monotonic() + seconds)
    except ValueError:
        pass
    finally:
        is_preempted = 0 < deadline[0] <= time.monotonic()
        _end(spec, loses_power=b"kill" in command or is_preempted)


def main() -> None:
    spec = json.loads(sys.argv[1])
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    if sys.platform == "linux":  # A worker whose raylet died stays below this process.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    started: list[Any] = []
    deadline = [float("inf")]
    signal.signal(signal.SIGTERM, lambda *_: deadline.__setitem__(0, 0))
    watcher = threading.Thread(target=_read_commands, args=(spec, started, deadline))
    watcher.start()
    warnings: list[str] = []
    try:
        node = _start(spec, warnings)
        started.append(node)
        reply = {"id": node.node_id, "address": node.gcs_address, "dashboard": node.webui_url}
    except ImportError as error:
        reply = {"error": f"{error}. Use `ray start --head` and --address auto, or --local."}
    except Exception as error:
        reply = {"error": f"{type(error).__name__}: {error}"}
    with contextlib.suppress(BrokenPipeError):
        print(json.dumps({**reply, "warnings": warnings}), file=answer, flush=True)
    watcher.join()  # The kernel ends Ray's processes when the thread that started them ends.


if __name__ == "__main__":
    main()
