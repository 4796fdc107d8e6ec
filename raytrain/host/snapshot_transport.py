"""A worker's way to snapshots: its keeper's shared memory, and other keepers over the network."""

from collections.abc import Iterator, Sequence

from raytrain.host.channel import Channel
from raytrain.protocol import messages
from raytrain.protocol.commands import Assignment
from raytrain.snapshot.buffers import Buffer
from raytrain.snapshot.network import RemotePart
from raytrain.snapshot.source import LocalPart, PartReader, SnapshotSource


class KeeperSink:
    """A `SnapshotSink` that writes into the memory which the worker shares with its keeper."""

    def __init__(self, channel: Channel, buffers: Sequence[Buffer]) -> None:
        self._channel, self._buffers = channel, buffers

    def reserve(self, size: int) -> tuple[int, memoryview]:
        number = self._channel.ask(lambda request: messages.ReserveBuffer(request, size))
        return number, self._buffers[number].view()

    def seal(self, filled: messages.BufferFilled) -> None:
        self._channel.send(filled)

    def lend(self, number: int | None) -> None:
        self._channel.send(messages.LendBuffer(number))

    def report_corruption(self, cause: str) -> None:
        self._channel.send(messages.Failure("corrupt_snapshot", cause))


def keepers_source(assignment: Assignment, buffers: Sequence[Buffer]) -> SnapshotSource | None:
    """The snapshot that an attempt starts from, if any."""
    plan, here, secret = assignment.plan, assignment.host.id, assignment.job.secret
    if not (snapshot := plan.snapshot):
        return None

    def places(rank: int) -> Iterator[PartReader]:
        if here in plan.holders[rank]:
            yield LocalPart(buffers, snapshot, rank)
        for host in plan.holders[rank]:
            if host != here and host in plan.addresses:
                yield RemotePart(plan.addresses[host], secret, snapshot, rank)

    return SnapshotSource(snapshot, min(plan.holders), places)
