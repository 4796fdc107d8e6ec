"""Stand-ins for a keeper's actor: a folder that outlasts processes, and a keeper in this one."""

import json
import queue
from pathlib import Path

from raytrain.host.channel import Channel
from raytrain.host.snapshot_service import SnapshotService
from raytrain.host.snapshot_transport import KeeperSink
from raytrain.protocol import messages
from raytrain.protocol.commands import AttemptPlan
from raytrain.protocol.gate import Gate
from raytrain.protocol.snapshots import Label, Part, SnapshotId
from raytrain.snapshot.buffers import Buffer
from raytrain.snapshot.memory import BUFFERS
from raytrain.snapshot.network import PartServer, RemotePart
from raytrain.snapshot.source import LocalPart, SnapshotSource
from raytrain.snapshot.store import SnapshotStore

SECRET = b"the launch's secret"
_ANY = SnapshotId(0, 0)


class Folder(SnapshotSource):
    """The sink of one rank, and the source of all ranks' last snapshot."""

    def __init__(self, path, rank=0):
        super().__init__(_ANY, 0, lambda rank: [_File(self.path / str(rank))])
        self.path, self.rank = Path(path), rank

    def reserve(self, size):
        self._memory = memoryview(bytearray(size))
        return 0, self._memory

    def seal(self, filled):
        if filled.parts:
            label = Label(Part(_ANY, self.rank, filled.parts), filled.spans)
            (self.path / f"{self.rank}.data").write_bytes(self._memory[: label.size])
            (self.path / f"{self.rank}.label").write_text(json.dumps(label))

    def lend(self, number): ...


class _File:
    def __init__(self, path):
        self._path = path

    def open(self):
        return Label.from_json(self._path.with_suffix(".label").read_text())

    def read_into(self, targets):
        with self._path.with_suffix(".data").open("rb") as file:
            for offset, target in targets:
                file.seek(offset)
                file.readinto(target)

    def close(self): ...


class Keeper:
    """A keeper's real memory, service and server, with the worker's `sink` wired to them."""

    def __init__(self, rank=0, hosts=1, room=2**40, secret=SECRET, buffers=None):
        self.store = SnapshotStore(buffers or [Buffer() for _ in range(BUFFERS)])
        self.server = PartServer(self.store, "127.0.0.1", secret)
        self.address, self.rank = self.server.address, rank
        self.service = SnapshotService(
            self.store, self.address, lambda at, *part: RemotePart(at, secret, *part)
        )
        self.posted, self.failures = queue.SimpleQueue(), []
        self.service.post = lambda message, attempt: self.posted.put(message)
        self.channel = Channel(self._hear, Gate())
        self.sink = KeeperSink(self.channel, self.store.buffers)
        self.service.open(AttemptPlan(0, hosts, ("", 0), False, {}, None, {}, {}, 1), rank, room)

    def _hear(self, message):
        if isinstance(message, messages.BufferMessage):
            self.service.hear(message, self.channel.obey)
        else:
            self.failures.append(message)

    def next(self, kind):
        """Wait for the next message of this kind to the driver."""
        while not isinstance(message := self.posted.get(timeout=60), kind):
            assert not isinstance(message, messages.HostLost), message
        return message

    def close(self):
        self.server.close()
        for buffer in self.store.buffers:
            buffer.fit(0)


def source_of(snapshot, *keepers):
    """Reads each part from the first of these keepers that has it right."""

    def places(rank):
        holders = (each for each in keepers if each.store.find(snapshot, rank))
        return [LocalPart(each.store.buffers, snapshot, rank) for each in holders]

    return SnapshotSource(snapshot, min(each.rank for each in keepers), places)
