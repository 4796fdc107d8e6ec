"""What joining and watching a cluster needs from Ray, and Ray has no public name for.

Any release of Ray may drop such a name. Each function here then warns once, and the run goes on
without that one feature. Starting a private cluster's nodes is the job of `local_node`.
"""

import functools
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any, ParamSpec, TypeVar

import ray
from loguru import logger

_P = ParamSpec("_P")
_T = TypeVar("_T")


@functools.cache
def _warn(loss: str, missing: str) -> None:
    logger.warning(f"With Ray {ray.__version__}, {loss} ({missing}).")


def _optional(
    loss: str, fallback: Callable[[], Any] = lambda: None
) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
    """If Ray lacks a name that the function uses, say what is lost and return `fallback()`."""

    def decorate(function: Callable[_P, _T]) -> Callable[_P, _T]:
        @functools.wraps(function)
        def guarded(*args: _P.args, **kwargs: _P.kwargs) -> _T:
            try:
                return function(*args, **kwargs)
            except (ImportError, AttributeError) as error:
                _warn(loss, str(error))
                return fallback()

        return guarded

    return decorate


def _private(module: str) -> Any:
    return import_module(f"ray.{module}")


def _gcs_client() -> Any:
    return _private("_private.worker").global_worker.gcs_client


def _turn_off(stack: ExitStack, module: str, name: str) -> None:
    """Set a flag in one of Ray's modules to False until `stack` is closed."""
    owner = _private(module)
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, False)


@contextmanager
def settings(*, loopback: bool, private: bool) -> Iterator[None]:
    """A context that overrides settings which Ray read from the environment when imported."""
    with ExitStack() as stack:
        # Even with log_to_driver=False, Ray prints a paragraph for every worker and node that dies.
        quiet = _optional("Ray's own messages are not kept off the console")(_turn_off)
        quiet(stack, "_private.worker", "_worker_logs_enabled")
        if loopback:
            keep = _optional("127.0.0.1 may be replaced by the machine's own address")(_turn_off)
            keep(stack, "_private.ray_constants", "ENABLE_RAY_CLUSTER")
        if private:
            share = _optional("each worker under `uv run` builds its own environment")(_turn_off)
            share(stack, "_private.ray_constants", "RAY_ENABLE_UV_RUN_RUNTIME_ENV")
        yield


@_optional("one process cannot join clusters with different tokens")
def forget_token() -> None:
    """Make Ray read its authentication mode and token from the environment again."""
    _private("_raylet").Config.initialize("")
    _private("_raylet").AuthenticationTokenLoader.instance().reset_cache()


@_optional("a cloud's notice cannot be passed on, so a preemption is handled as a lost node")
def drain_node(address: str, node_id: str, seconds: float, why: str) -> None:
    """Tell the cluster that a node will be taken away."""
    deadline = int((time.time() + seconds) * 1000)
    reason = _private("core.generated.autoscaler_pb2").DrainNodeReason.DRAIN_NODE_REASON_PREEMPTION
    _private("_raylet").GcsClient(address=address).drain_node(node_id, reason, why, deadline)


@_optional("a node's notice goes unseen, so a preemption is handled as a lost node", dict)
def draining_nodes() -> dict[str, float]:
    """The nodes that have been given notice, with their deadline in epoch seconds, or 0."""
    notices = _private("_private.state").state.get_draining_nodes()
    return {node: millis / 1000 for node, millis in notices.items()}


@_optional(
    "nodes that others use are taken to be free, and waited for",
    lambda: {node["NodeID"]: node["Resources"] for node in ray.nodes()},
)
def free_resources() -> dict[str, dict[str, float]]:
    """What is not reserved on each node. It lags by a fraction of a second."""
    return _private("_private.state").available_resources_per_node()


@_optional("the autoscaler is taken to be version 2", lambda: True)
def _is_autoscaler_v2() -> bool:
    is_v2 = _private("autoscaler.v2.utils").is_autoscaler_v2
    return is_v2(fetch_from_server=True, gcs_client=_gcs_client())


def autoscaler_counts_pods() -> bool:
    """Whether each host of a TPU slice is a node of its own to the autoscaler, as on KubeRay."""
    # The operator sets this in every Ray container, and Ray knows KubeRay by it too.
    return "RAY_USAGE_STATS_KUBERAY_IN_USE" in os.environ and _is_autoscaler_v2()


@_optional("a run waits for hosts even on a cluster that cannot grow")
def has_autoscaler() -> bool | None:
    """Whether demand can bring up nodes. None until the cluster's monitor has said."""
    client = _gcs_client()
    nodes = _private("autoscaler.v2.sdk").get_cluster_resource_state(client).node_states
    launched = any(node.instance_id for node in nodes)
    if _is_autoscaler_v2():
        return launched
    key = _private("_private.ray_constants").DEBUG_AUTOSCALING_STATUS
    status = client.internal_kv_get(key.encode(), None)
    report = json.loads(status).get("autoscaler_report") if status else None
    if report and (node_types := report["node_type_mapping"].values()):
        # A monitor that only watches makes up a type for each node.
        made_up = {f"node_{node['NodeID']}" for node in ray.nodes()}
        return not made_up.issuperset(node_types)
    has_monitor = client.internal_kv_get(b"AutoscalerMetricsAddress", None)
    return None if has_monitor or launched else False


@_optional("a run cannot say whether the autoscaler has given up", bool)
def autoscaler_has_given_up(group_ids: list[str]) -> bool:
    """Whether the autoscaler finds no way to place one of these groups. Only version 2 tells."""
    message = _private("core.generated.autoscaler_pb2").GetClusterStatusReply
    state = message.FromString(_gcs_client().get_cluster_status()).autoscaling_state
    refused = state.infeasible_gang_resource_requests
    return any(group_id in request.details for request in refused for group_id in group_ids)


@_optional("the workers' sockets and output go to the temporary folder", tempfile.gettempdir)
def session_folder() -> str:
    """This node's folder for the logs and sockets of the Ray that runs on it."""
    return _private("_private.worker")._global_node.get_session_dir_path()


@_optional("a worker does not wait for the TPU chips of the one before it")
def wait_for_tpu_vfio_ready(seconds: float) -> None:
    """Return when no other process holds this node's TPU chips."""
    _private("_private.accelerators.tpu").wait_for_tpu_vfio_ready(seconds)
