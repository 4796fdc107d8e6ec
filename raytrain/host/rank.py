"""One rank's attempt on Ray: connects to the others, loads the job, and runs the loop."""

import contextlib
import gc
import importlib
import os
import pickle
from collections.abc import Callable, Sequence
from functools import partial

import jax

from raytrain.engine.allocator import keep_scratch_memory
from raytrain.engine.failures import describe_failure
from raytrain.host import collectives
from raytrain.host.channel import Channel
from raytrain.host.devices import set_environment, wait_for_devices, with_xla_flags
from raytrain.host.output import forward_output
from raytrain.host.phase_page import PhasePage
from raytrain.host.snapshot_transport import KeeperSink, keepers_source
from raytrain.loop.attempt import train
from raytrain.protocol.commands import Assignment
from raytrain.protocol.link import Link
from raytrain.protocol.messages import StorageWait
from raytrain.run.checkpoints import checkpoints_location
from raytrain.run.leases import written_folders
from raytrain.snapshot.buffers import Buffer
from raytrain.storage import fence, outages
from raytrain.storage.location import Location
from raytrain.storage.preflight import check_probe

# What a restart or its first save would otherwise import. None of it starts a backend.
_LATER_IMPORTS = (
    "raytrain.host.keeper_actor",
    "raytrain.jobfile.bundle",
    "raytrain.checkpoint.writer",
    "grain",
)


def warm_up(has_time: Callable[[], bool]) -> None:
    for module in _LATER_IMPORTS:
        if has_time():
            importlib.import_module(module)


def run(
    channel: Channel, page: PhasePage, assignment: Assignment, buffers: Sequence[Buffer]
) -> None:
    """Train, and tell the keeper how the attempt ended, whether well or not."""
    job, plan, start, send = assignment.job, assignment.plan, assignment.start, channel.send
    # The driver does the retrying. `retry` only stops the rank's deadlines while it waits.
    flush = partial(outages.retry, channel.flush, "write the run's records")
    confirm = partial(outages.retry, lambda: channel.flush(False), "confirm the run's lease")
    resources = contextlib.ExitStack()
    try:
        forward_output(send, start.rank)
        _start_jax(page, assignment)
        page.show("setup", 0)
        # Only now: importing or unpickling the user's code may start a backend.
        with contextlib.suppress(OSError):
            os.chdir(job.directory)
        pickle.loads(job.code).install()
        config = pickle.loads(job.config)
        timeout = config.recovery.storage_timeout
        resources.enter_context(outages.OutagePolicy(timeout, lambda why: send(StorageWait(why))))
        # Never taken down: a thread may write until the process is killed.
        folders = [folder.url for folder in written_folders(config)]
        fence.Fence(folders, fence.reusing_grants(confirm)).put_up()
        if start.check_storage:
            places = [Location(config.job.run_dir), checkpoints_location(config)]
            check_probe(places, job.probe, start.rank)
        link = Link(
            send=send,
            flush=flush,
            rank=start.rank,
            world_size=plan.world_size,
            hosts=plan.world_size,
            node=assignment.host.address,
            gate=channel.gate,
            show_phase=page.show,
            resume=job.resume,
            is_restart=plan.is_restart,
            failed_step=plan.failed_step,
            executables=plan.executables,
            snapshot_source=keepers_source(assignment, buffers),
            rescues=plan.rescues,
            snapshot_sink=KeeperSink(channel, buffers) if plan.snapshot_interval else None,
            snapshot_room=assignment.snapshot_room,
            snapshot_interval=plan.snapshot_interval or 1,
            offer_salvage=channel.offer_salvage,
            store_history=channel.flush,
        )
        outcome = train(config, link, jax.devices())
        gc.collect()  # Closes the files that callbacks left open; the process will be killed.
        page.show("done", outcome.step)
        send(outcome)
    except BaseException as error:
        send(describe_failure(error))
    finally:
        resources.close()


def _start_jax(page: PhasePage, assignment: Assignment) -> None:
    job, host, plan, start = assignment.job, assignment.host, assignment.plan, assignment.start
    set_environment(with_xla_flags(start.environment, job.xla_flags))
    wait_for_devices(host, has_trained=plan.is_restart)
    page.show("connect", 0)
    collectives.initialize(
        plan.coordinator, plan.world_size, start.rank, host.address, assignment.relay
    )
    if jax.devices()[0].platform == "cpu":
        keep_scratch_memory()
