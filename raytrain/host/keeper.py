"""The keeper: holds a host's snapshots, and starts, watches and kills its workers.

It never imports JAX, so nothing that happens in training can take it down. `keeper_actor.py`
connects it to Ray.
"""

import dataclasses
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, assert_never

from raytrain.clock import Clock
from raytrain.host import vitals
from raytrain.host.relay import CoordinatorRelay
from raytrain.host.snapshot_service import SnapshotService
from raytrain.protocol import commands, messages
from raytrain.protocol.hosts import Host
from raytrain.protocol.messages import Envelope, Failure
from raytrain.protocol.snapshots import Address
from raytrain.snapshot import memory

if TYPE_CHECKING:
    from raytrain.host.process import WorkerProcess

# These wait for the driver's next poll. Any other message ends that poll at once.
_ROUTINE = (
    *(messages.StepsDone, messages.Metrics, messages.Printed),
    *(messages.ExecutableStored, messages.Progress, messages.Timings, messages.SnapshotStored),
)


@dataclasses.dataclass(frozen=True)
class KeeperSettings:
    """The little that a keeper needs of the config, which it never loads."""

    env: dict[str, str]
    freeze_timeout: float
    snapshot_memory: int | None


def find_port(address: str, pinned: int | None) -> messages.PortFound | Failure:
    """A free port on `address`, which is the `pinned` one if that is given."""
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, bool(pinned))
        try:
            listener.bind((address, pinned or 0))
        except OSError as error:
            cause = f"Cannot listen on {address} ({error.strerror})."
            if pinned:
                cause = (
                    f"cluster.coordinator_port: port {pinned} on {address} cannot "
                    f"be used ({error.strerror}). Free it, choose another, or leave it unset."
                )
            return Failure("invalid", cause)
        return messages.PortFound(listener.getsockname()[1])


