"""Starts `jax.distributed`, with every listener bound to the node's own address."""

import contextlib
import os
import socket
import time
from collections.abc import Iterator

import jax
from jax.extend.backend import register_backend_factory

from raytrain.jax_internals import cpu_client_factory

# The watchdog has the deadlines, and knows whom to blame. JAX's own must not fire first.
_TIMEOUT_SECONDS = 24 * 3600


def initialize(
    coordinator: tuple[str, int],
    world_size: int,
    rank: int,
    address: str,
    relay: tuple[str, int] | None = None,
) -> None:
    # The preemption service would swallow SIGTERM. With a shared compilation cache, a rank that
    # finds a program while another compiles it deadlocks; stored executables do that job.
    jax.config.update("jax_enable_preemption_service", False)
    jax.config.update("jax_enable_compilation_cache", world_size == 1)
    if rank:
        _await_listener(coordinator)
    host, port = relay or coordinator
    where = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    jax.distributed.initialize(
        where,
        world_size,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=where,
        initialization_timeout=_TIMEOUT_SECONDS,
        heartbeat_timeout_seconds=_TIMEOUT_SECONDS,
    )
    if make_client := cpu_client_factory(address):
        factory = new_threads_wait_their_turn()(make_client)
        register_backend_factory("cpu", factory, priority=0, fail_quietly=False)


def _await_listener(coordinator: tuple[str, int]) -> None:
    """Wait until the coordinator listens: JAX backs off for a second if it connects too early."""
    while True:
        with contextlib.suppress(OSError), socket.create_connection(coordinator, timeout=5):
            return
        time.sleep(0.005)


@contextlib.contextmanager
def new_threads_wait_their_turn() -> Iterator[None]:
    """Threads that start in this block do not preempt another when they wake. Linux only.

    Gloo's event thread spins until it gets a lock that the sending thread holds. Where no processor
    is idle it wakes by preempting that very thread, and then spins for a whole time slice.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):
            before = os.sched_getscheduler(0), os.sched_getparam(0)
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            stack.callback(os.sched_setscheduler, 0, *before)
        yield
