"""The keepers of a run on Ray: starts one on each host, and carries commands and messages."""

import contextlib
import dataclasses
import queue
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray

from raytrain.cluster.head import Head
from raytrain.cluster.placement import Pool
from raytrain.config.root import Config
from raytrain.errors import HeadLost
from raytrain.host.keeper import KeeperSettings
from raytrain.host.keeper_actor import KeeperActor
from raytrain.protocol.commands import AttemptPlan, Job, KeeperCommand
from raytrain.protocol.hosts import Host, Supply
from raytrain.protocol.messages import Envelope, HostLost

POLL_SECONDS = 0.5
POLLS_PER_SECOND = 500


def poll_period(hosts: int) -> float:
    """Seconds that one long poll of a keeper lasts: more with many hosts. A fault ends it early."""
    return max(POLL_SECONDS, hosts / POLLS_PER_SECOND)


@dataclass
class _Keeper:
    """The driver's handle on one keeper."""

    actor: Any
    deadline: float
    """By when it must answer, on the monotonic clock."""
    heard: float
    commands: int = 0


class RayFleet:
    """The keepers as Ray actors: a `membership.Fleet`.

    Any thread may `tell`. The other methods are for one thread.
    """

    def __init__(self, config: Config, job: Job) -> None:
        recovery, env = config.recovery, dict(config.cluster.env)
        self._recovery, self._shared_job = recovery, ray.put(job)
        self._settings = KeeperSettings(env, recovery.freeze_timeout, recovery.snapshot_memory)
        self._pool = Pool(config.cluster, spare_hosts=config.recovery.spare_hosts)
        self.can_exclude = not self._pool.is_private
        self._head, self._supply = Head(ray.get_runtime_context().gcs_address), Supply()
        self._keepers: dict[str, _Keeper] = {}
        self._gone: set[str] = set()
        self._inbox: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._last_look = time.monotonic()

    @property
    def unit_size(self) -> int:
        return self._pool.unit_size

    def supply(self) -> Supply:
        self._supply = supply = self._head.call(self._pool.poll) or self._supply
        ready = tuple(host for host in supply.ready if host.id not in self._gone)
        for host in ready:
            if host.id not in self._keepers:
                actor = self._head.call(partial(self._start_keeper, host))
                deadline = time.monotonic() + self._recovery.deadlines.start
                self._keepers[host.id] = _Keeper(actor, deadline, time.time())
                self._poll(host.id, 0)
        for host_id in self._keepers.keys() - {host.id for host in ready}:
            self._forget(host_id, "Its node, or another of its slice, has left the cluster.")
        return dataclasses.replace(supply, ready=ready)

    def _start_keeper(self, host: Host) -> Any:
        placed = KeeperActor.options(**self._pool.keeper_options(host))  # type: ignore[attr-defined]
        return placed.remote(host, self._shared_job, self._settings)

    def receive(self, timeout: float) -> Iterator[tuple[str, Envelope]]:
        for count in range(max(len(self._keepers), 16)):
            try:
                host_id, answer = self._inbox.get(timeout=0 if count else timeout)
            except queue.Empty:
                break
            if isinstance(answer, Envelope):
                yield host_id, answer
            elif host_id in self._keepers:
                for envelope in self._read_answer(host_id, *answer):
                    if isinstance(lost := envelope.message, HostLost):
                        self._lose(host_id, lost.cause, lost.kind, envelope.at)
                    else:
                        yield host_id, envelope
        self._notice_silence()

    def tell(self, host_id: str, *batch: KeeperCommand) -> None:
        with self._lock:
            if keeper := self._keepers.get(host_id):
                keeper.actor.command.remote(keeper.commands, *batch)
                keeper.commands += 1

    def share(self, plan: AttemptPlan) -> Any:
        return ray.put(plan)

    def drop(self, host_id: str, exclude_node: bool = False) -> None:
        self._head.call(partial(self._pool.drop, host_id, exclude_node))
        self._forget(host_id, "The run gave the host back.")

    def close(self) -> None:
        with contextlib.suppress(HeadLost):  # That must not hide how the run ended.
            for keeper in self._keepers.values():
                self._head.call(partial(ray.kill, keeper.actor))
            self._head.call(self._pool.close)
        self._head.close()

    def _poll(self, host_id: str, seconds: float) -> None:
        answer = self._keepers[host_id].actor.poll.remote(seconds)
        answer.future().add_done_callback(lambda f: self._inbox.put((host_id, (f, time.time()))))

    def _read_answer(self, host_id: str, future: Any, received: float) -> list[Envelope]:
        """The messages in a keeper's answer, on the driver's clock. Starts the next poll."""
        if error := future.exception():
            out_of_memory = isinstance(error, ray.exceptions.OutOfMemoryError)
            # Ray's indented lines only identify the actor.
            lines = (line for line in str(error).splitlines() if not line.startswith("\t"))
            reason = " ".join(" ".join(lines).split())[-300:]
            kind = "host_out_of_memory" if out_of_memory else "node_lost"
            self._lose(host_id, f"The host's keeper is gone: {reason}", kind, received)
            return []
        messages, their_clock = future.result()
        keeper = self._keepers[host_id]
        keeper.heard, period = received, poll_period(len(self._keepers))
        keeper.deadline = time.monotonic() + period + self._recovery.freeze_timeout + 1
        self._poll(host_id, period)
        return [m._replace(at=received - (their_clock - m.at)) for m in messages]

    def _notice_silence(self) -> None:
        now = time.monotonic()
        if (away := now - self._last_look) < POLL_SECONDS:
            return
        self._last_look = now
        for host_id, keeper in list(self._keepers.items()):
            if away > 4 * POLL_SECONDS:  # The driver itself was held up, and was not listening.
                keeper.deadline += away
            elif now > keeper.deadline:
                cause = f"The host has not answered for {time.time() - keeper.heard:.0f} s."
                self._lose(host_id, cause, "node_lost", keeper.heard)

    def _lose(self, host_id: str, cause: str, kind: str, at: float) -> None:
        self._head.call(partial(self._pool.drop, host_id))
        self._forget(host_id, cause, kind, at)

    def _forget(self, host_id: str, cause: str, kind: str = "node_lost", at: float = 0) -> None:
        with self._lock:
            keeper = self._keepers.pop(host_id, None)
        if keeper:
            self._gone.add(host_id)
            lost = Envelope(HostLost(kind, cause), None, at or time.time())
            self._inbox.put((host_id, lost))
            self._head.call(partial(ray.kill, keeper.actor))
