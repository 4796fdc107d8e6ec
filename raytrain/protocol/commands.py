"""What goes down: from the driver to a keeper, and from a keeper to its worker."""

from collections.abc import Mapping
from dataclasses import field
from typing import Any

from raytrain.protocol import Message
from raytrain.protocol.hosts import Host
from raytrain.protocol.snapshots import Address, Holders, SnapshotId


class RescueTarget(Message):
    """Where hosts write a snapshot that would otherwise be lost, and on whose behalf."""

    run: str
    run_id: str
    lease: int
    checkpoints: tuple[str, Mapping[str, Any]]
    """The folder's URL, and the options with which to reach it."""
    timeout: int
    patience: float
    """Seconds to wait for storage that is down."""


class Job(Message):
    """What stays the same for a whole launch. A keeper passes it on without unpickling it."""

    secret: bytes = field(repr=False)
    """Whoever reads a snapshot from a keeper must prove that it knows this."""
    code: bytes
    config: bytes
    directory: str
    resume: str | None
    probe: str
    xla_flags: tuple[str, ...]
    rescue: RescueTarget | None = None
    sweep: str | None = None
    """The same for all the runs of one sweep."""


class Orders(Message):
    """What every rank is to do at one step boundary."""

    requests: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Live requests with their options, by kind: "save", "stop", "profile" or "finish"."""
    pause: bool = False
    """Store the state and end the attempt, so that the run can go on with other hosts."""
    snapshot_interval: int | None = None

    def __bool__(self) -> bool:
        return bool(self.requests or self.pause or self.snapshot_interval)

    def __or__(self, later: "Orders") -> "Orders":
        return Orders(
            {**self.requests, **later.requests},
            self.pause or later.pause,
            later.snapshot_interval or self.snapshot_interval,
        )


class StartStandby(Message):
    """Start the next worker's process, unless one is waiting."""


class FindPort(Message):
    """Choose where JAX's coordinator will listen, or check that the `pinned` port is free."""

    attempt: int
    pinned: int | None


class AttemptPlan(Message):
    """What all ranks of one attempt are told. A `StartRank` follows it."""

    attempt: int
    world_size: int
    coordinator: tuple[str, int]
    is_restart: bool
    executables: Mapping[str, str]
    snapshot: SnapshotId | None
    """The snapshot to start from, or None to look in storage."""
    holders: Holders
    addresses: Mapping[str, Address]
    """Where each of those holders serves its parts."""
    snapshot_interval: int | None
    """None if snapshots are off."""
    copied: SnapshotId | None = None
    """An older snapshot to keep, since it is the newest that can outlast the loss of a host."""
    rescues: tuple[str, ...] = ()
    """The folders of rescued snapshots that are newer than every checkpoint, newest first."""
    failed_step: int | None = None
    """The step at which the job's own code last raised. The ranks save it before its hooks."""


class StartRank(Message):
    """Make the standby this rank's worker."""

    rank: int
    environment: Mapping[str, str | None]
    check_storage: bool
    needs_relay: bool = False
    """Whether the worker has to outlive rank 0."""


class CopySnapshot(Message):
    """Keep your first snapshot from `earliest` on, and fetch a neighbour's part of it."""

    round: int
    earliest: SnapshotId
    rank: int
    address: Address


class CommitSnapshot(Message):
    """A round of copying is over. This is the newest snapshot that has two copies of each part."""

    snapshot: SnapshotId | None


class Rescue(Message):
    """Write your parts of the newest whole snapshot to storage, as this many `hosts` do."""

    attempt: int
    hosts: int


class Halt(Message):
    """Kill the worker. One that is dying by itself gets `grace` seconds to be seen doing so."""

    attempt: int
    grace: float
    want_stacks: bool
    salvage: "Salvage | None" = None
    """What to ask of the worker first."""
    is_last: bool = False
    """The run has saved and is over, so there is nothing to rescue."""


class Salvage(Message):
    """Take a snapshot of your last whole step, if you can without the `absent` ranks."""

    absent: tuple[int, ...]


class BufferAnswer(Message):
    """The answer to a worker's `ReserveBuffer`."""

    request: int
    number: int


class Hold(Message):
    """Name the next step boundary that you have not passed, and wait there."""


class Decide(Message):
    """Go on, and follow these orders at the boundary after `step`."""

    step: int
    orders: Orders


class Flushed(Message):
    """The answer to a worker's `Flush`."""

    attempt: int
    number: int
    error: str | None


class Assignment(Message):
    """All that a keeper tells its standby to make it a worker."""

    job: Job
    host: Host
    plan: AttemptPlan
    start: StartRank
    snapshot_room: int
    """Bytes of snapshots that the keeper may hold."""
    relay: Address | None = None
    """Where to reach JAX's coordinator, if not directly."""


Relayed = Hold | Decide | Flushed
"""What a keeper passes on to its worker."""
_OnSnapshots = CopySnapshot | CommitSnapshot | Rescue
KeeperCommand = StartStandby | FindPort | AttemptPlan | StartRank | Halt | _OnSnapshots | Relayed
WorkerCommand = Assignment | Salvage | BufferAnswer | Relayed
