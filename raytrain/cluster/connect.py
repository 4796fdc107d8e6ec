"""Joins a Ray cluster, or starts a private one. Ray is imported while that one starts."""

import ipaddress
import logging
import math
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

from loguru import logger

from raytrain.accelerators import is_tpu_type, ray_accelerator_type
from raytrain.cluster.local_cluster import PRIVATE_LABEL, LocalCluster, environment
from raytrain.config.cluster import requested_accelerator
from raytrain.config.root import Config
from raytrain.errors import ConfigError
from raytrain.host.devices import installed_platform, missing_plugin

_GPU_MEMORY_SETTINGS = (
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
)


def _target(address: str | None) -> str | None:
    """The cluster to join, or None for a private one. `ray job submit` sets RAY_ADDRESS."""
    address = address or os.environ.get("RAY_ADDRESS")
    return None if not address or address == "local" else address


def check_local_or_address(local: bool, address: str | None) -> None:
    if local and address:
        raise ConfigError("--local runs without a cluster, so it cannot be used with --address.")


def prepare_environment(address: str | None) -> None:
    """Refuse an address that cannot work, before anything is imported, started or written."""
    target = _target(address)
    if target is None or target == "auto" or _is_connected():
        return
    name = f"The address '{target}'" if address else f"RAY_ADDRESS ('{target}')"
    if "://" in target:
        raise ConfigError(
            f"{name} is a dashboard or Ray Client address, but the driver has to run on a node of "
            "the cluster. From elsewhere, use: ray job submit --address http://HEAD:8265 -- "
            "raytrain COMMAND. To run on this machine, pass --address local."
        )
    try:
        parts = urlsplit(f"//{target}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise ConfigError(f"{name} must be HOST:PORT of the head node, 'auto' or 'local'.")
    try:
        socket.create_connection((host, port), timeout=10).close()
    except OSError as error:  # Ray would keep trying for many minutes.
        raise ConfigError(f"{name} does not answer ({error}). Is Ray running there?") from None


def check_devices_are_free(config: Config, address: str | None) -> None:
    """Refuse to start workers on this machine if this process has taken their accelerators."""
    if "jax" not in sys.modules or requested_accelerator(config.cluster) == "cpu":
        return
    from raytrain.jax_internals import started_accelerators

    if not (held := started_accelerators()):
        return
    message = (
        f"This process has computed with JAX on '{held[0]}', so it holds devices that workers on "
        "this machine need. Set JAX_PLATFORMS=cpu before JAX is imported (the workers still get "
        "the accelerators), use `raytrain launch`, or train in this process with local=True."
    )
    # Only one process can use a TPU. On a GPU, the first takes most of the memory by default.
    shares = "tpu" not in held and any(name in os.environ for name in _GPU_MEMORY_SETTINGS)
    if not (shares or _is_connected() or _target(address)):
        raise ConfigError(message)
    logger.warning(message)


@contextmanager
def connect(config: Config, address: str | None) -> Iterator[None]:
    """Connect to Ray for the block. With no cluster to join, start one that has the job's hosts."""
    with connect_to(address, lambda: private_cluster([config])):
        yield


@contextmanager
def connect_to(address: str | None, private: Callable[[], LocalCluster]) -> Iterator[bool]:
    """Connect to Ray for the length of the block, and restore the process afterwards.

    Yields whether the cluster is a private one, which ends with the block.
    """
    if _is_connected():
        _check_same_cluster(address)
        yield False
    elif target := _target(address):
        prepare_environment(address)
        with join(target):
            yield False
    else:
        with ExitStack() as afterwards, private() as cluster:
            from raytrain import ray_internals  # Imports Ray while the cluster starts.

            afterwards.callback(ray_internals.forget_token)
            with join(cluster.address, private=True):
                yield True


def _is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _check_same_cluster(address: str | None) -> None:
    current = sys.modules["ray"].get_runtime_context().gcs_address
    if address in (None, "auto", "local") or address.split(":")[-1] == current.split(":")[-1]:
        return
    raise ConfigError(
        f"This process is connected to the Ray cluster at {current}, not {address}. "
        "Call ray.shutdown() first, or pass no address."
    )


def _is_loopback(address: str) -> bool:
    host = urlsplit(f"//{address}").hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@contextmanager
def join(address: str, *, private: bool = False) -> Iterator[None]:
    """Join the cluster at `address` as a driver, with the token in the current environment."""
    import ray

    from raytrain import ray_internals

    with (
        ray_internals.settings(loopback=_is_loopback(address), private=private),
        environment({"PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT")}),  # Ray sets it.
    ):
        try:
            ray_internals.forget_token()
            _initialize(address)
            yield
        finally:
            ray.shutdown()


def _initialize(address: str) -> None:
    import ray

    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except ray.exceptions.AuthenticationError:
        raise ConfigError(
            f"The Ray cluster at {address} wants its token. Put it in RAY_AUTH_TOKEN, or its file "
            "in RAY_AUTH_TOKEN_PATH; if the cluster has none, set RAY_AUTH_MODE=disabled."
        ) from None
    except (ConnectionError, RuntimeError) as error:
        raise ConfigError(
            f"Could not join the Ray cluster at {address}: {error} The driver has to run on one "
            "of its nodes; from elsewhere, use `ray job submit`."
        ) from error
    finally:  # Ray installs a handler that exits without saving.
        if on_sigterm is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)


def cpus_needed(config: Config) -> int:
    """The CPUs that a private cluster must declare for one run."""
    hosts = config.cluster.hosts + config.recovery.spare_hosts
    return math.ceil(hosts * max(config.cluster.cpus_per_host, 1))


def private_cluster(configs: Sequence[Config], cpus: int = 0) -> LocalCluster:
    """One node, with room for any one of these jobs, and with at least `cpus`."""
    wanted = {requested_accelerator(config.cluster) for config in configs}
    for kind in wanted & {"gpu", "tpu"}:
        if not installed_platform(kind):
            raise ConfigError(
                f"The job asks for {kind.upper()}s, and no Ray cluster was given. "
                f"{missing_plugin(kind)} Or pass --address, or set cluster.accelerator=cpu."
            )
    gpus, tpus = (
        None if wanted & {kind, "auto"} and installed_platform(kind) else 0
        for kind in ("gpu", "tpu")
    )
    # Ray learns a TPU's generation from the metadata server, which a private cluster never asks.
    types = filter(None, (config.cluster.accelerator_type for config in configs))
    resources = {f"accelerator_type:{ray_accelerator_type(t)}": 1 for t in types if is_tpu_type(t)}
    cpus = max(cpus, *map(cpus_needed, configs))
    return LocalCluster(
        cpus=cpus,
        gpus=gpus,
        tpus=tpus,
        resources=resources,
        labels={PRIVATE_LABEL: "true"},
        prestart=2 * configs[0].cluster.hosts,  # Each host's keeper and first worker.
    )
