"""Which hosts hold which snapshots, and which of those an attempt can start from."""

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass

from raytrain.protocol.snapshots import Holders, Part, SnapshotId, whole_snapshots


@dataclass(frozen=True)
class RestorePoint:
    """A snapshot that an attempt can start from."""

    snapshot: SnapshotId
    holders: Holders
    """For each part, the hosts to read it from, best first."""
    from_neighbour: bool
    """Some part is read from a neighbour's copy."""
    from_leaving: bool
    """Some part has no other copy than on a node that gave notice."""
    copied: SnapshotId | None
    """The newest snapshot, up to this one, that has two copies of each part."""

    @property
    def hosts(self) -> set[str]:
        return {host for hosts in self.holders.values() for host in hosts}

    @property
    def sources(self) -> set[str]:
        """The hosts that are read from if all goes well."""
        return {hosts[0] for hosts in self.holders.values()}


class SnapshotIndex:
    """Knows what each keeper said that it holds, when it last halted its worker."""

    def __init__(self) -> None:
        self._held: dict[str, list[Part]] = {}
        self.returned_to: set[int] = set()
        """The steps that an attempt has started from in order to save them."""

    def note(self, host_id: str, parts: Iterable[Part]) -> None:
        self._held[host_id] = list(parts)

    def begin(self, start: RestorePoint | None) -> None:
        """An attempt begins. Snapshots that it does not build on are void."""
        kept = {start.snapshot, start.copied} if start else set()
        held = {host: [p for p in ps if p.snapshot in kept] for host, ps in self._held.items()}
        self._held = {host: parts for host, parts in held.items() if parts}

    def discard(self, snapshot: SnapshotId) -> None:
        for parts in self._held.values():
            parts[:] = [part for part in parts if part.snapshot != snapshot]

    def restore_point(
        self,
        alive: Container[str],
        stored: int,
        leaving: Container[str] = (),
        latest: float = math.inf,
    ) -> RestorePoint | None:
        """The newest whole snapshot, unless the step that is `stored` is newer.

        A host that is `leaving` is relied on only where steps would otherwise be lost.
        """
        held = {host: parts for host, parts in self._held.items() if host in alive}
        whole = {each: at for each, at in whole_snapshots(held).items() if each.step <= latest}
        snapshot, found = next(iter(whole.items()), (None, {}))
        holders = {r: tuple(sorted(hosts, key=leaving.__contains__)) for r, hosts in found.items()}
        from_leaving = any(hosts[0] in leaving for hosts in holders.values())
        if snapshot is None or snapshot.step < stored + from_leaving:
            return None
        moved = any(
            part.is_copy and part[:2] == (snapshot, rank)
            for rank, hosts in holders.items()
            for part in held[hosts[0]]
        )
        copied = (each for each, parts in whole.items() if min(map(len, parts.values())) > 1)
        return RestorePoint(snapshot, holders, moved, from_leaving, next(copied, None))
