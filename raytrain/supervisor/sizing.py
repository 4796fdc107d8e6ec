"""Which hosts train, in which order, who keeps whose snapshots, and when to grow."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from raytrain.protocol.hosts import Host

SETTLED_DELAYS = 10
"""A host that is lost within this many `grow_delay`s of growing counts as flapping."""


def choose_hosts(
    usable: Sequence[Host], sizes: Sequence[int], before: Sequence[Host]
) -> list[Host]:
    """The most hosts that an allowed size takes, in rank order and in whole units.

    Hosts of the attempt `before` keep their ranks where they can, so their snapshots are at hand.
    """
    size = max((size for size in sizes if size <= len(usable)), default=0)
    units: dict[str, list[Host]] = defaultdict(list)
    for host in usable:
        units[host.unit].append(host)
    earlier = dict.fromkeys(host.unit for host in before)
    fresh = (unit for unit in units if unit not in earlier)
    order = [unit if unit in units else next(fresh, None) for unit in earlier]
    ranked = [unit for unit in [*order, *fresh] if unit is not None]
    return [host for unit in ranked for host in sorted(units[unit], key=lambda h: h.index)][:size]


def neighbours(hosts: Sequence[Host]) -> list[int | None]:
    """For each rank, the rank that keeps its second copy. Each rank keeps exactly one.

    It is in another slice where there are several, and else on another node wherever that can be.
    """
    if len(hosts) < 2:
        return [None] * len(hosts)
    several_slices = 1 < len({host.unit for host in hosts}) < len(hosts)
    domains = [host.unit if several_slices else host.node_id for host in hosts]
    order = sorted(range(len(hosts)), key=lambda rank: domains[rank])
    shift = min(max(Counter(domains).values()), len(hosts) // 2)
    partner = {rank: order[(place + shift) % len(order)] for place, rank in enumerate(order)}
    return [partner[rank] for rank in range(len(hosts))]


class Growth:
    """Decides when an elastic run grows: once more hosts have been there for a delay.

    The delay doubles if the run has to shrink again soon after growing.
    """

    def __init__(self, delay: float) -> None:
        self._base = self._delay = delay
        self._possible_since: float | None = None
        self._grew_at: float | None = None

    def is_due(self, possible: bool, now: float) -> bool:
        if not possible:
            self._possible_since = None
            return False
        if self._possible_since is None:
            self._possible_since = now
        return now - self._possible_since >= self._delay

    def resized(self, before: int, after: int, now: float) -> None:
        self._possible_since = None
        if after > before:
            self._grew_at = now
        elif after < before and self._grew_at is not None:
            soon = now - self._grew_at < SETTLED_DELAYS * self._base
            self._delay, self._grew_at = 2 * self._delay if soon else self._base, None
