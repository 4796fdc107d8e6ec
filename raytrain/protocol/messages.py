"""What goes up: from a worker to its keeper, and from a keeper to the driver.

Each receiver matches one of the unions at the end, so mypy names any that misses a message.
No training state is among them: snapshots lie in shared memory.
"""

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Any, ClassVar, Literal, NamedTuple

from raytrain.protocol import Message
from raytrain.protocol.snapshots import Address, Part, SnapshotId, Span

StateSource = Literal["fresh", "checkpoint", "snapshot", "rescue"]
History = Sequence[tuple[int, Mapping[str, Any]]]
"""Steps, each with what was logged at it."""

# From the engine and its client


class Ready(Message):
    """The rank has restored `step`, and takes orders. Nothing is logged before this."""

    step: int
    source: StateSource
    history: History = ()
    """The last `Metrics` up to that step, which the run's history may lack."""


class StepsDone(Message):
    """Rank 0's finished steps, each as (step, loss, the batch's fingerprint)."""

    steps: Sequence[tuple[int, float, int]]


class LoopEnded(Message):
    """A user's loop has ended on this rank, which now waits for the others to end there too."""

    advice: ClassVar[str] = (
        "Every rank must take the same steps. Decide when to end from a value that all share, "
        "such as the loss."
    )
    step: int
    has_begun_next: bool
    line: str
    """The place in the user's code."""


class Metrics(Message):
    """Numbers, text and images' paths for the run's history."""

    step: int
    values: Mapping[str, Any]


class Request(Message):
    """The job's code asks for a save, a stop or the run's finish."""

    kind: str
    options: Mapping[str, Any] = field(default_factory=dict)


class SaveStarted(Message):
    """A save has begun. If a fault comes before its end, the driver orders it again."""

    step: int


class Saved(Message):
    """A checkpoint is committed."""

    step: int
    details: Mapping[str, Any] | None
    """For the records, such as `seconds` and `bytes`. None if the save wrote no arrays."""


class SaveFailed(Message):
    """A save was given up. Training goes on."""

    step: int
    error: str


class ExecutableStored(Message):
    """The compiled program that `slot` stands for in this launch is stored under `key`."""

    slot: str
    key: str


class RequestDone(Message):
    """The answer to a request from another terminal."""

    id: str
    ok: bool
    message: str


class UseTracker(Message):
    """Have the driver copy the run's metrics to a tracker."""

    name: Literal["tensorboard", "wandb"]


class Suspect(NamedTuple):
    """A rank that was slow in one section of its own work."""

    rank: int
    section: str
    ratio: float
    excess: float
    """Seconds that it adds to a step."""


class SlowRanks(Message):
    """One comparison of the ranks, worst first, and the settings by which to judge it."""

    step: int
    suspects: Sequence[Suspect]
    patience: int
    evict: bool
    raise_error: bool


class UserEvent(Message):
    """An event from the job's code. It is recorded, and steers nothing."""

    kind: str
    fields: Mapping[str, Any]


class Observation(Message):
    """The base of raytrain's own events that the driver only records or shows, as `event`."""

    event: ClassVar[str]
    step: int


class Progress(Observation):
    """The figures for the progress bar. With `line`, they are also printed."""

    event = "progress"
    max_iter: int | None
    loss: float | None
    lr: float | None
    steps_per_second: float | None
    line: bool
    validation: Mapping[str, float] = field(default_factory=dict)


class Timings(Observation):
    """Seconds that rank 0 has spent in each phase."""

    event = "timings"
    seconds: Mapping[str, float]


class RankTimings(Observation):
    """Seconds a step in each section of a rank's own work, by rank."""

    event = "rank_timings"
    sections: Mapping[str, Sequence[float]]
    step_seconds: float


class Skipped(Observation):
    """The guard discarded this step's update."""

    event = "skipped"
    reason: str


class ProfileWritten(Observation):
    """A trace or a memory profile is in the run folder."""

    event = "profile"
    path: str


class CheckpointDamaged(Observation):
    """This step's checkpoint failed its checks, and was set aside."""

    event = "checkpoint_damaged"
    error: str


# From the worker process around the engine


class Imported(Message):
    """The standby has imported its libraries."""


class Printed(Message):
    """Whole lines that the job's code wrote, or with a `level`, logged."""

    text: str
    level: str | None = None


