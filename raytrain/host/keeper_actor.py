"""The Ray actor that holds a host's resources and runs its keeper."""

import socket
import threading
import time
from urllib.parse import SplitResult, urlsplit

import ray

from raytrain.clock import in_background
from raytrain.host.devices import worker_environment
from raytrain.host.fork_server import ForkServer
from raytrain.host.keeper import Keeper, KeeperSettings
from raytrain.host.process import WorkerProcess
from raytrain.host.rescuer import RescuerProcess
from raytrain.host.snapshot_service import SnapshotService
from raytrain.protocol.commands import Job, KeeperCommand
from raytrain.protocol.hosts import Host
from raytrain.protocol.messages import Envelope
from raytrain.snapshot.buffers import Buffer, descriptors_of
from raytrain.snapshot.memory import BUFFERS
from raytrain.snapshot.network import PartServer, RemotePart
from raytrain.snapshot.store import SnapshotStore

ORPHAN_SECONDS = 20.0
"""Seconds without the driver or Ray's head, after which a keeper rescues its snapshot unasked.
Ray itself ends the node after 60."""


@ray.remote(concurrency_groups={"commands": 1, "polls": 1})  # type: ignore[call-overload]
class KeeperActor:
    """Connects a `Keeper` to Ray. The driver calls `command` and `poll`."""

    def __init__(self, host: Host, job: Job, settings: KeeperSettings) -> None:
        self._urgent, self._polled = threading.Event(), time.monotonic()
        store = SnapshotStore([Buffer() for _ in range(BUFFERS)])
        shared, environment = descriptors_of(store.buffers), worker_environment(host, settings.env)
        snapshots = SnapshotService(
            store,
            PartServer(store, host.address, job.secret).address,
            lambda address, snapshot, rank: RemotePart(address, job.secret, snapshot, rank),
            RescuerProcess(job.rescue, shared, settings.env, job.directory) if job.rescue else None,
        )
        forks = ForkServer(environment, job.sweep)
        if job.sweep:
            forks.start()
        self._keeper = Keeper(
            host,
            job,
            settings,
            lambda keeper: WorkerProcess(environment, shared, forks, keeper),
            self._urgent.set,
            snapshots,
            forks.start,
        )
        if job.rescue:
            head = ray.get_runtime_context().gcs_address
            in_background(lambda: self._watch_head(head))

    @ray.method(concurrency_group="commands")
    def command(self, number: int, *batch: KeeperCommand) -> None:
        self._keeper.obey(number, *batch)

    @ray.method(concurrency_group="polls")
    def poll(self, seconds: float) -> tuple[list[Envelope], float]:
        """The messages of the next `seconds`, or up to an urgent one, and this machine's clock."""
        self._urgent.wait(seconds)
        self._urgent.clear()
        self._polled = time.monotonic()
        return self._keeper.collect(), self._polled

    def _watch_head(self, address: str) -> None:
        """Rescue the snapshot once both the driver and Ray's head are gone.

        Ray ends a dead driver's actors, unless the head has died with it, as on one machine.
        """
        head, answered = urlsplit(f"//{address}"), time.monotonic()
        while (now := time.monotonic()) - answered < ORPHAN_SECONDS or not _is_dead(head):
            time.sleep(ORPHAN_SECONDS / 4)
            if now - self._polled < ORPHAN_SECONDS / 4 or not _is_dead(head):
                answered = now
        self._keeper.give_up()


def _is_dead(head: SplitResult) -> bool:
    try:
        socket.create_connection((head.hostname, head.port or 0), ORPHAN_SECONDS / 4).close()
    except OSError:
        return True
    return False