@dataclasses.dataclass
class Keeper:
    """Carries out the driver's commands on one host, and collects the messages for it.

    One thread calls `obey` and another `collect`. Each worker's thread calls `hear`.
    """

    host: Host
    job: commands.Job
    settings: KeeperSettings
    start_process: Callable[["Keeper"], "WorkerProcess"]
    on_urgent: Callable[[], None]
    """Called when there is a message that should not wait for the next poll."""
    snapshots: SnapshotService
    start_fork_server: Callable[[], None] = lambda: None
    clock: Clock = time
    find_port: Callable[[str, int | None], messages.PortFound | Failure] = find_port
    open_relay: Callable[[Address], CoordinatorRelay] = CoordinatorRelay

    def __post_init__(self) -> None:
        self._worker: WorkerProcess | None = None
        self._standby: WorkerProcess | None = None
        self._plan: commands.AttemptPlan | None = None
        self._relay: CoordinatorRelay | None = None
        self._outbox: list[Envelope] = []
        self._early: dict[int, tuple[commands.KeeperCommand, ...]] = {}
        self._next_number = 0
        self._watching = threading.Lock()
        self.snapshots.post = self._post
        self._start_standby()

    def obey(self, number: int, *batch: commands.KeeperCommand) -> None:
        """Carry out batches of commands by their numbers, since Ray keeps no order among them."""
        self._early[number] = batch
        while self._next_number in self._early:
            self._next_number += 1
            for command in self._early.pop(self._next_number - 1):
                try:
                    self._carry_out(command)
                except Exception as error:
                    cause = f"The keeper failed in {type(command).__name__}: {error!r}"
                    self._post(messages.HostLost("crash", cause), None)

    def _carry_out(self, command: commands.KeeperCommand) -> None:
        worker = self._worker
        match command:
            case commands.StartStandby():
                if self._plan:  # The first worker starts sooner without.
                    self.start_fork_server()
                self._start_standby()
            case commands.FindPort(attempt, pinned):
                self._post(self.find_port(self.host.address, pinned), attempt)
            case commands.AttemptPlan():
                self._plan = command
            case commands.StartRank():
                self._start_rank(command)
            case commands.CopySnapshot():
                self.snapshots.copy(command)
            case commands.CommitSnapshot(snapshot):
                self.snapshots.store.finish_copying(snapshot)
            case commands.Rescue():
                self.snapshots.rescue(command)
            case commands.Halt(attempt):
                self._post(self._halt(command), attempt)
            case commands.Hold() | commands.Decide():
                if worker:
                    worker.send(command)
            case commands.Flushed(attempt):
                if worker and worker.attempt == attempt:
                    worker.send(command)
            case _:
                assert_never(command)

    def _start_standby(self) -> "WorkerProcess":
        if self._standby and self._standby.ended.is_set():
            self._standby.close()
            self._standby = None
        self._standby = self._standby or self.start_process(self)
        return self._standby

    def _start_rank(self, start: commands.StartRank) -> None:
        assert self._plan and self._worker is None, "The last worker still has the devices."
        plan = self._plan
        free = vitals.memory_limit() + self.snapshots.store.size
        room = self.settings.snapshot_memory or memory.allowance(free)
        self.snapshots.open(plan, start.rank, room)
        worker, self._standby = self._start_standby(), None
        worker.attempt = plan.attempt
        worker.page.show("start", 0)
        self._worker = worker
        self._relay = self.open_relay(plan.coordinator) if start.needs_relay else None
        relay = self._relay.address if self._relay else None
        worker.send(commands.Assignment(self.job, self.host, plan, start, room, relay))
        if worker.ended.is_set():
            self.hear(worker, worker.explain_death(), self.clock.monotonic())

    def _halt(self, halt: commands.Halt) -> messages.Halted:
        seen = messages.Halted()
        if worker := self._worker:
            worker.ended.wait(halt.grace)
            phase, step, _ = worker.page.read()
            stacks = worker.stacks() if halt.want_stacks else ""
            if halt.salvage and not worker.ended.is_set():
                self.snapshots.salvage(halt.salvage, worker.send)
            with self._watching:
                self._worker = None
            output = worker.output()
            seen = messages.Halted(worker.kill(), phase, step, stacks, output)
            worker.close()
        if self._relay:
            self._relay.close()
        parts = self.snapshots.close()
        if halt.is_last:
            self.snapshots.store.keep_only([])
        return dataclasses.replace(seen, parts=parts)

    def give_up(self) -> None:
        """The driver and Ray's head are gone, and Ray will soon end this node. Rescue it now."""
        if plan := self._plan:
            if worker := self._worker:
                worker.kill()
            self.snapshots.close()
            self.snapshots.rescue(commands.Rescue(plan.attempt, plan.world_size))

    def collect(self) -> list[Envelope]:
        """The messages since the last call. The last of them is a heartbeat."""
        with self._watching:
            heartbeat = self._watch()
        taken = self._outbox[:]
        del self._outbox[: len(taken)]
        return [*taken, heartbeat]

    def _watch(self) -> Envelope:
        now, worker, standby = self.clock.monotonic(), self._worker, self._standby
        is_warm = bool(standby and standby.is_imported and not standby.ended.is_set())
        heartbeat = messages.Heartbeat(os.getpid(), is_warm, None, self.snapshots.address)
        if worker is None:
            return Envelope(heartbeat, None, now)
        phase, step, since = worker.page.read()
        last_ran = worker.last_ran()
        if now - last_ran > self.settings.freeze_timeout:
            cause = f"No thread of the worker process has run for {now - last_ran:.0f} s."
            self.hear(worker, Failure("freeze", cause), last_ran)
        report = messages.PhaseReport(phase, step, now - since)
        return Envelope(dataclasses.replace(heartbeat, worker=report), worker.attempt, now)

    def hear(
        self,
        source: "WorkerProcess",
        message: messages.WorkerMessage | messages.BufferMessage | messages.KilledByRay,
        at: float,
    ) -> None:
        """Pass on what a worker sent at time `at`, or what became of it."""
        if isinstance(message, messages.BufferMessage):
            return self.snapshots.hear(message, source.send)
        if isinstance(message, Failure):
            phase, step, _ = source.page.read()
            message = dataclasses.replace(message, phase=phase, step=step)
        if source.attempt is not None:
            self._post(message, source.attempt, at)

    def on_exit(self, source: "WorkerProcess") -> None:
        """A process has ended. That is a fault unless it was a standby, or was halted."""
        if source is self._worker:
            self.snapshots.hear(messages.SalvageDone(), source.send)
            self.hear(source, source.explain_death(), self.clock.monotonic())

    def _post(
        self, message: messages.KeeperMessage, attempt: int | None, at: float | None = None
    ) -> None:
        self._outbox.append(Envelope(message, attempt, at or self.clock.monotonic()))
        if not isinstance(message, _ROUTINE):
            self.on_urgent()