class Held(Message):
    """The answer to `Hold`: the rank waits at the boundary after `step`."""

    step: int
    next_finish: int = 0
    """The first step that it can still finish the run with."""


class Flush(Message):
    """Asks the driver to confirm the lease and, with `records`, to store all that it was sent."""

    number: int
    records: bool


class StorageWait(Message):
    """Why the rank is waiting for storage; None when it has stopped waiting."""

    reason: str | None


class Outcome(Message):
    """How an attempt ended, when nothing failed."""

    reason: Literal["finished", "stop", "pause"]
    step: int
    metrics: dict[str, Any]
    finish_reason: str | None = None
    """Why the job's code has finished the run, if it has."""


class Failure(Message):
    """An exception, a death or a freeze of a worker. The keeper adds the phase and the step."""

    kind: str
    cause: str
    """One line."""
    detail: str = ""
    """A traceback, or the last output of a dead process."""
    phase: str | None = None
    step: int | None = None


# From a worker, for its keeper alone


class ReserveBuffer(Message):
    """Asks for a buffer of at least `size` bytes."""

    request: int
    size: int


class BufferFilled(Message):
    """The reserved buffer holds this rank's part."""

    number: int
    step: int
    is_salvaged: bool
    parts: int
    spans: Sequence[Span]
    blocked: float
    """Seconds for which training waited."""
    background: float
    """Seconds of work beside training."""
    share: int
    """Bytes of the largest rank's part."""


class LendBuffer(Message):
    """A save reads this buffer, or none."""

    number: int | None


class SalvageDone(Message):
    """The answer to `Salvage`, whether or not it gave a snapshot."""


# From a keeper


class SnapshotStored(Message):
    """The keeper has its rank's part. The times are those of `BufferFilled`."""

    step: int
    blocked: float
    background: float
    share: int


class SnapshotCopied(Message):
    """The answer to `CopySnapshot`: the snapshot whose part was fetched, or why none was."""

    round: int
    snapshot: SnapshotId | None
    seconds: float = 0.0
    """The processor time that the copy took."""
    error: str | None = None


class Rescued(Message):
    """The answer to `Rescue`. Only storage can say whether the snapshot is whole."""

    error: str | None = None


class PhaseReport(NamedTuple):
    """What a worker's training thread is doing, and for how many seconds it has been."""

    phase: str
    step: int
    age: float


class Heartbeat(Message):
    """A keeper's sign of life and its worker's phase. It ends each answer to a poll."""

    pid: int
    is_warm: bool
    """Whether a standby is ready."""
    worker: PhaseReport | None
    address: Address
    """Where the keeper serves snapshots."""


class PortFound(Message):
    """The answer to `FindPort`."""

    port: int


class Halted(Message):
    """What the keeper saw last of the worker that it killed."""

    is_gone: bool = True
    """False if the process is stuck in the kernel, and so keeps the devices."""
    phase: str | None = None
    step: int | None = None
    stacks: str = ""
    output: bytes = b""
    parts: tuple[Part, ...] = ()
    """What the keeper holds of snapshots."""


class KilledByRay(Message):
    """Ray killed the worker because the host ran short of memory."""

    detail: str


class HostLost(Message):
    """The keeper is dead, silent or broken. The fleet sends this in its name."""

    kind: str
    cause: str


_OnSaves = SaveStarted | Saved | SaveFailed | ExecutableStored
_Output = Metrics | UserEvent | Observation | Printed | UseTracker
RunMessage = StepsDone | Request | RequestDone | _OnSaves | _Output
"""These mean the same in any attempt, on Ray or in the driver's own process."""
EngineMessage = RunMessage | Ready | SlowRanks | LoopEnded
WorkerMessage = EngineMessage | Held | Flush | StorageWait | Outcome | Failure
BufferMessage = ReserveBuffer | BufferFilled | LendBuffer | SalvageDone
AttemptMessage = WorkerMessage | PortFound | SnapshotStored | SnapshotCopied | Halted
KeeperMessage = AttemptMessage | Heartbeat | KilledByRay | HostLost | Rescued


class Envelope(NamedTuple):
    """A message on its way to the driver."""

    message: KeeperMessage
    attempt: int | None
    at: float
    """When it was sent, on the host's monotonic clock. The fleet converts it to the driver's."""
