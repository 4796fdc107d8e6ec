"""What is known of one attempt: its ranks' states, its pace, its faults and its orders."""

import statistics
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any

from raytrain.protocol.commands import Orders
from raytrain.protocol.hosts import Host
from raytrain.protocol.messages import Halted, Held, LoopEnded, Outcome
from raytrain.supervisor.faults import FINAL, IN_USER_CODE, Fault, Status, first_cause
from raytrain.supervisor.snapshot_index import RestorePoint

FIRST_STEP_SHARE = 0.2
"""The share of the time to the first step that counts as a slow step. The rest is compiling."""


class Pace:
    """Estimates the step time from progress reports.

    It uses medians and percentiles, so that a validation or a save between steps does not count.
    """

    def __init__(self) -> None:
        self._began: float | None = None
        self._first: float | None = None
        self._last: tuple[int, float] | None = None
        self._seconds: deque[float] = deque(maxlen=50)

    def begin(self, time: float) -> None:
        self._began = time

    def note(self, step: int, time: float) -> None:
        if self._first is None:
            self._first = 0.0 if self._began is None else time - self._began
        if self._last and step > self._last[0]:
            self._seconds.append(max(time - self._last[1], 1e-6) / (step - self._last[0]))
        self._last = step, time

    @property
    def usual(self) -> float | None:
        return statistics.median(self._seconds) if self._seconds else None

    @property
    def slow(self) -> float | None:
        """The 90th percentile; until there is one, a guess from the first step."""
        if self._seconds:
            return sorted(self._seconds)[len(self._seconds) * 9 // 10]
        return None if self._first is None else FIRST_STEP_SHARE * self._first


@dataclass
class Attempt:
    """One set of worker processes, from their start to the first fault or their end."""

    number: int
    hosts: list[Host]
    start: RestorePoint | None
    earlier_stalls: int = 0
    replaced: int | None = None
    """The rank whose eviction as a straggler led to this attempt."""
    port: int | None = None
    """Where JAX's coordinator listens on rank 0."""
    unheard: set[str] = field(default_factory=set)
    """The hosts whose keepers must be heard from before the workers start."""
    restored: int | None = None
    """The step that training went on from."""
    has_stepped: bool = False
    pausing_for: str | None = None
    """"drain", "resize" or "failure", once a pause is ordered."""
    fatal_straggler: Fault | None = None
    """Ends the run, once the ranks have paused and saved."""
    ordering: Orders | None = None
    """The orders whose step is being agreed."""
    pace: Pace = field(default_factory=Pace)
    ready: set[int] = field(default_factory=set)
    warned: set[int] = field(default_factory=set)
    """The ranks whose nodes gave notice. The supply forgets that once they are gone."""
    leave_by: float | None = None
    """After a notice: when to stop waiting for the ranks to reach the step of their pause."""
    saving: int | None = None
    """The last step whose save was started."""
    unsaved: set[int] = field(default_factory=set)
    """The steps whose saves are under way."""
    pause_step: int | None = None
    has_snapshot: bool = False
    is_rescued: bool = False
    rescued: dict[str, str | None] = field(default_factory=dict)
    """The hosts that have answered a `Rescue`, each with its error."""
    held: dict[int, Held] = field(default_factory=dict)
    statuses: dict[int, Status] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    findings: dict[int, dict[str, Any]] = field(default_factory=dict)
    """For a rank, fields of a `Fault` that Ray knows better than the keeper."""
    ended: dict[int, LoopEnded] = field(default_factory=dict)
    """The ranks that have left a user's loop."""
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    halted: dict[int, Halted | None] = field(default_factory=dict)
    """For each rank whose worker is gone, what its keeper saw last; None if the host is lost."""

    def __post_init__(self) -> None:
        self.ranks = {host.id: rank for rank, host in enumerate(self.hosts)}

    @property
    def takes_orders(self) -> bool:
        """Whether every rank is in its loop, and no other orders are being agreed."""
        is_training = len(self.ready) == len(self.hosts) and not (self.outcomes or self.faults)
        return is_training and self.ordering is None

    @property
    def is_complete(self) -> bool:
        return len(self.outcomes) == len(self.hosts)

    @property
    def is_over(self) -> bool:
        return len(self.halted) == len(self.hosts)

    @property
    def lacks_cause(self) -> bool:
        """Whether all faults so far are broken collectives, whose cause has not been reported."""
        return bool(self.faults) and all(fault.is_secondary for fault in self.faults)

    @property
    def broken_ranks(self) -> tuple[int, ...]:
        """The ranks whose process or devices cannot be trusted to take a salvage."""
        sound = ("network", "preemption", "error", *FINAL)
        ranks = {fault.rank for fault in self.faults if fault.kind not in sound}
        return tuple(sorted(ranks.union(self.halted)))

    def steps_done(self, reported: int) -> int:
        """The furthest step that the attempt had done. `reported` may lag, and a rank run ahead."""
        steps = [seen.step for seen in self.halted.values() if seen and seen.step is not None]
        steps += [fault.step for fault in self.faults if fault.step is not None and fault.phase]
        return max(min(steps, default=0), reported)

    def diagnose(self) -> Fault:
        """The first cause, with what the keepers saw as they halted their workers."""
        fault = first_cause(self.faults)
        seen, status = self.halted.get(fault.rank) or Halted(), self.statuses.get(fault.rank)
        phase = fault.phase or seen.phase or (status.phase if status else None)
        step = seen.step if fault.step is None else fault.step
        if step is None and status:  # A lost host's last status is stale. Ask the other ranks.
            step = self.steps_done(status.step)
        if fault.rank not in self.ready:
            step = self.start.snapshot.step if self.start else step
        detail = fault.detail or seen.stacks
        fault = replace(fault, phase=phase, step=step, detail=detail)
        if self._had_notice(fault):
            return replace(fault, kind="preemption")
        return replace(fault, **self.findings.get(fault.rank, {}))

    def is_widespread(self, fault: Fault) -> bool:
        """Whether workers on other nodes crashed in the same words, which points to the job."""
        node = self.hosts[fault.rank].node_id
        alike = (f for f in self.faults if (f.kind, f.cause) == ("crash", fault.cause))
        return any(self.hosts[other.rank].node_id != node for other in alike)

    def _had_notice(self, fault: Fault) -> bool:
        """Whether a fault is the effect of a preemption.

        A node that shuts down may take its worker first, or a snapshot that is being read.
        """
        if fault.kind in (*FINAL, *IN_USER_CODE):
            return False
        is_restoring = len(self.ready) < len(self.hosts)
        was_read = is_restoring and self.start is not None and self.start.from_leaving
        return fault.rank in self.warned or (fault.is_secondary and was_read)
