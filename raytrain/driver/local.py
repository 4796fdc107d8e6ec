"""Runs the loop in this process, without Ray: for debuggers and single accelerators."""

import os
import sys
import threading
import time
from typing import Any

from raytrain.config.cluster import requested_accelerator
from raytrain.config.root import Config
from raytrain.driver.local_output import as_rank_0
from raytrain.errors import ConfigError, RunFailed
from raytrain.host.devices import set_environment, with_xla_flags
from raytrain.protocol import messages
from raytrain.protocol.link import Link
from raytrain.protocol.messages import EngineMessage, Outcome, Ready, SlowRanks
from raytrain.run.checkpoints import checkpoints_location
from raytrain.session.session import Session
from raytrain.storage.preflight import check_probe, remove_probe, write_probe

POLL_SECONDS = 0.05


def start_devices(config: Config) -> list[Any]:
    """This machine's accelerators. On CPUs, one virtual device for each that the job would have."""
    os.environ.update(config.cluster.env)
    present = os.environ.get("XLA_FLAGS", "").split()
    flags = [flag for flag in config.trainer.cudnn.xla_flags() if flag not in present]
    set_environment(with_xla_flags({}, flags))
    import jax

    cluster, wanted = config.cluster, requested_accelerator(config.cluster)
    count = cluster.hosts * (cluster.known_devices_per_host or 1)
    try:
        if wanted in ("cpu", "auto") and count > max(jax.config.values["jax_num_cpu_devices"], 1):
            jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError:
        pass  # The backend has started, and may have enough.
    try:
        devices = jax.devices(None if wanted == "auto" else wanted)
    except RuntimeError as error:
        raise ConfigError(
            f"The job asks for {wanted.upper()}s, and JAX finds none here: {error} "
            "To train without them, set cluster.accelerator=cpu."
        ) from None
    if devices[0].platform != "cpu":
        return devices[: cluster.devices_per_host]
    if len(devices) < count:
        raise ConfigError(
            f"The job needs {count} CPU devices, but JAX had already started with {len(devices)}. "
            f"Set JAX_NUM_CPU_DEVICES={count}, or make no JAX array while the job is imported."
        )
    return devices[:count]


def train_here(session: Session, resume: str | None) -> Outcome:
    config = session.config
    places = [checkpoints_location(config)]
    try:
        check_probe(places, write_probe(places), 0)
    finally:
        remove_probe(places)
    devices = start_devices(config)

    import jax

    from raytrain.engine.failures import describe_failure
    from raytrain.loop.attempt import train

    ready, over = threading.Event(), threading.Event()

    def send(message: EngineMessage) -> None:
        match message:
            case Ready(step, source, history):
                session.progress.restored(step, source, 1, history=history)
                ready.set()
            case messages.LoopEnded():
                pass  # There is no other rank to compare with.
            case SlowRanks():
                raise AssertionError(f"One process has no peers, but {message}.")
            case _:
                session.progress.take(message, 0, time.time())

    # The training thread learns of a lost lease as it moves from one phase to the next.
    stop_if_replaced = lambda phase, step: session.check_lease()  # noqa: E731
    link = Link(
        send=send,
        flush=session.flush,
        resume=resume,
        rescues=session.progress.rescue_folders,
        show_phase=stop_if_replaced,
    )

    def pass_on_orders() -> None:
        while not over.wait(POLL_SECONDS):
            if ready.is_set() and (orders := session.requests.take()):
                session.requests.agreed(step := link.gate.hold())
                link.gate.decide(step, orders)

    threading.Thread(target=pass_on_orders, name="orders", daemon=True).start()
    session.reporter.event("attempt", attempt=0, hosts=1, nodes=[link.node], cause="launch")
    try:
        with jax.default_device(devices[0]), as_rank_0(session):
            return train(config, link, devices)
    except Exception as error:
        failure = describe_failure(error)
        session.logs.add(0, failure.detail or failure.cause, is_fault=True)
        if failure.kind in ("invalid", "fatal"):
            raise
        step = session.incidents.step
        session.incidents.open(time.time(), step, **{**vars(failure), "rank": 0, "step": step})
        if sys.gettrace():  # A debugger wants the exception itself.
            raise
        session.reporter.console.print(failure.detail)
        name = type(error).__name__
        raise RunFailed(f"Rank 0 raised {name}. Its traceback is in the log.") from error
    finally:
        over.set()
