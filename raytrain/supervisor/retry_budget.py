"""Whether to try again after a fault, and whether to trust its node."""

from collections import Counter
from dataclasses import dataclass

from raytrain.config.recovery import RecoveryConfig
from raytrain.supervisor.faults import FINAL, IN_USER_CODE, Fault

STRIKE_SECONDS = 3600
"""How long a fault counts against its node, even if training has made progress since."""

# These say nothing of a node's health. A lost host does: its node may be reserved again.
_BLAMELESS = ("network", "host_out_of_memory", "corrupt_snapshot")


@dataclass(frozen=True)
class Decision:
    """What to do about one fault."""

    give_up: str | None = None
    """Why the run ends."""
    exclude_node: bool = False


class RetryBudget:
    """The retries that are left: for machines' faults, and for user code. Progress refills both."""

    def __init__(self, recovery: RecoveryConfig) -> None:
        self._recovery = recovery
        self._failures = self._errors = 0
        self._furthest: int | None = None
        self._refill_at: int | None = None
        self._signatures: list[object] = []
        self._in_a_row: Counter[str] = Counter()
        self._strikes: list[tuple[str, float]] = []

    @property
    def has_started(self) -> bool:
        """Whether any attempt of this launch got as far as training."""
        return self._furthest is not None

    def reached(self, step: int) -> None:
        """Training has got as far as `step`."""
        self._furthest = max(step, self._furthest or 0)
        if self._refill_at is None:
            self._refill_at = step + self._recovery.progress_steps
        if step >= self._refill_at:
            self._failures = self._errors = 0
            self._in_a_row.clear()

    def judge(self, fault: Fault, node: str | None, *, can_do_without: bool) -> Decision:
        """`node` is the one to blame, if any; `can_do_without` says that the others are enough."""
        recovery = self._recovery
        if fault.kind in FINAL:
            return Decision(fault.cause)
        if fault.kind == "preemption":
            return Decision()
        if self._furthest is not None:
            self._refill_at = self._furthest + recovery.progress_steps
        if fault.kind in IN_USER_CODE:
            self._errors += 1
            if fault.signature in self._signatures:
                return Decision("The same error came twice at the same step")
            self._signatures = [*self._signatures[-100:], fault.signature]
            if self._errors > recovery.max_errors:
                return Decision(f"recovery.max_errors ({recovery.max_errors}) is used up")
            return Decision()
        self._failures += 1
        if self._failures > recovery.max_failures:
            return Decision(f"recovery.max_failures ({recovery.max_failures}) is used up")
        if node is None or fault.kind in _BLAMELESS:
            return Decision()
        self._in_a_row[node] += 1
        self._strikes = [(n, at) for n, at in self._strikes if at > fault.time - STRIKE_SECONDS]
        self._strikes.append((node, fault.time))
        recent = sum(struck == node for struck, _ in self._strikes)
        count = max(self._in_a_row[node], recent if can_do_without else 0)
        # Busy chips may come free, so a node that the run needs gets its full number of tries.
        at_once = fault.kind == "straggler" or (fault.kind == "device_start" and can_do_without)
        return Decision(exclude_node=at_once or count >= recovery.max_node_failures)
