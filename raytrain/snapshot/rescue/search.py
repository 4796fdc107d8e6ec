"""Finds the rescued snapshot that a run may go on from, and deletes those that are obsolete."""

import contextlib
import json
import os
import time
from typing import Any

from loguru import logger

from raytrain.errors import ConfigError, SnapshotCorrupt, StorageError
from raytrain.records.encoding import SEGMENTS_PER_LEASE, list_segments, read_lines
from raytrain.records.summary import load_summary
from raytrain.run.checkpoint_paths import expected_folder
from raytrain.run.resume import RescuedStep
from raytrain.snapshot.rescue import files
from raytrain.snapshot.rescue.files import Choice
from raytrain.storage.location import Location, in_parallel

OFFER_SECONDS = 8.0
"""How long a host waits for the offers of the others."""
QUIET_SECONDS = OFFER_SECONDS + 4
"""A rescue that creates no file for this long was cut short."""


def rescue_folders(checkpoints: Location) -> dict[tuple[int, int], Location]:
    """By lease and attempt, newest first."""
    parent = files.parent_folder(checkpoints)
    found = {place: parent / name for name in parent.list() if (place := files.place_of(name))}
    return dict(sorted(found.items(), reverse=True))


def is_trained_past(run: Location, lease: int, attempt: int, step: int) -> bool:
    """Whether a later attempt went on from before `step`, and so voided the history up to it."""
    folder = run / "records" / "events"
    for segment in list_segments(folder):
        if (writer := segment.number // SEGMENTS_PER_LEASE) < lease:
            continue
        for event in read_lines(folder / segment.name):
            is_later = (writer, event.get("attempt", -1)) > (lease, attempt)
            if event.get("event") == "restored" and is_later and event["step"] < step:
                return True
    return False


def await_rescue(folder: Location, timeout: float) -> None:
    """Wait for the hosts that are still writing, for as long as they get on."""
    seen: dict[str, int] = {}
    changed, has_said = time.monotonic(), False
    while time.monotonic() - changed < QUIET_SECONDS:
        if (present := folder.files()) != seen:
            seen, changed = present, time.monotonic()
        offers = files.read_offers(present)
        is_recent = any(time.time() - offer.time < timeout + 60 for offer in offers)
        choice = Choice.read(folder) if files.CHOICE in present else None
        if choice and _has_every_label(choice, present):
            return
        if not is_recent or all(f"done-{offer.host}" in present for offer in offers):
            return
        if not has_said:
            has_said = True
            logger.info(f"Waiting for the hosts that are writing their snapshot to {folder}")
        time.sleep(0.2 if folder.is_local else 1)


def _has_every_label(choice: Choice, present: dict[str, int]) -> bool:
    return all(f"part-{rank}/{files.LABEL}" in present for rank in choice.writers)


def _newer_than(
    after: int, run: Location, checkpoints: Location, run_id: str | None
) -> list[tuple[Location, Choice]]:
    """The rescues of this run that lie beyond a step and have every part, newest first."""
    found = []
    for (lease, attempt), folder in rescue_folders(checkpoints).items():
        present, choice = folder.files(), Choice.read(folder)
        if files.CHOICE in present and not choice:
            logger.warning(f"{folder / files.CHOICE} is damaged, so that rescue is not used.")
        if not choice or choice.run_id != run_id or (step := choice.snapshot.step) <= after:
            continue
        if is_trained_past(run, lease, attempt, step):
            continue
        if _has_every_label(choice, present):
            found.append((folder, choice))
        else:
            logger.warning(f"The rescue of step {step} is incomplete, so {folder} is not used.")
    return sorted(found, key=lambda each: -each[1].snapshot.step)


def find_rescue(
    run: Location, checkpoints: Location, run_id: str, after: int, timeout: float
) -> RescuedStep | None:
    """The newest usable one beyond step `after`. Its arrays are verified when they are read."""
    for folder in rescue_folders(checkpoints).values():
        await_rescue(folder, timeout)
    found = _newer_than(after, run, checkpoints, run_id)
    for number, (folder, choice) in enumerate(found, 1):
        try:
            header = json.loads(choice.source(folder).header())
        except SnapshotCorrupt as error:
            logger.warning(f"{error} It is not used.")
        else:
            older = tuple(each for each, _ in found[number:])
            return RescuedStep(folder, header["meta"] | header["settings"], older)
    return None


def rescued_step(run: Location, after: int) -> int | None:
    """The step that a launch would try first. This waits for nothing, and verifies nothing."""
    found = _newer_than(after, run, expected_folder(run), load_summary(run).run_id)
    return found[0][1].snapshot.step if found else None


def with_rescued_step(status: dict[str, Any]) -> dict[str, Any]:
    """A run's status with `rescued_step`, which is None for a live run."""
    step = None
    if not status["driver"]:
        with contextlib.suppress(ConfigError, StorageError):  # The status has a warning of that.
            step = rescued_step(Location(status["run"]), max(status["checkpoints"], default=0))
    return status | {"rescued_step": step}


def delete_rescues(checkpoints: Location, before: tuple[float, float]) -> None:
    """Delete those of earlier leases and attempts. Whatever else was put in a folder stays."""
    folders = rescue_folders(checkpoints)
    for folder in (folder for place, folder in folders.items() if place < before):
        (folder / files.CHOICE).delete()
        ours = list(filter(files.OWN_FILE.fullmatch, folder.files()))
        in_parallel(Location.delete, [folder / name for name in ours])
        if not folder.files():
            folder.delete()
    if folders and checkpoints.is_local:
        with contextlib.suppress(OSError):
            os.rmdir(files.parent_folder(checkpoints).url)
