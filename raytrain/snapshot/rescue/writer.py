"""One host's share of a rescue. Hosts agree through storage alone, since all else may be gone."""

import json
import secrets
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from raytrain.errors import SnapshotCorrupt
from raytrain.protocol.commands import RescueTarget
from raytrain.protocol.snapshots import Label, Part, whole_snapshots
from raytrain.records.summary import load_summary
from raytrain.run import checkpoints
from raytrain.snapshot.buffers import Buffer, is_intact
from raytrain.snapshot.rescue import files
from raytrain.snapshot.rescue.files import Choice, StoredPart
from raytrain.snapshot.rescue.search import OFFER_SECONDS, is_trained_past
from raytrain.storage.location import Location

Held = dict[Part, tuple[Buffer, Label]]


def write_rescue(target: RescueTarget, attempt: int, hosts: int, buffers: Sequence[Buffer]) -> None:
    """Write this host's parts of the newest snapshot that the `hosts` have whole between them."""
    folder = files.folder_for(Location(*target.checkpoints), target.lease, attempt)
    if not (held := _worth_rescuing(target, attempt, buffers)):
        return
    host = secrets.token_hex(4)
    (offer := folder / files.offer_name(host, held)).create(b"")
    try:
        if choice := _agree(offer, target.run_id, hosts, held):
            for part, (buffer, label) in held.items():
                # What an earlier try left unwritten is for whoever has it.
                writer = choice.writers.get(part.rank)
                is_ours = writer == host or (folder / f"done-{writer}").exists()
                if part.snapshot == choice.snapshot and is_ours:
                    _write_part(StoredPart(folder, part.rank), buffer, label)
    finally:
        if offer.exists():  # Otherwise the run has saved since, and deleted the folder.
            (folder / f"done-{host}").create(b"")


def _worth_rescuing(target: RescueTarget, attempt: int, buffers: Sequence[Buffer]) -> Held:
    """The intact parts that a launch could use. A run folder that was deleted gets none."""
    run, steps = Location(target.run), Location(*target.checkpoints)
    if load_summary(run).run_id != target.run_id:
        return {}
    newest_first = reversed(checkpoints.numbered(steps))
    saved = next((step for step in newest_first if checkpoints.is_committed(steps / step)), 0)
    held = {
        label.part: (buffer, label)
        for buffer in buffers
        if (label := buffer.label) and label.part.parts and label.part.snapshot.step > saved
        if is_intact(buffer.view(), label.spans)
    }
    oldest = min((part.snapshot.step for part in held), default=0)
    return {} if not held or is_trained_past(run, target.lease, attempt, oldest) else held


def _agree(own_offer: Location, run_id: str, hosts: int, held: Held) -> Choice | None:
    """Wait until this host's newest snapshot is whole, all have offered, or the time is up."""
    folder, deadline = own_offer.parent, time.monotonic() + OFFER_SECONDS
    newest, pause = max(part.snapshot.step for part in held), 0.05
    while files.CHOICE not in (names := folder.list()) and own_offer.name in names:
        offers = {offer.host: offer.parts for offer in files.read_offers(names)}
        snapshot, holders = next(iter(whole_snapshots(offers).items()), (None, {}))
        is_last_look = len(offers) >= hosts or time.monotonic() > deadline
        if snapshot and (is_last_look or snapshot.step >= newest):
            writers = {rank: each[0] for rank, each in holders.items()}
            Choice(run_id, snapshot, writers).create(folder)
        if is_last_look or (snapshot and snapshot.step >= newest):
            break
        time.sleep(pause := min(2 * pause, 1))
    return Choice.read(folder)


def _write_part(stored: StoredPart, buffer: Buffer, label: Label) -> None:
    if stored.open():
        return
    data = buffer.view()[: label.size]

    def write(start: int) -> None:
        chunk = bytes(data[start : start + files.CHUNK_BYTES])
        (stored.folder / f"{start // files.CHUNK_BYTES}.bin").create(chunk)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, range(0, len(data), files.CHUNK_BYTES)))
    if not is_intact(data, label.spans):
        raise SnapshotCorrupt("The snapshot changed while it was written.")
    (stored.folder / files.LABEL).create(json.dumps(label).encode())
