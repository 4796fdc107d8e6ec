"""Which fault came first, and whether a rank has stalled. Pure functions of what keepers report."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from raytrain.config.recovery import DeadlinesConfig
from raytrain.protocol.messages import LoopEnded

FINAL = ("invalid", "fatal")
"""Errors that raytrain raises itself, and that another attempt would only repeat."""
IN_USER_CODE = ("error", "device_out_of_memory")
"""Kinds of fault that count against `recovery.max_errors`, and never against a node."""
WAITING = ("step", "committed", "wait", "connect")
"""Phases that a rank cannot leave until the others have done their part. "committed" is the rest of
a user's loop body, after its commit."""
SHARED = ("restore", "validation", "snapshot", "save")
"""Phases of a rank's own work in which it may also be waiting for another."""

# Lower numbers explain higher ones: a lost node takes its worker with it, which breaks collectives.
_PRECEDENCE = {"node_lost": 0, "preemption": 0, "fatal": 2, "network": 3}


@dataclass(frozen=True)
class Fault:
    """A failure or a stall of one rank."""

    kind: str
    rank: int
    cause: str
    """One line."""
    time: float
    """When the trouble began, by the driver's clock."""
    phase: str | None = None
    step: int | None = None
    detail: str = ""
    """A traceback, stacks, or the last output of a dead process."""

    @property
    def is_secondary(self) -> bool:
        """Whether it is only what a rank sees when another has failed."""
        return self.kind == "network"

    @property
    def signature(self) -> tuple[object, ...]:
        """Equal for the same error at the same step, whatever the rank or the message's numbers."""
        places = re.findall(r'File ".*", line \d+', self.detail)
        return self.kind, self.cause.partition(":")[0], tuple(places[-1:]), self.step


@dataclass(frozen=True)
class Status:
    """What a rank's training thread was doing when its keeper last looked."""

    phase: str
    step: int
    since: float
    """When it last moved, by the driver's clock."""
    seen: float
    """When its keeper looked."""

    @property
    def age(self) -> float:
        return self.seen - self.since


def first_cause(faults: Iterable[Fault]) -> Fault:
    """The fault that explains the others. It does not depend on the order of arrival."""
    return min(faults, key=lambda f: (_PRECEDENCE.get(f.kind, 1), f.time, f.rank, f.kind))


def phase_limits(
    deadlines: DeadlinesConfig,
    timeout_period: float | None,
    step_seconds: float | None,
    stalls: int,
) -> dict[str, float]:
    """The deadline of each phase. `step_seconds` is None until the attempt has done a step."""
    limits = {name: getattr(deadlines, name) for name in type(deadlines).model_fields}
    learned = max(deadlines.step, 10 * (step_seconds or 0))
    step = timeout_period or max(learned, min(learned * 2 ** min(stalls, 32), deadlines.compile))
    limits |= {"connect": deadlines.start, "snapshot": deadlines.save, "data": step}
    limits["loop"] = deadlines.callback  # A user's code after its last step.
    if timeout_period and step_seconds is not None:
        limits |= dict.fromkeys(("callback", "validation", "snapshot", "save"), timeout_period)
    # A program's first run may still be compiling or tuning kernels.
    waiting = deadlines.compile if step_seconds is None else step
    return limits | dict.fromkeys(("step", "committed", "wait"), waiting)


def find_overrun(
    statuses: Mapping[int, Status], ended: Mapping[int, LoopEnded], is_stalled: bool = False
) -> Fault | None:
    """A rank that has gone on with a user's loop, past the point at which another left it."""
    if not ended:
        return None
    first, end = min(ended.items(), key=lambda item: (item[1].step, item[0]))
    for rank, status in statuses.items():
        has_begun_next = status.phase in ("step", "data") and not end.has_begun_next
        # A rank also waits for a collective within its own step, as in `float(loss)`.
        waits_in_vain = is_stalled and status.phase in ("wait", "step")
        is_past = status.step + (has_begun_next or waits_in_vain) > end.step
        if rank not in ended and is_past:
            late = ", or did not follow within recovery.deadlines.step" * is_stalled
            cause = (
                f"{end.line}: Rank {first} ended its loop after step {end.step}, and rank {rank} "
                f"went on{late}. {end.advice}"
            )
            return Fault("invalid", rank, cause, status.seen, status.phase, status.step)
    return None


def find_stall(
    statuses: Mapping[int, Status], limits: Mapping[str, float], not_before: float = -math.inf
) -> Fault | None:
    """A rank that is late with its own work; or, if all are waiting, the one furthest back.

    The time before `not_before` counts against no rank.
    """
    statuses = {
        rank: s if s.since >= not_before else replace(s, since=not_before)
        for rank, s in statuses.items()
    }
    working = {rank: s for rank, s in statuses.items() if s.phase not in (*WAITING, "done")}
    late = {rank: s for rank, s in working.items() if s.age > limits[s.phase]}
    # A rank in a shared phase may be waiting for one that is no further on, and busy elsewhere.
    busy_at = min((s.step for s in working.values() if s.phase not in SHARED), default=math.inf)
    late = {rank: s for rank, s in late.items() if s.phase not in SHARED or s.step < busy_at}
    if not working:
        waiting = {rank: s for rank, s in statuses.items() if s.phase != "done"}
        if waiting:
            # Each waits from the time that the last one arrived.
            quiet = min(s.seen for s in waiting.values()) - max(s.since for s in statuses.values())
            late = waiting if all(quiet > limits[s.phase] for s in waiting.values()) else {}
    if not late:
        return None
    rank = min(late, key=lambda r: (late[r].step, late[r].since, r))
    status = late[rank]
    cause = f"No progress for {status.age:.0f} s; the limit is {limits[status.phase]:.0f} s."
    if not working and len(statuses) > 1:
        cause += " Every rank was waiting, and this one is the furthest behind."
    return Fault("stall", rank, cause, status.since, status.phase, status.step)
