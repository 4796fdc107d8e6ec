"""How often hosts take a snapshot, and when neighbours copy one.

A snapshot in a host's own memory is cheap, and covers the death of a worker. Copying one to the
neighbour, which covers the loss of a host, takes several times as long. So each has its own pace,
and snapshots never wait for copies.
"""

import math
import statistics
from collections import deque

from loguru import logger

from raytrain.protocol.messages import SnapshotCopied, SnapshotStored
from raytrain.protocol.snapshots import SnapshotId

FIRST_INTERVAL = 10
"""Steps between snapshots, until their cost has been measured."""
HEADROOM = 1.05
"""A new interval is this much longer than the budget needs, so that noise does not change it."""
COPY_SHARE = 0.2
"""The part of the budget that goes to copies, on hosts that train on their processors."""
CALL_SECONDS = 0.008
"""Processor time that a round of copying takes on a host, in calls to and from the driver."""
LEAD_SECONDS = 0.75
"""A round is for a snapshot this far ahead, so that every keeper has the order before it."""
SAVE_SECONDS = 60.0
"""How long rounds wait for a save, which holds a buffer that a copy would need."""


class SnapshotInterval:
    """The steps between snapshots. It outlasts attempts, so a recovery has nothing to learn."""

    def __init__(self, budget: float) -> None:
        self.steps = FIRST_INTERVAL
        self.share = 0
        """The bytes of the largest part; 0 until a snapshot is whole."""
        self._budget = budget
        self._costs: deque[tuple[float, float]] = deque(maxlen=5)
        self.begin(1, on_cpu=False)

    def begin(self, hosts: int, on_cpu: bool) -> None:
        self._hosts, self._on_cpu = hosts, on_cpu
        self._reports: dict[int, list[SnapshotStored]] = {}

    def stored(self, report: SnapshotStored) -> bool:
        """Note one rank's report. Returns whether that made its snapshot whole."""
        reports = self._reports.setdefault(report.step, [])
        reports.append(report)
        if len(reports) < self._hosts:
            return False
        del self._reports[report.step]
        # Background work takes time from training only where both run on the same processors.
        cost = max(each.blocked + each.background * self._on_cpu for each in reports)
        self._costs.append((cost, max(each.blocked + each.background for each in reports)))
        return True

    def adapt(self, step_seconds: float | None) -> int | None:
        """A new interval, if the present one is over the budget or far under it."""
        if not self._costs or not step_seconds:
            return None
        cost, duration = (statistics.median_low(v) for v in zip(*self._costs, strict=True))
        budget = self._budget * (1 - COPY_SHARE * (self._on_cpu and self._hosts > 1))
        needed = max(cost / budget, 2 * duration) / step_seconds
        better = math.ceil(needed * HEADROOM)
        if needed <= self.steps <= better * 1.15:
            return None
        if better > self.steps and len(self._costs) == 1:  # The first competes with the start-up.
            return None
        self.steps = better
        return better


class CopyRounds:
    """One attempt's rounds of copying. One is under way at a time."""

    def __init__(self, hosts: int, budget: float, on_cpu: bool, copied: SnapshotId | None) -> None:
        self.copied = copied
        """The newest snapshot that has two copies of each part."""
        self.number = -1
        self._hosts, self._budget = hosts, budget * COPY_SHARE if on_cpu else math.inf
        self._reports: list[SnapshotCopied] | None = None
        self._due, self._save_ends_by, self._failures = math.inf, 0.0, 0

    def begin(self) -> int:
        """Start a round, in place of any that is under way. Returns its number."""
        self.number, self._reports = self.number + 1, []
        return self.number

    def saving(self, is_saving: bool, now: float) -> None:
        self._save_ends_by = now + SAVE_SECONDS * is_saving

    def lead(self, now: float, step_seconds: float | None) -> int | None:
        """If a round is due, the steps that it should look ahead."""
        if self._reports is not None or now < max(self._due, self._save_ends_by):
            return None
        seconds = LEAD_SECONDS * 2 ** min(self._failures, 6)
        return math.ceil(seconds / (step_seconds or seconds))

    def take(self, report: SnapshotCopied, now: float) -> bool:
        """Note one keeper's answer. Returns whether that ended the round."""
        if report.round != self.number or (reports := self._reports) is None:
            return False
        reports.append(report)
        if len(reports) < self._hosts:
            return False
        self._reports = None
        self._due = now + (max(each.seconds for each in reports) + CALL_SECONDS) / self._budget
        if report.snapshot and all(each.snapshot == report.snapshot for each in reports):
            self.copied, self._failures = report.snapshot, 0
            return True
        self._failures += 1
        error = next((each.error for each in reports if each.error), None)
        if self._failures == 3 and error:
            logger.warning(
                f"Keepers cannot copy snapshots from each other ({error}), so the loss of a host "
                "would cost the steps since the last checkpoint. Open the ports between the nodes."
            )
        return True
