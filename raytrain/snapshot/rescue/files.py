"""The files of a rescued snapshot, in `rescue/LEASE-ATTEMPT/` beside the checkpoints.

    offer-HOST-TIME_PART_PART...   empty; its name lists the parts that a host holds
    choice.json                    the snapshot to write. The first host to create it decides
    part-RANK/N.bin                a part's bytes, in chunks
    part-RANK/label.json           its checksums, created last
    done-HOST                      the host has ended its work

Files are only ever created. Names carry the offers so that one listing shows those of all hosts.
"""

import json
import re
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from raytrain.errors import ConfigError
from raytrain.protocol.snapshots import Label, Part, SnapshotId
from raytrain.records.encoding import read_object
from raytrain.snapshot.source import SnapshotSource
from raytrain.storage.location import PARTIAL, Location

FORMAT = 1
CHOICE, LABEL = "choice.json", "label.json"
CHUNK_BYTES = 32 * 2**20
OWN_FILE = re.compile(
    rf"offer-[-\w.]+|done-\w+|choice\.json|part-\d+/(\d+\.bin|label\.json)|(.*/)?{PARTIAL}\w+"
)
_OFFER = re.compile(r"offer-([0-9a-f]+)-(\d+)((?:_\d+(?:\.\d+){5})*)")


class Offer(NamedTuple):
    """The parts that one host can write."""

    host: str
    time: int
    parts: tuple[Part, ...]


def offer_name(host: str, parts: Iterable[Part]) -> str:
    numbers = (map(int, (*part.snapshot, *part[1:])) for part in parts)
    return "_".join([f"offer-{host}-{time.time():.0f}", *(".".join(map(str, n)) for n in numbers)])


def read_offers(names: Iterable[str]) -> list[Offer]:
    def part(text: str) -> Part:
        attempt, step, is_salvaged, rank, parts, is_copy = map(int, text.split("."))
        return Part(SnapshotId(attempt, step, bool(is_salvaged)), rank, parts, bool(is_copy))

    matches = filter(None, map(_OFFER.fullmatch, names))
    return [Offer(m[1], int(m[2]), tuple(map(part, m[3].split("_")[1:]))) for m in matches]


def parent_folder(checkpoints: Location) -> Location:
    """Where all rescues of a run lie."""
    return checkpoints.parent / "rescue"


def folder_for(checkpoints: Location, lease: int, attempt: int) -> Location:
    return parent_folder(checkpoints) / f"{lease}-{attempt}"


def place_of(name: str) -> tuple[int, int] | None:
    """The lease and the attempt that a folder is named after."""
    match = re.fullmatch(r"(\d+)-(\d+)", name)
    return (int(match[1]), int(match[2])) if match else None


class Choice(NamedTuple):
    """Which snapshot a folder holds, and which host writes each rank's part."""

    run_id: str
    snapshot: SnapshotId
    writers: dict[int, str]

    def create(self, folder: Location) -> None:
        fields = self._asdict() | {"format": FORMAT, "writers": list(self.writers.items())}
        (folder / CHOICE).create(json.dumps(fields).encode())

    @classmethod
    def read(cls, folder: Location) -> "Choice | None":
        fields = read_object(folder / CHOICE) or {}
        try:
            if fields["format"] > FORMAT:
                raise ConfigError(f"{folder} was written by a newer raytrain. Upgrade raytrain.")
            return cls(fields["run_id"], SnapshotId(*fields["snapshot"]), dict(fields["writers"]))
        except ConfigError:
            raise
        except (KeyError, TypeError, ValueError):
            return None

    def source(self, folder: Location) -> SnapshotSource:
        first = min(self.writers)
        return SnapshotSource(self.snapshot, first, lambda rank: [StoredPart(folder, rank)])


class StoredPart:
    """Reads one part. What is missing or cut short is left unfilled, and fails its checksum."""

    def __init__(self, folder: Location, rank: int) -> None:
        self.folder = folder / f"part-{rank}"

    def __str__(self) -> str:
        return str(self.folder)

    def open(self) -> Label | None:
        try:
            return Label.from_json((self.folder / LABEL).read_bytes())
        except (FileNotFoundError, TypeError, ValueError):
            return None

    def read_into(self, targets: Sequence[tuple[int, memoryview]]) -> None:
        for run in _runs(targets):
            start, end = run[0][0], run[-1][0] + len(run[-1][1])
            for number in range(start // CHUNK_BYTES, -(-end // CHUNK_BYTES)):
                base = number * CHUNK_BYTES
                first, last = max(start, base), min(end, base + CHUNK_BYTES)
                try:
                    data = (self.folder / f"{number}.bin").read_bytes(first - base, last - base)
                except FileNotFoundError:
                    return
                for offset, target in run:
                    low, high = max(offset, first), min(offset + len(target), first + len(data))
                    if low < high:
                        overlap = memoryview(data)[low - first : high - first]
                        target[low - offset : high - offset] = overlap

    def close(self) -> None: ...


def _runs(targets: Sequence[tuple[int, memoryview]]) -> list[list[tuple[int, memoryview]]]:
    """The targets in order, grouped so that those close together share a request."""
    runs: list[list[tuple[int, memoryview]]] = []
    for offset, target in sorted(targets, key=lambda each: each[0]):
        if not runs or offset > runs[-1][-1][0] + len(runs[-1][-1][1]) + 2**20:
            runs.append([])
        runs[-1].append((offset, target))
    return runs
